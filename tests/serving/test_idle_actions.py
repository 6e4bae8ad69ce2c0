"""An agent that cannot be served gets the idle action, counted and explained, and nobody else notices."""

import numpy as np
import pytest

from policy_broker_client.player.observations import png_image
from policy_broker_client.spec import ActionSpec
from support.behaviors import ACTIONS, BALL, GRID, MEMORY, assert_same, episode, point
from support.broker import run_cli
from support.core import Core
from support.playing import actions_in, connect, decide, record


@pytest.fixture
def core(models):
    return Core(models)


def test_a_behavior_with_no_model_idles_within_its_mask_and_is_logged_once(broker):
    key = "Nobody?team=0"
    with connect(broker, {key: ActionSpec(1, (3, 2))}) as player:
        for _ in range(3):
            assert decide(player, key, record(0, [1], forbidden=[1, 0, 0, 0, 1]), record(1, [1])) == [
                [0, 1, 0],
                [0, 0, 0],
            ]
        assert "add 'Nobody.onnx'" in run_cli("status", "--metrics-port", broker.metrics_port).stdout
    assert broker.metric("fallback_actions_total", behavior="Nobody", reason="no_model") == 6
    assert sum("event=idle_action" in line and "Nobody" in line for line in broker.log.splitlines()) == 1


def test_a_model_named_in_another_letter_case_is_pointed_out(core):
    player = core.join("ball?team=0", ACTIONS[BALL])
    assert player.decide(record(0, point(0))) == [[0, 0]]
    assert "there is one for 'Ball'" in player.status()["fallbacks"]["no_model"]["detail"]


def test_an_image_on_its_side_idles_and_both_shapes_are_named(core):
    player = core.join("Camera?team=0", ActionSpec(2))
    assert player.decide(record(0, png_image(np.ones((3, 320, 180))))) == [[0, 0]]
    detail = player.status()["fallbacks"]["model_mismatch"]["detail"]
    assert all(part in detail for part in ("obs_0", "[3, 320, 180]", "[3, 180, 320]"))


def test_other_actions_than_the_models_idle_in_the_players_own_shape(core):
    player = core.join(BALL, ActionSpec(3))
    assert player.decide(record(0, point(0))) == [[0, 0, 0]]
    assert "continuous_actions" in player.status()["fallbacks"]["model_mismatch"]["detail"]


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_one_nan_in_a_shared_batch_idles_only_its_agent_and_spares_its_memory(core, models, poison):
    a, b = point(0), point(1)
    first, second = episode(models / "Memory.onnx", a, b)
    one, two = core.join(MEMORY, ACTIONS[MEMORY]), core.join(MEMORY, ACTIONS[MEMORY])
    one.decide(record(1, a))
    sick = record(1, [1, poison, 1, 1], forbidden=[1, 0, 0])
    replies = core.exchange([one.call_for(record(0, a), sick), two.call_for(record(1, a))])
    assert (core.metric("batch_size_count"), core.metric("batch_size_sum")) == (2, 4)
    assert_same(actions_in(replies[0], MEMORY), [first, [0, 0, 1]])
    assert_same(actions_in(replies[1], MEMORY), [first])
    assert_same(one.decide(record(0, b), record(1, b)), [second, second])
    assert (
        core.metric("fallback_actions_total")
        == core.metric("fallback_actions_total", reason="invalid_observation")
        == 1
    )
    assert core.metric("decisions_total") == 5


@pytest.mark.parametrize("odd_one_first", [True, False])
def test_an_agent_with_other_sensors_does_not_affect_its_behavior(core, models, odd_one_first):
    order = slice(None, None, 1 if odd_one_first else -1)
    expected = [[0, 0], *episode(models / "Ball.onnx", point(0))]
    player = core.join(BALL, ACTIONS[BALL])
    for _ in range(2):
        assert_same(player.decide(*[record(0, [1, 2]), record(1, point(0))][order]), expected[order])


def test_unusable_masks_idle_their_own_agents(core):
    player = core.join(GRID, ACTIONS[GRID])
    masks = [1, 1], [1, 1, 1, 1, 0], [1, 1, 0, 1, 0]
    actions = player.decide(*(record(agent, point(0), forbidden=mask) for agent, mask in enumerate(masks)))
    assert actions == [[0, 0], [0, 1], [2, 1]]
    assert {reason: each["count"] for reason, each in player.status()["fallbacks"].items()} == {
        "invalid_mask": 1,
        "all_masked": 1,
    }


def test_a_reconnected_player_with_no_model_is_answered_without_actions(broker):
    key = "Stranger?team=0"
    with connect(broker, {key: ActionSpec(2)}) as player:
        decide(player, key, record(0, [1]))
        player.reconnect()
        assert decide(player, key, record(0, [1])) == [[0, 0]]
    assert broker.metric("fallback_actions_total", behavior="Stranger") == 2


@pytest.mark.parametrize(
    "where", ["policy_broker.sessions.agents.Agents.follow", "policy_broker.inference.policy.ProgramPolicy.run"]
)
def test_a_fault_in_the_broker_does_not_close_the_game(core, monkeypatch, where):
    player = core.join(GRID, ACTIONS[GRID])
    monkeypatch.setattr(where, lambda *_: 1 / 0)
    assert player.decide(record(0, point(0), done=True), record(0, point(0), forbidden=[1, 0, 0, 0, 0])) == [[1, 0]]
    assert core.metric("fallback_actions_total", reason="internal_error") == 1


def test_equal_observations_get_equal_actions_whatever_else_is_in_the_batch(core):
    player, noise = core.join(BALL, ACTIONS[BALL]), core.join(BALL, ACTIONS[BALL])
    for others in (1, 5, 100):
        crowd = noise.call_for(*(record(agent, point(agent + 1)) for agent in range(others)))
        _, reply = core.exchange([crowd, player.call_for(*(record(agent, point(0)) for agent in range(16)))])
        actions = actions_in(reply, BALL)
        assert actions == [actions[0]] * 16
