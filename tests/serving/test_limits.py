"""Past a limit the answer names it; below it, what the broker remembers stays bounded."""

import gc
import weakref

import grpc
import numpy as np
import pytest

from policy_broker.sessions import roster
from policy_broker.sessions.agents import MAX_REMEMBERED_AGENTS
from policy_broker.sessions.conversation import Call
from policy_broker_client.player.link import Refused
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire import limits
from support.behaviors import ACTIONS, BALL, MEMORY, assert_same, episode, point
from support.broker import RunningBroker
from support.core import Core
from support.playing import EXCHANGE, connect, decide, hello_bytes, raw_channel, record, step_bytes

GOODBYE = unity.UnityMessageProto(header=unity.HeaderProto(status=400)).SerializeToString()
PAST_A_LIMIT = {
    "50,001 agent records": lambda: step_bytes({BALL: [record(0)] * (limits.MAX_AGENTS_PER_STEP + 1)}),
    "257 behaviors": lambda: step_bytes({f"B{index}": [] for index in range(257)}),
    "bytes of actions in a reply": lambda: step_bytes({BALL: [record(0)] * 2000}, {BALL: ActionSpec(1000)}),
    "actions of one agent": lambda: step_bytes({BALL: [record(0)]}, {BALL: ActionSpec(2**31 - 1)}),
    "characters in a behavior name": lambda: step_bytes({"x" * 2000: [record(0)]}),
    "sensors on an agent": lambda: step_bytes({BALL: [record(0, *[[1]] * 2000)]}),
    "sensor layouts": lambda: step_bytes({BALL: [record(size, np.ones(size)) for size in range(20)]}),
    "decoded floats": lambda: step_bytes({BALL: [record(0, unity.ObservationProto(shape=[2**31 - 1]))]}),
    "pixels in an image": lambda: step_bytes({BALL: [record(0, unity.ObservationProto(shape=[1, 5000, 5000]))]}),
    str(limits.MAX_REQUEST_BYTES): lambda: bytes(limits.MAX_REQUEST_BYTES + 1),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_a_step_past_a_limit_is_refused_by_name(broker, limit):
    with raw_channel(broker.address) as channel:
        exchange = channel.unary_unary(EXCHANGE)
        exchange(hello_bytes())
        with pytest.raises(grpc.RpcError) as refusal:
            exchange(PAST_A_LIMIT[limit]())
        exchange(GOODBYE)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert limit in refusal.value.details()


def test_a_request_of_64_mib_is_served(broker):
    key, wide = "Wide?team=1", record(0, np.zeros(65_536))
    with connect(broker, {key: ActionSpec(2)}) as player:
        assert len(decide(player, key, *[wide] * 257)) == 257
        assert player.tally.faults == 0


def test_a_player_too_many_is_refused_at_the_hello_and_the_others_play_on(models):
    with RunningBroker("--models", models, config={"max_players": 2}) as broker:
        first, second = connect(broker, ACTIONS), connect(broker, ACTIONS)
        with pytest.raises(Refused, match="3 players on one worker is past the limit of 2"):
            connect(broker, ACTIONS)
        assert any(decide(first, BALL, record(0, point(0)))[0])
        second.close()
        connect(broker, ACTIONS).close()
        first.close()


def test_short_episodes_with_new_ids_leave_nothing_behind(models):
    core = Core(models)
    player, template = core.join(MEMORY, ACTIONS[MEMORY]), record(0, point(0))
    for first in range(0, 100_000, 5000):
        ids = range(first, first + 5000)
        for done in (False, True):
            records = [unity.AgentInfoProto(id=agent, done=done, observations=template.observations) for agent in ids]
            core.call(player.call_for(*records))
    assert (core.metric("episodes_total"), core.metric("agents")) == (100_000, 0)
    session = weakref.ref(core.broker.roster.get(player.peer).sessions[MEMORY])
    gc.disable()
    try:
        core.call(Call(GOODBYE, player.peer))
        assert session() is None
    finally:
        gc.enable()


def test_agents_that_leave_without_a_word_are_forgotten_before_one_that_plays(models):
    core = Core(models)
    player, template = core.join(MEMORY, ACTIONS[MEMORY]), record(0, point(0))
    actions = []
    for first in range(1, MAX_REMEMBERED_AGENTS + 20_000, 20_000):
        ghosts = [
            unity.AgentInfoProto(id=agent, observations=template.observations) for agent in range(first, first + 20_000)
        ]
        actions.append(player.decide(template, *ghosts)[0])
        assert core.metric("agents") <= MAX_REMEMBERED_AGENTS
    assert core.metric("memory_resets_total", reason="forgotten") > 0
    assert_same(actions, episode(models / "Memory.onnx", *[point(0)] * len(actions)))


def test_a_paused_editor_leaves_the_gauge_resumes_with_its_memory_and_is_forgotten_in_the_end(models):
    core = Core(models)
    player = core.join(MEMORY, ACTIONS[MEMORY])

    def pause(seconds):
        core.broker.roster.get(player.peer).last_heard -= seconds
        core.broker.sweep_players(lambda: {player.peer})

    actions = player.decide(record(0, point(0)))
    pause(roster.FORGOTTEN_SECONDS - 60)
    assert core.metric("players") == 0
    actions += player.decide(record(0, point(1)))
    assert core.metric("players") == 1
    assert_same(actions, episode(models / "Memory.onnx", point(0), point(1)))
    pause(roster.FORGOTTEN_SECONDS + 1)
    assert core.broker.status()["players"] == []
