"""The names and kinds of model for which no public file is known, on graphs built here."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from policy_broker.compiler.loading import load_model
from policy_broker.inference.batch import Fault
from policy_broker.inference.interface import SpecMismatchError
from policy_broker_client.spec import ActionSpec, BehaviorSpec
from support.graphs import Graph, mlp
from support.oracle import Oracle
from support.policies import assert_agrees, bind, make_batch, random_observations

ROWS = np.array([[1, 2, 3], [-4, 6, 5], [9, 8, 7]], np.float32)


def check(graph, tmp_path):
    path = graph.save(tmp_path / "model.onnx")
    model = load_model(path)
    for rows in (1, 7):
        assert_agrees(model, Oracle(path), rows)
    return model


@pytest.mark.parametrize("version", [2, 3])
def test_hybrid_recurrent_model_with_every_rank_of_sensor(version, tmp_path):
    graph = mlp(((3,), (2, 4), (3, 5, 6), (2,)), continuous=2, branches=(3, 2), memory=8, version=version)
    facts = check(graph, tmp_path).facts
    assert facts.version == f"version {version}, ONNX opset 9"
    assert (facts.actions, facts.memory_size) == (ActionSpec(2, (3, 2)), 8)


def test_sensors_are_ordered_by_number_and_not_as_text(tmp_path):
    graph = mlp([(size,) for size in range(1, 13)])
    graph.inputs.sort(key=lambda entry: entry.name)
    check(graph, tmp_path)


def test_tensorflow_camera_model_with_epsilon_and_a_value_estimate(tmp_path):
    graph = Graph(9)
    image = graph.Flatten(graph.input("visual_observation_0:0", 5, 6, 3))
    features = graph.Concat(image, graph.input("vector_observation:0", 4), axis=1)
    noise = graph.Mul([0.5, 2.0], graph.input("epsilon:0", 2))
    graph.output("action:0", graph.Add(graph.linear(features, 94, 2), noise))
    graph.output("value_estimate:0", graph.linear(features, 94, 1))
    graph.output("is_continuous_control:0", np.int32(1))
    graph.output("version_number:0", np.int32(2))
    model = check(graph, tmp_path)
    assert model.facts.observations == {"vector_observation": (4,), "visual_observation_0": (3, 5, 6)}
    assert (model.facts.extras["value_estimate"], model.facts.declared_extras) == ((1,), {"value_estimate"})
    batch = make_batch([np.zeros((4000, 4), np.float32), np.zeros((4000, 3, 5, 6), np.float32)])
    np.testing.assert_allclose(bind(model, deterministic=False).run(batch).continuous.std(0), [0.5, 2], rtol=0.1)


def test_previous_actions_split_memory_and_the_two_counts(tmp_path):
    graph = Graph(9)
    counts = [
        graph.Unsqueeze(graph.input(name, dtype=np.int32, batch=None), axes=[0])
        for name in ("batch_size", "sequence_length")
    ]
    shape = graph.Cast(graph.Concat(*counts, np.array([-1], np.int32), axis=0), to=TensorProto.INT64)
    vectors = graph.Squeeze(graph.Reshape(graph.input("vector_observation", 3), shape), axes=[1])
    previous = graph.Flatten(graph.Gather(graph.weights(3, 2) * 3, graph.input("prev_action", 2, dtype=np.int32)))
    features = graph.Concat(
        vectors, previous, graph.input("recurrent_in_h", 4), graph.input("recurrent_in_c", 4), axis=1
    )
    for name in ("recurrent_out_h", "recurrent_out_c"):
        graph.output(name, graph.Tanh(graph.linear(features, 15, 4)))
    masks = graph.input("action_masks", 5)
    parts = [
        graph.Mul(
            graph.Softmax(graph.linear(features, 15, stop - start)),
            graph.Slice(masks, starts=[start], ends=[stop], axes=[1]),
        )
        for start, stop in ((0, 3), (3, 5))
    ]
    graph.output("action", graph.Log(graph.Add(graph.Concat(*parts, axis=1), 1e-7)))
    graph.output("is_continuous_control", 0)
    graph.output("version_number", 2)
    path = graph.save(tmp_path / "model.onnx")
    model, oracle = load_model(path), Oracle(path)
    assert_agrees(model, oracle, 7, steps=5)
    assert model.facts.memory_size == 10

    parts = {
        "recurrent_in_h": np.full((1, 4), 1),
        "recurrent_in_c": np.full((1, 4), 2),
        "prev_action": np.array([[2, 1]]),
    }
    memory = model.read_tensors({"vector_observation": ROWS[:1], **parts})[1].memory
    assert memory.tolist() == [[1, 1, 1, 1, 2, 2, 2, 2, 2, 1]]
    assert (
        model.read_tensors({"vector_observation": ROWS[:1], "recurrent_in": memory})[1].memory.tolist()
        == memory.tolist()
    )


@pytest.mark.parametrize("name", ["recurrent_in", "memories"])
def test_memory_whose_batch_axis_is_second(name, load):
    graph = Graph()
    state = graph.Add(
        graph.input(name, 2, "batch", 3, batch=None), graph.Mul(graph.input("obs_0", 3), [[[1.0]], [[10.0]]])
    )
    graph.output("recurrent_out", state)
    graph.output("continuous_actions", graph.Gather(state, 1))
    policy = bind(load(graph))
    first = policy.run(make_batch([ROWS], memory=np.zeros((3, 6), np.float32)))
    np.testing.assert_array_equal(policy.run(make_batch([ROWS], memory=first.memory)).continuous, ROWS * 20)


def test_own_export_with_no_constants_and_channels_last(load):
    graph = Graph(17)
    planes = graph.Transpose(graph.input("obs_0", 4, 5, 3), perm=[0, 3, 1, 2])
    graph.output("continuous_actions", graph.Flatten(planes))
    model = load(graph)
    assert (model.facts.version, model.facts.observations) == ("no version, ONNX opset 17", {"obs_0": (3, 4, 5)})
    (images,) = random_observations(np.random.default_rng(0), [(3, 4, 5)], 2)
    actions = bind(model).run(make_batch([images])).continuous
    np.testing.assert_array_equal(actions, images.reshape(2, -1))
    assert not np.shares_memory(actions, images)


def test_a_users_own_transpose_of_entities_is_not_taken_for_barracudas(load):
    graph = Graph(17)
    transposed = graph.Transpose(graph.input("obs_0", 4, 5), perm=[0, 2, 1])
    graph.output("continuous_actions", graph.Reshape(transposed, [-1, 20]))
    graph.output("version_number", [3.0])
    (entities,) = random_observations(np.random.default_rng(0), [(4, 5)], 2)
    actions = bind(load(graph)).run(make_batch([entities])).continuous
    np.testing.assert_array_equal(actions, entities.transpose(0, 2, 1).reshape(2, -1))


def test_wrong_constants_and_an_output_that_nothing_produces(load):
    graph = mlp(continuous=2, branches=(3, 2))
    for node in graph.nodes:
        if node.output[0] in ("discrete_action_output_shape", "continuous_action_output_shape", "memory_size"):
            node.input[0] = graph.name_of([[7.0]])
    graph.outputs += [
        helper.make_empty_tensor_value_info(name) for name in ("recurrent_out", "deterministic_discrete_actions")
    ]
    graph.constants.append(onnx.numpy_helper.from_array(np.zeros(1, np.float32), "unused"))
    graph.nodes.insert(0, helper.make_node("NoSuchOperator", ["unused"], ["never_read"]))
    facts = load(graph).facts
    assert (facts.actions, facts.memory_size) == (ActionSpec(2, (3, 2)), 0)


def test_a_model_with_only_the_deterministic_output(load):
    graph = Graph()
    graph.output("deterministic_continuous_actions", graph.Neg(graph.input("obs_0", 3)))
    np.testing.assert_array_equal(bind(load(graph), deterministic=False).run(make_batch([ROWS])).continuous, -ROWS)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda graph, x: graph.Sub(x, graph.ReduceMean(x)), ROWS - ROWS.mean(1, keepdims=True)),
        (lambda graph, x: graph.Softmax(x, axis=0), np.ones((3, 3))),
        (lambda graph, x: graph.Reshape(x, [1, 3]), ROWS),
        (lambda graph, x: graph.Reshape(x, [-1]), ROWS),
        (lambda graph, x: graph.Div(x, graph.Cast(graph.Gather(graph.Shape(x), 0), to=TensorProto.FLOAT)), ROWS),
    ],
)
def test_a_graph_that_mixes_rows_or_needs_one_gives_each_agent_its_own_action(build, expected, load):
    graph = Graph()
    graph.output("continuous_actions", build(graph, graph.input("obs_0", 3)))
    np.testing.assert_allclose(bind(load(graph)).run(make_batch([ROWS])).continuous, expected, atol=1e-6)


def test_a_graph_that_holds_only_for_small_batches_still_answers_every_row(load):
    graph = Graph()
    graph.output("continuous_actions", graph.Slice(graph.input("obs_0", 3), [0], [8], [0]))
    rows = ROWS.repeat(7, 0)
    np.testing.assert_array_equal(bind(load(graph)).run(make_batch([rows])).continuous, rows)


def test_a_minimum_over_the_batch_cannot_carry_an_overflow_to_a_neighbour(load):
    graph = Graph()
    values = graph.Exp(graph.input("obs_0", 3))
    penalty = graph.Sub(graph.Sub(graph.ReduceMin(values), graph.ReduceMax(values)), 1.0)
    graph.output("continuous_actions", graph.Add(values, graph.Mul(graph.Sub(values, values), penalty)))
    decisions = bind(load(graph)).run(make_batch([np.array([[0, 0, 0], [1e3, 0, 0]], np.float32)]))
    assert decisions.faults.tolist() == [0, Fault.INVALID_OUTPUT]


def test_log_probabilities_that_hide_their_branches_take_them_from_the_player(load):
    graph = Graph()
    halves = graph.LogSoftmax(graph.Reshape(graph.input("obs_0", 4), [-1, 2, 2]))
    graph.output("discrete_actions", graph.Flatten(halves))
    model = load(graph)
    assert model.facts.actions == ActionSpec(0, (4,))
    policy = model.bind(BehaviorSpec(((4,),), ActionSpec(0, (2, 2))), deterministic=True)
    assert policy.run(make_batch([np.array([[0, 1, 3, 2]], np.float32)])).discrete.tolist() == [[1, 0]]
    with pytest.raises(SpecMismatchError, match="how its 4 actions divide into branches"):
        bind(model)
    with pytest.raises(SpecMismatchError, match=r"branches \[4\], but the behavior takes branches \[2, 3\]"):
        model.bind(BehaviorSpec(((4,),), ActionSpec(0, (2, 3))), deterministic=True)


def test_one_argmax_over_several_branches(load):
    graph = Graph()
    best = graph.ArgMax(graph.Reshape(graph.input("obs_0", 6), [-1, 2, 3]), axis=2, keepdims=0)
    graph.output("discrete_actions", graph.Cast(best, to=TensorProto.FLOAT))
    batch = make_batch([ROWS[:2].reshape(1, 6)], np.array([[1, 1, 0, 1, 1, 1]], bool))
    assert bind(load(graph)).run(batch).discrete.tolist() == [[1, 1]]


def test_outputs_that_need_the_action_see_the_one_that_was_allowed(load):
    graph = Graph()
    action = graph.Multinomial(graph.input("obs_0", 3), dtype=TensorProto.INT64)
    graph.output("discrete_actions", action)
    graph.output("score", graph.GatherElements("obs_0", action, axis=1))
    scores = np.tile(np.array([0, 1, 9], np.float32), (200, 1))
    policy = bind(load(graph), deterministic=False, extras=["score"])
    decisions = policy.run(make_batch([scores], scores < 9))
    assert (set(decisions.discrete.ravel()), decisions.faults) == ({0, 1}, None)
    np.testing.assert_array_equal(decisions.extras["score"], decisions.discrete)


def test_indices_that_the_graph_works_out_itself_are_checked(load):
    graph = Graph()
    graph.output("discrete_actions", graph.Floor(graph.input("obs_0", 1)))
    graph.output("discrete_action_output_shape", [[3.0]])
    observations = np.array([[0.5], [1.5], [2.5], [3.5], [-1]], np.float32)
    decisions = bind(load(graph)).run(make_batch([observations], np.tile([True, False, True], (5, 1))))
    assert decisions.faults.astype(bool).tolist() == [False, True, False, True, True]
    assert decisions.discrete[[0, 2], 0].tolist() == [0, 2]
