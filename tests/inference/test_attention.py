"""ML-Agents' attention block becomes one operator, and anything that only resembles it keeps its meaning."""

import numpy as np
import pytest
from onnx import TensorProto

from policy_broker.compiler import kernels, program
from policy_broker.compiler.loading import load_model
from support.graphs import Graph
from support.oracle import Oracle
from support.policies import assert_agrees, bind, make_batch

WIDTH, FEATURES = 32, 5


def attention(sensors=(6,), heads=4, *, penalty=-1e6, guard=1e-7, epsilon=1e-5, axis=3, pooled=None, residual=None):
    """In the form that ML-Agents exports. `sensors` holds the number of slots of each buffer sensor."""
    graph, slots = Graph(13), sum(sensors)

    def layer(x, inputs=WIDTH):
        return graph.Add(graph.MatMul(x, graph.weights(inputs, WIDTH)), graph.weights(WIDTH))

    def norm(x, epsilon):
        centred = graph.Sub(x, graph.ReduceMean(x, axes=[-1]))
        return graph.Div(centred, graph.Sqrt(graph.Add(graph.ReduceMean(graph.Pow(centred, 2.0), axes=[-1]), epsilon)))

    def by_head(x, order):
        return graph.Transpose(graph.Reshape(layer(x), [-1, slots, heads, WIDTH // heads]), perm=order)

    def empty(entities, limit):
        lengths = graph.ReduceSum(graph.Pow(entities, 2.0), [2], keepdims=0)
        return graph.Cast(graph.Less(lengths, limit), to=TensorProto.FLOAT)

    inputs = [graph.input(f"obs_{index}", size, FEATURES) for index, size in enumerate(sensors)]
    mask = graph.Concat(*(empty(entities, 0.01) for entities in inputs), axis=1)
    embedded = graph.Concat(*(layer(entities, FEATURES) for entities in inputs), axis=1)
    x, by_key = norm(embedded, 1e-5), graph.Reshape(mask, [-1, 1, 1, slots])
    products = graph.MatMul(by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1]))
    scores = graph.Add(graph.Div(graph.Mul(graph.Sub(1.0, by_key), products), WIDTH**0.5), graph.Mul(by_key, penalty))
    attended = graph.MatMul(graph.Softmax(scores, axis=axis), by_head(x, [0, 2, 1, 3]))
    mixed = layer(graph.Reshape(graph.Transpose(attended, perm=[0, 2, 1, 3]), [-1, slots, WIDTH]))
    result = norm(graph.Add(mixed, embedded if residual else x), epsilon)
    kept = graph.Sub(1.0, empty(inputs[0], pooled) if pooled else mask)
    total = graph.ReduceSum(graph.Mul(result, graph.Reshape(kept, [-1, slots, 1])), [1], keepdims=0)
    graph.output("continuous_actions", graph.Div(total, graph.Add(graph.ReduceSum(kept, [1]), guard)))
    return graph


@pytest.fixture
def fused(monkeypatch):
    """One entry for each block that was recognised."""
    found, real = [], kernels.packed_attention
    monkeypatch.setattr(kernels, "packed_attention", lambda *args, **kwargs: found.append(1) or real(*args, **kwargs))
    return found


@pytest.mark.parametrize(("sensors", "heads"), [((6,), 4), ((3,), 4), ((20,), 2), ((4, 7), 4)])
def test_the_block_agrees_with_onnx_runtime(sensors, heads, fused, tmp_path):
    path = attention(sensors, heads).save(tmp_path / "model.onnx")
    model = load_model(path)
    assert len(fused) == 1
    for rows in (1, 33):
        assert_agrees(model, Oracle(path), rows, steps=1)


def test_the_form_for_other_devices_agrees_too(tmp_path, monkeypatch):
    monkeypatch.setattr(program, "prepared_kernel", lambda *_: None)
    path = attention().save(tmp_path / "model.onnx")
    assert_agrees(load_model(path), Oracle(path), 33, steps=1)


@pytest.mark.parametrize(
    "change",
    [{"penalty": -1.0}, {"guard": 0.5}, {"epsilon": 0.1}, {"axis": 1}, {"pooled": 3.0}, {"residual": True}],
    ids=str,
)
def test_a_block_that_differs_keeps_its_meaning(change, tmp_path):
    path = attention(**change).save(tmp_path / "model.onnx")
    assert_agrees(load_model(path), Oracle(path), 33, steps=1)


def test_gaps_between_entities_change_nothing_and_no_entities_give_zeros(load):
    policy = bind(load(attention()))
    entities = np.zeros((4, 6, FEATURES), np.float32)
    assert not policy.run(make_batch([entities])).continuous.any()
    entities[1, :2] = entities[2, [3, 5]] = np.random.default_rng(0).normal(size=(2, FEATURES))
    decisions = policy.run(make_batch([entities]))
    assert decisions.faults is None
    assert decisions.continuous.any(1).tolist() == [False, True, True, False]
    np.testing.assert_allclose(decisions.continuous[1], decisions.continuous[2], atol=1e-5)


@pytest.mark.parametrize("name", ["Sorter", "Sorter_v2", "Dodging_attention_torch28", "discrete_rank2_vector_v2_0"])
def test_every_exporters_block_is_recognised(name, fused, corpus):
    load_model(next(corpus.rglob(f"{name}.onnx")))
    assert len(fused) == 1
