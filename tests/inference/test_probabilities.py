"""Graphs that give probabilities where log-probabilities belong."""

import numpy as np
import pytest
from scipy import special, stats

from policy_broker_client.spec import ActionSpec, BehaviorSpec
from support.graphs import Graph
from support.policies import bind, make_batch, with_keys

ROWS = 4000


def renormalized(graph, x):
    return graph.Div(x, graph.ReduceSum(x, [1]))


FORMS = {
    "softmax": lambda g, x, mask: g.Softmax(x),
    "by hand": lambda g, x, mask: renormalized(g, g.Exp(x)),
    "exp of log": lambda g, x, mask: g.Exp(g.LogSoftmax(x)),
    "masked": lambda g, x, mask: g.Mul(g.Softmax(x), mask),
    "masked by where": lambda g, x, mask: g.Where(g.Greater(mask, 0.5), g.Softmax(x), 0.0),
    "masked by a penalty": lambda g, x, mask: g.Add(g.Softmax(x), g.Mul(g.Sub(mask, 1.0), 1e8)),
    "masked first": lambda g, x, mask: g.Softmax(g.Add(x, g.Mul(g.Sub(mask, 1.0), 1e8))),
    "renormalized": lambda g, x, mask: renormalized(g, g.Mul(g.Add(g.Softmax(x), 1e-7), mask)),
}


def build(form, ending, branches):
    graph, sizes = Graph(), list(branches)
    inputs = graph.input("obs_0", sum(sizes)), graph.input("action_masks", sum(sizes))
    cuts = [graph.Split(x, sizes, axis=1, outputs=2) if len(sizes) > 1 else [x] for x in inputs]
    parts = [FORMS[form](graph, x, mask) for x, mask in zip(*cuts, strict=True)]
    graph.output(
        "discrete_actions", graph.Concat(*(map(graph.Multinomial, parts) if ending == "draw" else parts), axis=1)
    )
    if ending == "version 2":
        graph.output("version_number", [2.0])
    return graph


def assert_draws_follow(policy, logits, allowed):
    batch = make_batch([np.tile(np.float32(logits), (ROWS, 1))], np.tile(allowed, (ROWS, 1)))
    decisions = policy.run(with_keys(batch))
    assert decisions.faults is None
    branches = np.split(np.where(allowed, logits, -np.inf), np.cumsum(policy.actions.branches)[:-1])
    for scores, drawn in zip(branches, decisions.discrete.T, strict=True):
        low, high = stats.binom.interval(1 - 1e-5, ROWS, special.softmax(scores))
        seen = np.bincount(drawn, minlength=len(scores))
        assert ((low <= seen) & (seen <= high)).all(), seen


@pytest.mark.parametrize("branches", [(3,), (3, 2)])
@pytest.mark.parametrize("ending", ["draw", "version 2", "no version"])
@pytest.mark.parametrize("form", FORMS)
def test_probabilities_are_drawn_from_as_probabilities(form, ending, branches, load):
    policy, width = bind(load(build(form, ending, branches)), deterministic=False), sum(branches)
    assert policy.actions.branches == branches
    for allowed in ([True] * 5, [False, True, True, True, True]):
        assert_draws_follow(policy, [10, 0, -2, 1, 3][:width], allowed[:width])


def test_masking_an_action_that_was_certain_leaves_the_others_their_odds(load):
    policy = bind(load(build("masked", "version 2", (3,))), deterministic=False)
    assert_draws_follow(policy, [500, 0, -2], [False, True, True])


def test_probabilities_of_several_branches_in_one_softmax(load):
    graph = Graph()
    graph.output("discrete_actions", graph.Flatten(graph.Softmax(graph.Reshape(graph.input("obs_0", 4), [-1, 2, 2]))))
    graph.output("version_number", [2.0])
    policy = load(graph).bind(BehaviorSpec(((4,),), ActionSpec(0, (2, 2))), deterministic=False)
    assert_draws_follow(policy, [5, 0, 0, 2], [True] * 4)


def test_a_probability_and_its_complement(load):
    graph = Graph()
    chance = graph.Sigmoid(graph.Slice(graph.input("obs_0", 2), [0], [1], [1]))
    graph.output("discrete_actions", graph.Concat(chance, graph.Sub(1.0, chance), axis=1))
    graph.output("version_number", [2.0])
    assert_draws_follow(bind(load(graph), deterministic=False), [4, 0], [True] * 2)


def test_each_branch_may_draw_from_its_share_of_one_softmax(load):
    graph = Graph()
    shares = graph.Split(graph.Softmax(graph.input("obs_0", 4)), [2, 2], axis=1, outputs=2)
    graph.output("discrete_actions", graph.Concat(*map(graph.Multinomial, shares), axis=1))
    assert_draws_follow(bind(load(graph), deterministic=False), [5, 0, 0, 2], [True] * 4)


def test_logits_that_lie_between_0_and_1_stay_logits(load):
    graph = Graph()
    graph.output("discrete_actions", graph.Multinomial(graph.Clip(graph.input("obs_0", 3), 0.0, 1.0)))
    assert_draws_follow(bind(load(graph), deterministic=False), [1, 0, 0], [True] * 3)
