"""The scenes' rules, and what a group of their agents puts on the wire."""

import itertools

import numpy as np
import pytest

from policy_broker_client.player.agent_groups import SceneAgents, step
from policy_broker_client.player.communicator import Communicator
from policy_broker_client.player.scenes import SCENES, Balance, Corridor, MaskedGrid
from policy_broker_client.player.scenes.corridor import FORWARD, LEFT
from policy_broker_client.player.scores import Score
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire import side_channels as wire


def start(kind, agents=1, seed=0, **parameters):
    scene = kind(agents, np.random.default_rng(seed), parameters.get)
    for agent in range(agents):
        scene.restart(agent)
    return scene


def act(scene, value):
    continuous = np.full((scene.agents, scene.actions.continuous), value, np.float64)
    return scene.step(continuous, np.full((scene.agents, len(scene.actions.branches)), np.nan_to_num(value), np.int64))


def test_the_corridor_shows_its_sign_only_at_the_entrance_and_pays_for_the_door_it_named():
    scene = start(Corridor, 50, corridor_length=2)
    signs_say_left = scene.observe()[:, 0] == 1
    assert 0 < signs_say_left.sum() < 50
    for _ in range(2):
        assert not act(scene, LEFT).done.any()
        act(scene, FORWARD)
        assert len(np.unique(scene.observe(), axis=0)) == 1
    outcome = act(scene, LEFT)
    assert outcome.done.all()
    assert outcome.rewards == pytest.approx(np.where(signs_say_left, 0.98, -1.02))


@pytest.mark.parametrize("move", range(4))
def test_on_the_grid_an_agent_moves_exactly_when_the_mask_allows(move):
    scene = start(MaskedGrid, 200)
    forbidden, before = scene.forbidden(), scene.observe()
    act(scene, move)
    assert 0 < forbidden[:, move].sum() < 200
    assert not forbidden.all(axis=1).any()
    assert np.array_equal((scene.observe() == before).all(axis=1), forbidden[:, move])


def test_gravity_pulls_the_ball_down_the_tilt():
    def velocity(gravity):
        scene = start(Balance, 100, gravity=gravity)
        act(scene, 1)
        return scene.observe()[:, 2:4].mean()

    assert velocity(20) - velocity(0) == pytest.approx(0.1 * 5 / 7 * 20 * np.sin(0.3), rel=0.05)


@pytest.mark.parametrize("kind", SCENES.values())
@pytest.mark.parametrize(("action", "parameter"), [(np.nan, np.nan), (99, np.inf), (-1, -5)])
def test_wild_actions_and_parameters_leave_a_scene_sane(kind, action, parameter):
    scene = start(kind, 3, gravity=parameter, grid_size=parameter, corridor_length=parameter)
    outcomes = [act(scene, action) for _ in range(kind.max_steps)]
    assert outcomes[-1].done.all()
    assert np.isfinite(scene.observe()).all()


def corridor_steps(server, replies):
    """What a player sends of one agent in a corridor of length 1, given these replies, and the agent's score."""
    score = Score("Corridor")
    with Communicator(server.address) as player:
        group = SceneAgents(player, start(Corridor, corridor_length=1), itertools.count(5), score)
        server.script += replies
        for _ in replies:
            step(player, [group])
    return [request.unity_output.rl_output for request in server.requests[2:-1]], score


def move(server, action):
    return server.reply({"Corridor?team=0": [{"discrete_actions": [action]}]})


def test_the_end_of_an_episode_travels_with_the_first_decision_of_the_next(server):
    steps, score = corridor_steps(server, [move(server, FORWARD), move(server, LEFT), server.reply()])
    (first,), (second,), (last, fresh) = (each.agentInfos["Corridor?team=0"].value for each in steps)
    correct = first.observations[0].float_data.data[0]
    assert [(record.id, record.done) for record in (last, fresh)] == [(5, True), (5, False)]
    assert not last.max_step_reached
    assert first.reward == fresh.reward == 0
    assert second.reward + last.reward == pytest.approx(score.mean_return)
    assert score.mean_return == pytest.approx(0.96 if correct else -1.04)
    assert steps[2].side_channel == wire.statistic_frame(wire.Statistic("Corridor/CorrectDoor", correct))


def test_running_out_of_time_is_marked(server):
    steps, _ = corridor_steps(server, [move(server, FORWARD)] * (Corridor.max_steps + 1))
    assert steps[-1].agentInfos["Corridor?team=0"].value[0].max_step_reached


def test_reset_restarts_an_agent_under_its_id_with_no_done_record(server):
    steps, score = corridor_steps(server, [move(server, FORWARD), server.reply(command=unity.RESET), server.reply()])
    records = [record for each in steps for record in each.agentInfos["Corridor?team=0"].value]
    assert [(record.id, record.done) for record in records] == [(5, False)] * 3
    assert [record.observations[0].float_data.data[2] for record in records] == [0, 1, 0]
    assert score.episodes == 0
