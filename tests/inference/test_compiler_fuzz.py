"""Any file is either refused or served soundly, and the rewriting rules never change a result."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from policy_broker.compiler.loading import load_model
from policy_broker.compiler.operators import ONNX_OPERATORS
from policy_broker.inference.interface import ModelRefusedError
from policy_broker_client.spec import BehaviorSpec
from support.graphs import Graph, mlp
from support.policies import assert_result_agrees, fresh_memory, make_batch, random_masks, random_observations

NUMBERS = st.sampled_from([0, 1, -1, 2, 3, -2, 7, 10**4, 2**31, 2**62, -(2**63)])
ATTRIBUTES = ("axis", "axes", "perm", "to", "shape", "kernel_shape", "strides", "pads", "sample_size", "hidden_size")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "model.onnx"


def original(version=3):
    return mlp(((3,), (2, 2), (1, 2, 2)), continuous=2, branches=(2, 3), memory=4, hidden=2, version=version)


def assert_refused_or_sound(path):
    try:
        model = load_model(path)
    except ModelRefusedError as error:
        assert str(error).isprintable()  # noqa: PT017
        return
    facts, random = model.facts, np.random.default_rng(0)
    sensors = model.read_tensors({name: np.zeros((1, *shape)) for name, shape in facts.observations.items()})[0].sensors
    policy = model.bind(BehaviorSpec(sensors, facts.actions), deterministic=False, extras=frozenset(facts.extras))
    allowed = random_masks(random, facts.actions.branches, 5)
    decisions = policy.run(
        make_batch(random_observations(random, sensors or [(0,)], 5), allowed, fresh_memory(policy, 5))
    )
    assert decisions.continuous.shape == (5, facts.actions.continuous)
    assert decisions.discrete.shape == (5, len(facts.actions.branches))
    starts = np.cumsum([0, *facts.actions.branches])[:-1]
    for row in range(5) if decisions.faults is None else np.flatnonzero(decisions.faults == 0):
        assert np.isfinite(decisions.continuous[row]).all()
        assert allowed is None or allowed[row, decisions.discrete[row] + starts].all()


@given(st.data())
def test_mutated_bytes(path, data):
    content = bytearray(original().model().SerializeToString())
    for place, byte in data.draw(
        st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=3)
    ):
        content[place] = byte
    path.write_bytes(content)
    assert_refused_or_sound(path)


@given(st.data())
def test_mutated_graphs(path, data):
    graph = original(data.draw(st.sampled_from([2, 3])))

    def pick(items):
        return items[data.draw(st.integers(0, len(items) - 1))]

    for _ in range(data.draw(st.integers(1, 2))):
        node = pick(graph.nodes)
        match pick(["operator", "wire", "attribute", "constant", "input", "opset"]):
            case "operator":
                node.op_type = pick(sorted(ONNX_OPERATORS))
                del node.attribute[:]
            case "wire":
                node.input[pick(range(len(node.input)))] = pick(graph.nodes).output[0]
            case "attribute":
                name = pick([entry.name for entry in node.attribute] or ATTRIBUTES)
                others = [entry for entry in node.attribute if entry.name != name]
                del node.attribute[:]
                content = data.draw(NUMBERS | st.lists(NUMBERS, min_size=1, max_size=3))
                node.attribute.extend([*others, helper.make_attribute(name, content)])
            case "constant":
                stored, shape = pick(graph.constants), data.draw(st.lists(st.integers(0, 3), max_size=3))
                content = np.full(shape, data.draw(NUMBERS)).astype(pick([np.float32, np.int64, np.bool_]))
                stored.CopyFrom(numpy_helper.from_array(content, stored.name))
            case "input":
                pick(pick(graph.inputs).type.tensor_type.shape.dim).dim_value = data.draw(NUMBERS)
            case "opset":
                graph.opset = data.draw(st.integers(0, 40))
    assert_refused_or_sound(graph.save(path))


@given(st.data())
def test_any_operator_on_any_operands(path, data):
    graph = Graph(data.draw(st.sampled_from([9, 23])))
    observation = graph.input("obs_0", *data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=3)))
    operands = st.one_of(
        st.sampled_from([observation, graph.Cast(graph.Mul(observation, 1e19), to=7), None]),
        NUMBERS,
        st.lists(NUMBERS, min_size=1, max_size=4),
        st.lists(st.integers(0, 4), max_size=4).map(lambda shape: np.ones(shape, np.float32)),
    )
    attributes = data.draw(
        st.dictionaries(st.sampled_from(ATTRIBUTES), NUMBERS | st.lists(NUMBERS, min_size=1, max_size=4), max_size=1)
    )
    op = data.draw(st.sampled_from(sorted(ONNX_OPERATORS)))
    result = graph.node(op, observation, *data.draw(st.lists(operands, max_size=2)), **attributes)
    graph.output("continuous_actions", result)
    assert_refused_or_sound(graph.save(path))


def grow(graph, values, data):
    """Adds one of the forms that the rules look for, on any earlier value. Shapes leave out the batch axis."""

    def pick(items):
        return items[data.draw(st.integers(0, len(items) - 1))]

    x, shape = pick(values[::-1])
    *outer, width = shape
    twin = pick([name for name, other in values if other == shape])
    constant = pick([graph.weights(width), graph.weights(1, width), graph.weights(*shape), 0.0, 1.0, -1.0])
    match pick(
        ["arithmetic", "pair", "silu", "clip", "layer", "slice", "join", "transpose", "reshape", "repeat", "norm"]
    ):
        case "arithmetic":
            return graph.node(pick(["Add", "Sub", "Mul", "Min", "Max"]), *pick([(x, constant), (constant, x)])), shape
        case "pair":
            return graph.node(pick(["Add", "Sub"]), graph.Mul(x, pick([twin, constant])), pick([twin, constant])), shape
        case "silu":
            return graph.Mul(graph.Sigmoid(x), pick([x, twin])), shape
        case "clip":
            return graph.Div(graph.Clip(x, -1.0, pick([1.0, 0.5])), pick([3.0, 0.5])), shape
        case "layer":
            size = pick([2, 3])
            return graph.MatMul(x, graph.weights(width, size)), (*outer, size)
        case "slice":
            axis = pick(range(len(shape)))
            start = pick(range(shape[axis]))
            stop = pick(range(start + 1, shape[axis] + 1))
            return graph.Slice(x, [start], [stop], [axis + 1]), (*shape[:axis], stop - start, *shape[axis + 1 :])
        case "join":
            other, other_shape = pick([(name, other) for name, other in values[::-1] if other[:-1] == shape[:-1]])
            return graph.Concat(x, other, axis=-1), (*outer, width + other_shape[-1])
        case "transpose":
            order = data.draw(st.permutations(range(len(shape))))
            return graph.Transpose(x, perm=[0, *(axis + 1 for axis in order)]), tuple(shape[axis] for axis in order)
        case "reshape":
            size = int(np.prod(shape))
            new = pick([(size,), (1, size), (size, 1), (size // width, 1, width), shape[::-1]])
            return graph.Reshape(x, [0, *new]), new
        case "repeat":
            return graph.Concat(x, x, axis=1), (2 * shape[0], *shape[1:])
        case "norm":
            axes = [pick([-1, 1])]
            centred = graph.Sub(x, graph.ReduceMean(x, axes=axes))
            return graph.Div(
                centred, graph.Sqrt(graph.Add(graph.ReduceMean(graph.Pow(centred, 2.0), axes=axes), 0.1))
            ), shape


@given(st.data())
def test_rewriting_keeps_the_result(path, data):
    graph = Graph(13)
    values = [(graph.input(f"obs_{index}", *shape), shape) for index, shape in enumerate([(3,), (2,), (2, 3)])]
    for _ in range(data.draw(st.integers(1, 10))):
        values.append(grow(graph, values, data))
    graph.output(
        "result", graph.Concat(*(graph.Flatten(name) for name, _ in values[-data.draw(st.integers(1, 3)) :]), axis=1)
    )
    assert_result_agrees(graph, path)
