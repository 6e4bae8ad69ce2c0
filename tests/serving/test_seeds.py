"""Under a seed, a player's actions follow from the seed and its number, and no two streams are alike."""

import numpy as np
import pytest

from policy_broker_client.spec import ActionSpec
from support.behaviors import assert_same
from support.broker import RunningBroker, eventually
from support.graphs import Graph, write_constant
from support.playing import connect, decide, record

ONE = ActionSpec(1)
KEYS = FIRST, SECOND, SPLIT = "First?team=0", "Second?team=0", "Split?team=0"


@pytest.fixture
def flags(tmp_path):
    """Two models whose action is their noise, and a split."""
    for name, scale in (("First", 1.0), ("Second", 2.0)):
        graph = Graph()
        noise = graph.RandomNormalLike(graph.input("obs_0", 1))
        graph.output("continuous_actions", graph.Add(noise, graph.Mul("obs_0", scale)))
        graph.save(tmp_path / f"{name}.onnx")
    return "--models", tmp_path, "--seed", 7


def play(player, key, steps=8, beside=lambda: None):
    actions = []
    for _ in range(steps):
        beside()
        records = [record(agent, [0], done=done) for done in (True, False) for agent in range(4)]
        actions += decide(player, key, *records)
    return np.ravel(actions)


def test_actions_repeat_whoever_else_plays_and_differ_between_models_players_and_loads(flags, tmp_path):
    behaviors = dict.fromkeys(KEYS, ONE)
    with RunningBroker(*flags) as broker, connect(broker, behaviors) as player:
        alone = play(player, FIRST)
        assert not set(alone) & set(play(player, SECOND))
        (tmp_path / "First.onnx").chmod(0o600)
        eventually(lambda: broker.metric("model_loads_total") == 3)
        assert not set(alone) & set(play(player, FIRST))
    with RunningBroker(*flags) as broker, connect(broker, behaviors) as player, connect(broker, behaviors) as other:
        others = []
        assert_same(play(player, FIRST, beside=lambda: others.extend(play(other, FIRST, 1))), alone)
        assert not set(others) & set(alone)


def test_the_first_players_of_two_workers_draw_a_split_differently(tmp_path):
    split = {str(write_constant(tmp_path / f"{value}.onnx", value)): 1 for value in (1, 2)}
    draws = {}
    with RunningBroker("--seed", 7, "--workers", 2, config={"behaviors": {"Split": {"model": split}}}) as broker:
        while len(draws) < 2:
            with connect(broker, {SPLIT: ONE}) as player:
                actions = play(player, SPLIT).tolist()
                draws.setdefault(broker.status()["players"][0]["worker"], actions)
    assert draws[0] != draws[1]
