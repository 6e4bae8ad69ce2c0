"""Sampling, masks, faults and extras."""

import copy
import threading

import numpy as np
import psutil
import pytest
from scipy import special, stats

from policy_broker.inference.batch import Fault
from support.graphs import Graph, mlp
from support.policies import bind, fresh_memory, make_batch, random_masks, random_observations, with_keys

SENSORS = ((4,), (3, 2, 2))


def hybrid_batch(policy, rows):
    random = np.random.default_rng(0)
    observations = random_observations(random, SENSORS, rows)
    return make_batch(observations, random_masks(random, policy.actions.branches, rows), fresh_memory(policy, rows))


@pytest.fixture
def hybrid(load):
    return load(mlp(SENSORS, continuous=2, branches=(3, 2), memory=4))


@pytest.mark.parametrize("version", [2, 3])
def test_no_masked_action_among_210_in_100_000_draws(version, load):
    policy = bind(load(mlp(continuous=0, branches=(210,), version=version)), deterministic=False, extras=["logits"])
    observations = np.full((1000, 8), 3, np.float32)
    logits = policy.run(make_batch([observations[:1]])).extras["logits"][0]
    kept = np.argsort(logits)[[0, 50, 100]]
    allowed = np.tile(np.isin(np.arange(210), kept), (1000, 1))
    drawn = np.concatenate(
        [policy.run(with_keys(make_batch([observations], allowed), step)).discrete[:, 0] for step in range(100)]
    )
    counts = np.bincount(drawn, minlength=210)[kept]
    assert counts.sum() == 100_000
    assert stats.chisquare(counts, special.softmax(logits[kept].astype(float)) * 100_000).pvalue > 1e-3


def test_a_mask_wins_over_a_q_network_that_only_multiplies_by_it(load):
    graph = Graph()
    graph.output(
        "discrete_actions", graph.ArgMax(graph.Mul(graph.input("obs_0", 3), graph.input("action_masks", 3)), axis=1)
    )
    batch = make_batch([np.array([[-3, -1, -2]], np.float32)], np.array([[True, False, True]]))
    assert bind(load(graph), deterministic=False).run(batch).discrete.tolist() == [[2]]


def test_draws_are_independent_across_steps_and_branches(load):
    graph = Graph()
    logits = graph.input("obs_0", 2)
    graph.output("discrete_actions", graph.Concat(graph.Multinomial(logits), graph.Multinomial(logits), axis=1))
    policy, batch = bind(load(graph), deterministic=False), make_batch([np.zeros((1, 2), np.float32)])
    drawn = np.array([policy.run(batch).discrete for _ in range(6000)]).reshape(-1, 4)
    assert stats.chisquare(np.bincount(drawn @ [1, 2, 4, 8], minlength=16)).pvalue > 1e-7


def test_noise_of_a_fixed_shape_is_drawn_for_each_agent(load):
    graph = Graph()
    graph.output("continuous_actions", graph.Add(graph.input("obs_0", 1), graph.RandomNormal(shape=[1, 1])))
    actions = bind(load(graph), deterministic=False).run(make_batch([np.zeros((5, 1), np.float32)])).continuous
    assert len(np.unique(actions)) == 5


@pytest.mark.parametrize(
    ("hidden", "memory", "actions"), [(128, 0, 1), (50, 0, 7), (100, 12, 3), (33, 10, 3), (300, 64, 39)]
)
def test_equal_observations_get_equal_actions_whatever_the_layer_widths(hidden, memory, actions, load):
    policy = bind(load(mlp(continuous=actions, memory=memory, hidden=hidden)))
    for rows in range(2, 70):
        observations = np.random.default_rng(rows).normal(size=(1, 8)).astype(np.float32).repeat(rows, 0)
        memories = observations[:, :1].repeat(memory, 1) if memory else None
        assert len(np.unique(policy.run(make_batch([observations], None, memories)).continuous, axis=0)) == 1


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("field", ["vectors", "image", "memory"])
def test_a_row_that_is_not_finite_marks_only_itself(field, poison, hybrid):
    policy = bind(hybrid)
    batch = hybrid_batch(policy, 5)
    healthy = policy.run(batch)
    {"vectors": batch.vectors, "image": batch.tensors[0], "memory": batch.memory}[field][2, 1] = poison
    before = copy.deepcopy(batch)
    decisions = policy.run(batch)
    assert decisions.faults.tolist() == [0, 0, Fault.INVALID_OBSERVATION, 0, 0]
    for name in ("continuous", "discrete", "memory"):
        np.testing.assert_array_equal(*(np.delete(getattr(result, name), 2, 0) for result in (decisions, healthy)))
    np.testing.assert_equal(
        (batch.vectors, batch.tensors, batch.memory), (before.vectors, before.tensors, before.memory)
    )


def test_huge_finite_numbers_are_no_fault(load):
    graph = Graph()
    graph.output("continuous_actions", graph.Neg(graph.input("obs_0", 1)))
    assert bind(load(graph)).run(make_batch([np.array([[3e38]], np.float32)])).faults is None


@pytest.mark.parametrize("output", ["continuous_actions", "discrete_actions"])
def test_a_result_that_is_not_finite_marks_only_its_row(output, load):
    graph = Graph()
    roots = graph.Sqrt(graph.input("obs_0", 2))
    graph.output(output, roots if output == "continuous_actions" else graph.ArgMax(roots, axis=1))
    decisions = bind(load(graph)).run(make_batch([np.array([[1, 4], [-1, 4]], np.float32)]))
    assert decisions.faults.tolist() == [0, Fault.INVALID_OUTPUT]


def test_a_look_up_out_of_range_marks_only_its_row(load):
    graph = Graph()
    index = graph.Cast(graph.input("obs_0", 1), to=7)
    graph.output("continuous_actions", graph.Gather([10.0, 20.0], index))
    graph.output("index", index)
    decisions = bind(load(graph), extras=["index"]).run(make_batch([np.array([[1], [0], [7], [1]], np.float32)]))
    assert decisions.faults.tolist() == [0, 0, Fault.MODEL_ERROR, 0]
    assert (decisions.continuous[[0, 1, 3], 0].tolist(), decisions.extras["index"].dtype) == ([20, 10, 20], np.int64)


def test_a_branch_with_nothing_allowed_marks_its_row(hybrid):
    policy = bind(hybrid, deterministic=False, extras=hybrid.facts.extras)
    batch = hybrid_batch(policy, 3)
    batch.allowed[1, 3:] = False
    assert policy.run(batch).faults.tolist() == [0, Fault.ALL_MASKED, 0]


def test_a_large_batch_runs_in_parts_with_each_row_in_its_place(hybrid):
    policy = bind(hybrid, extras=["mean"])
    batch = hybrid_batch(policy, 2500)
    batch.vectors[2000] = np.nan
    decisions, some = policy.run(batch), [0, 900, 2499]
    assert np.flatnonzero(decisions.faults).tolist() == [2000]
    np.testing.assert_allclose(decisions.extras["mean"][some], policy.run(batch.take(some)).extras["mean"], atol=1e-5)


def test_the_parts_of_a_batch_have_one_size(hybrid, monkeypatch):
    """Kernels round differently at different sizes, and equal observations must get equal actions."""
    policy, sizes = bind(hybrid), []
    program = policy._program
    monkeypatch.setattr(policy, "_program", lambda noise, batch: sizes.append(len(batch)) or program(noise, batch))
    assert len(policy.run(hybrid_batch(policy, 2500)).continuous) == 2500
    assert sizes == [834] * 3


@pytest.mark.parametrize("mean", [0.01, 3000])
def test_the_normalizer_loses_no_digits_to_a_large_mean(mean, load):
    graph, means, deviations = Graph(), np.float32([mean, -1]), np.float32([0.01, 2])
    scaled = graph.Div(graph.Sub(graph.input("obs_0", 2), means), deviations)
    graph.output("continuous_actions", graph.MatMul(graph.Clip(scaled, -5.0, 5.0), np.eye(2, dtype=np.float32)))
    observations = means + deviations * np.random.default_rng(0).normal(0, 4, (64, 2)).astype(np.float32)
    actions = bind(load(graph)).run(make_batch([observations])).continuous
    np.testing.assert_allclose(actions, np.clip((observations - means) / deviations, -5, 5), atol=1e-5)


def test_results_are_contiguous_and_belong_to_the_caller(hybrid):
    policy = bind(hybrid, extras=hybrid.facts.extras)
    batch = hybrid_batch(policy, 1)
    expected = copy.deepcopy(first := policy.run(batch))
    for array in (first.continuous, first.discrete, first.memory, *first.extras.values()):
        assert array.flags.c_contiguous
        array[...] = 9
    np.testing.assert_equal(policy.run(batch).extras, expected.extras)
    assert (first.continuous == 9).all()


def test_images_may_have_any_strides(load):
    graph = Graph()
    features = graph.Relu(graph.Conv(graph.input("obs_0", 3, 48, 48), graph.weights(16, 3, 8, 8), strides=[4, 4]))
    graph.output("continuous_actions", graph.linear(graph.Flatten(features), 16 * 11 * 11, 2))
    policy = bind(load(graph))
    (planar,) = random_observations(np.random.default_rng(0), [(3, 48, 48)], 9)
    channels_last = planar.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    for images in (channels_last, planar[:, ::-1].copy()[:, ::-1], planar.repeat(2, 3)[..., ::2]):
        np.testing.assert_allclose(*(policy.run(make_batch([x])).continuous for x in (images, planar)), atol=1e-4)


def test_extras_describe_the_draw(hybrid):
    policy = bind(hybrid, deterministic=False, extras=["logits", "mean", "std", "log_prob"])
    batch = with_keys(hybrid_batch(policy, 200))
    decisions = policy.run(batch)
    extras = decisions.extras
    assert {name: array.shape[1:] for name, array in extras.items()} == hybrid.facts.extras
    assert ((extras["logits"] == -np.inf) == ~batch.allowed).all()
    np.testing.assert_allclose(np.add.reduceat(np.exp(extras["logits"]), [0, 3], 1), 1, atol=1e-5)
    discrete = np.take_along_axis(extras["logits"], decisions.discrete + np.array([0, 3]), 1).sum(1)
    continuous = stats.norm.logpdf(decisions.continuous * 3, extras["mean"], extras["std"]).sum(1)
    unclipped = (np.abs(decisions.continuous) < 1).all(1)
    np.testing.assert_allclose(extras["log_prob"][unclipped], (discrete + continuous)[unclipped], atol=1e-4)


def test_squashed_actions_keep_their_tanh_and_correct_their_log_probability(load):
    graph = Graph()
    mean = graph.input("obs_0", 2)
    graph.output("continuous_actions", graph.Tanh(graph.Add(mean, graph.Mul(graph.RandomNormalLike(mean), 0.5))))
    graph.output("deterministic_continuous_actions", mean)
    model, means = load(graph), np.tile(np.array([0.3, -1], np.float32), (50, 1))
    np.testing.assert_allclose(bind(model).run(make_batch([means])).continuous, np.tanh(means), atol=1e-6)
    decisions = bind(model, deterministic=False, extras=["log_prob"]).run(with_keys(make_batch([means])))
    actions = decisions.continuous.astype(float)
    expected = stats.norm.logpdf(np.arctanh(actions), means, 0.5) - np.log(1 - actions**2)
    np.testing.assert_allclose(decisions.extras["log_prob"], expected.sum(1), atol=1e-3)


def test_a_new_thread_starts_no_threads_of_its_own(load):
    policy, started = bind(load(mlp(((512,),), hidden=512))), []

    def run():
        before = {thread.id for thread in psutil.Process().threads()}
        policy.run(make_batch([np.ones((64, 512), np.float32)]))
        started.append({thread.id for thread in psutil.Process().threads()} - before)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert started == [set()]
