"""Noise from keys, and from the pool."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from policy_broker.inference.batch import join_batches
from policy_broker.inference.noise import KeyedNoise
from policy_broker_client.spec import BehaviorSpec
from support.graphs import Graph, mlp
from support.policies import bind, make_batch


def keyed(keys, width=4):
    return replace(make_batch([np.zeros((len(keys), width), np.float32)]), noise_keys=np.array(keys, np.uint64))


def every_draw(transposed=False):
    graph = Graph()
    x = graph.input("obs_0", 4)
    turn = graph.Transpose if transposed else graph.Identity
    draws = [turn(graph.node(op, turn(x))) for op in ("RandomNormalLike", "RandomNormalLike", "RandomUniformLike")]
    look_up = graph.Gather([0.0], graph.Cast(x, to=7))
    graph.output("continuous_actions", graph.Concat(*draws, look_up, axis=1))
    graph.output("discrete_actions", graph.Multinomial(x))
    return graph


def actions(policy, batch):
    decisions = policy.run(batch)
    return np.concatenate((decisions.continuous, decisions.discrete), 1)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_rows_noise_follows_from_its_key_alone(transposed, load):
    policy, other = (bind(load(every_draw(transposed)), deterministic=False) for _ in range(2))
    batch = keyed(range(1100))
    expected = actions(policy, batch)
    assert len(np.unique(expected[:, :12])) > 0.99 * 1100 * 12
    for rows in ([5], [1099, 0, 7, 7], slice(3, 40)):
        np.testing.assert_array_equal(actions(other, batch.take(rows)), expected[rows])
    joined = actions(policy, join_batches([make_batch([batch.vectors[:2]]), batch.take([9, 8])]))
    np.testing.assert_array_equal(joined[2:], expected[[9, 8]])
    assert (joined[0, :12] != joined[1, :12]).all()
    batch.vectors[[3, 4], 0] = np.nan, 9
    np.testing.assert_array_equal(np.delete(actions(policy, batch), [3, 4], 0), np.delete(expected, [3, 4], 0))


def test_keys_reach_a_model_that_skips_a_sensor(load):
    graph = Graph()
    graph.output("continuous_actions", graph.RandomNormalLike(graph.input("obs_1", 3)))
    policy = load(graph).bind(BehaviorSpec(((1,), (3,)), None), deterministic=False)
    np.testing.assert_array_equal(actions(policy, keyed([1, 2])), actions(policy, keyed([1, 2])))


def test_deterministic_mode_ignores_keys(load):
    assert len(np.unique(actions(bind(load(mlp())), keyed(range(9), 8)), axis=0)) == 1


@pytest.mark.parametrize("stride", [1, 2, 1000, 2**32, 2**48, 0x9E3779B97F4A7C15])
def test_neighbouring_keys_give_independent_draws_of_the_right_distributions(stride):
    rows = 20_000
    noise = KeyedNoise(np.arange(rows, dtype=np.uint64) * np.uint64(stride))
    draws = [(noise.normal, stats.norm), (noise.uniform, stats.uniform), (noise.gumbel, stats.gumbel_r)] * 2
    uniform = np.concatenate([law.cdf(np.asarray(draw((rows, 3)), float)) for draw, law in draws], 1)
    assert stats.kstest(uniform, "uniform").pvalue.min() > 1e-5
    with_next_rows = np.concatenate((uniform[:-2], uniform[1:-1], uniform[2:]), 1)
    correlations = np.corrcoef(with_next_rows.T) - np.eye(54)
    assert np.abs(correlations).max() < 5 / np.sqrt(rows)
    cells = (uniform[:-1, 0] * 16).astype(int) * 16 + (uniform[1:, 0] * 16).astype(int)
    assert stats.chisquare(np.bincount(cells, minlength=256)).pvalue > 1e-5


def test_without_keys_no_two_loads_or_threads_share_noise(load):
    policies = [bind(load(every_draw()), deterministic=False) for _ in range(2)]
    batch, interval = make_batch([np.zeros((1, 4), np.float32)]), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            drawn = list(pool.map(lambda policy: [policy.run(batch).continuous for _ in range(500)], policies * 2))
    finally:
        sys.setswitchinterval(interval)
    assert len(np.unique(np.reshape(drawn, (2000, 4, 4))[:, :3].reshape(-1, 4), axis=0)) == 6000
