"""Players that reconnect in mid-run, and agents that change behavior in mid-episode."""

import shutil

import pytest

from policy_broker_client.player.link import Refused
from policy_broker_client.spec import ActionSpec
from support.behaviors import ACTIONS, BALL, MEMORY, assert_same, episode, point, write_memory
from support.broker import RunningBroker, eventually, run_cli
from support.playing import EXCHANGE, actions_in, connect, decide, raw_channel, record, step_bytes

A, B = point(0), point(1)
NAMES = "Late", "Respawn", "Home", "Returns"


@pytest.fixture(scope="module")
def broker(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("moves")
    for name in NAMES:
        shutil.copy(models / "Memory.onnx", folder / f"{name}.onnx")
    write_memory(folder / "Away.onnx", seed=1)
    shutil.copy(models / "Ball.onnx", folder)
    with RunningBroker("--models", folder, "--deterministic") as running:
        yield running


def join(broker, *keys):
    return connect(broker, dict.fromkeys(keys, ACTIONS[MEMORY]))


def reconnected(broker, key):
    player = join(broker, key)
    decide(player, key, record(0, A), record(1, A))
    player.reconnect()
    for _ in range(25):
        decide(player, key, record(0, A))
    return player


def test_an_agent_first_seen_long_after_a_reconnect_has_no_return_and_a_counted_reset(broker):
    key = "Late?team=0"
    with reconnected(broker, key) as player:
        decide(player, key, record(0, A), record(1, A))
        decide(player, key, record(1, A, done=True, reward=5))
        assert broker.metric("episode_return_count", behavior="Late") == 0
        assert broker.metric("memory_resets_total", behavior="Late", reason="reconnect") == 2
        decide(player, key, record(1, A))
        decide(player, key, record(1, A, done=True, reward=7))
        assert broker.metric("episode_return_sum", behavior="Late") == 7


def test_agents_that_spawn_after_a_reconnect_have_whole_returns(broker):
    key = "Respawn?team=0"
    with reconnected(broker, key) as player:
        for old, new in ((0, 2), (2, 3), (3, 4)):
            decide(player, key, record(old, A, done=True, reward=1), record(new, A))
    assert broker.metric("episode_return_count", behavior="Respawn") == 2
    assert broker.metric("memory_resets_total", behavior="Respawn") == 1


def test_memory_follows_the_model_across_behaviors_as_in_unity_and_ends_with_the_episode(broker, models):
    home, other_team, away = "Home?team=0", "Home?team=1", "Away?team=0"
    with join(broker, home, other_team, away) as player:
        actions = decide(player, home, record(0, A))
        decide(player, away, record(0, A))
        actions += decide(player, home, record(0, B)) + decide(player, other_team, record(0, A))
        actions += decide(player, home, record(0, B))
        assert_same(actions, episode(models / "Memory.onnx", A, B, A, B))
        decide(player, away, record(0, A, done=True))
        assert_same(decide(player, home, record(0, A)), actions[:1])


def test_an_episode_that_spans_behaviors_is_no_return_of_either(broker):
    keys = first, second = "Returns?team=0", "Returns?team=1"
    with join(broker, *keys) as player:
        for key in (first, second, first):
            decide(player, key, record(0, A, reward=1))
        assert broker.metric("agents", behavior="Returns") == 1
        decide(player, first, record(0, A, done=True))
    assert broker.metric("episodes_total", behavior="Returns", model="none") == 1
    assert broker.metric("episode_return_count", behavior="Returns") == 0


def test_a_reconnected_player_is_held_against_the_actions_that_others_declare(broker):
    with raw_channel(broker.address) as channel:

        def step():
            return actions_in(channel.unary_unary(EXCHANGE)(step_bytes({BALL: [record(0, A)]})), BALL)

        assert len(step()[0]) == 2
        assert "unverified" in run_cli("status", "--metrics-port", broker.metrics_port).stdout
        with connect(broker, {BALL: ActionSpec(3)}) as declaring:
            decide(declaring, BALL, record(0, A))
        assert step() == [[0, 0, 0]]
        (session,) = broker.status()["players"][-1]["behaviors"]
        assert (session["actions_verified"], list(session["fallbacks"])) == (True, ["model_mismatch"])


def test_a_full_broker_refuses_only_handshakes_and_tells_its_load_balancer(models):
    with RunningBroker("--models", models, config={"max_players": 1}) as broker:
        with connect(broker, ACTIONS), raw_channel(broker.address) as moved:
            assert any(actions_in(moved.unary_unary(EXCHANGE)(step_bytes({BALL: [record(0, A)]})), BALL)[0])
            with pytest.raises(Refused, match="past the limit of 1"):
                connect(broker, ACTIONS)
            eventually(lambda: broker.get("/readyz")[0] == 503)
            assert "max_players" in broker.get("/readyz")[1]
        eventually(lambda: broker.get("/readyz")[0] == 200)
