"""The communicator ends the game wherever Unity would, and counts what Unity lets pass."""

import math
import socket

import grpc
import pytest

from policy_broker_client.player.communicator import Communicator
from policy_broker_client.player.link import BadReply, CallFailed, Refused, ToldToQuit, Unreachable
from policy_broker_client.player.observations import vector
from policy_broker_client.player.remote_policy import Tally
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire import side_channels as wire

BALL, GRID = "Ball?team=0", "Grid?team=1"
PUSH = {"continuous_actions": [0.5, -1]}


def record(agent, **fields):
    return unity.AgentInfoProto(id=agent, observations=[vector([1, 2])], **fields)


def connect(server, **options):
    player = Communicator(server.address, timeout=30, **options).connect()
    player.subscribe(BALL, ActionSpec(continuous=2))
    player.subscribe(GRID, ActionSpec(branches=(3, 2)))
    return player


@pytest.fixture
def player(server):
    with connect(server) as connected:
        yield connected


def decide(server, player, reply, key=BALL, records=None):
    server.script.append(reply)
    for each in records or [record(0), record(1)]:
        player.put_observations(key, each)
    return player.decide_batch()


def test_actions_go_to_the_live_records_in_order(server, player):
    records = [record(7, done=True), record(3), record(7), record(5, done=True)]
    decide(server, player, server.reply({BALL: [PUSH, {"continuous_actions": [1, 2]}]}), records=records)
    assert [player.get_actions(BALL, agent).continuous for agent in (3, 7, 5)] == [[0.5, -1], [1, 2], [0, 0]]
    assert player.tally == Tally(steps=1, decisions=2)


def test_an_action_stays_in_force_until_the_agents_next_record(server, player):
    decide(server, player, server.reply({BALL: [PUSH, PUSH]}))
    decide(server, player, server.reply(), records=[record(1, done=True)])
    assert [player.get_actions(BALL, agent).continuous for agent in (0, 1)] == [[0.5, -1], [0, 0]]


def test_no_call_is_made_without_records(server, player):
    player.report_statistic("Wins", 1)
    player.decide_batch()
    assert len(server.requests) == 2


def test_a_late_behavior_is_listed_empty_and_introduced_once_with_its_first_record(server, player):
    for key in (BALL, GRID, GRID):
        decide(server, player, server.reply(), key)
    steps = [request.unity_output for request in server.requests[2:]]
    assert [[brain.brain_name for brain in step.rl_initialization_output.brain_parameters] for step in steps] == [
        [BALL],
        [GRID],
        [],
    ]
    assert not steps[2].HasField("rl_initialization_output")
    assert {key: len(infos.value) for key, infos in steps[0].rl_output.agentInfos.items()} == {BALL: 2, GRID: 0}


FATAL = {
    "too few actions": (lambda s: s.reply({BALL: [PUSH]}), BadReply, "2 agents .* only 1"),
    "wrong width": (lambda s: s.reply({BALL: [PUSH, {"continuous_actions": [1]}]}), BadReply, "got 1 continuous"),
    "wrong kind": (lambda s: s.reply({BALL: [PUSH, {"discrete_actions": [1]}]}), BadReply, "1 discrete"),
    "key without its team": (lambda s: s.reply({"Ball": [PUSH, PUSH]}), BadReply, "never sent a record"),
    "key that was only listed": (lambda s: s.reply({BALL: [PUSH, PUSH], GRID: []}), BadReply, "never sent a record"),
    "no rl_input": (lambda s: unity.UnityMessageProto(header={"status": 200}), BadReply, "no rl_input"),
    "cut frame": (lambda s: s.reply(side_channel=b"short"), BadReply, "side channels"),
    "no header": (lambda s: unity.UnityMessageProto(unity_input={"rl_input": {}}), ToldToQuit, "status 0"),
    "status 400": (lambda s: unity.UnityMessageProto(header={"status": 400}), ToldToQuit, "status 400"),
    "QUIT": (lambda s: s.reply(command=unity.QUIT), ToldToQuit, "QUIT"),
    "failed call": (lambda s: lambda context: context.abort(grpc.StatusCode.INTERNAL, "oops"), CallFailed, "oops"),
    "over 4 MiB": (lambda s: s.reply(side_channel=bytes(4 << 20)), CallFailed, "RESOURCE_EXHAUSTED"),
}


@pytest.mark.parametrize(("reply", "error", "message"), FATAL.values(), ids=FATAL)
def test_a_reply_that_would_end_unity_ends_the_player_with_no_goodbye(server, player, reply, error, message):
    with pytest.raises(error, match=message):
        decide(server, player, reply(server))
    player.close()
    assert [request.header.status for request in server.requests] == [200] * 3


@pytest.mark.parametrize(
    ("entries", "expected", "counts"),
    [
        (None, [0, 0], {"unanswered": 1}),
        ([], [0, 0], {"unanswered": 1}),
        ([{"vector_actions_deprecated": [1, 1]}], [0, 0], {"unanswered": 1}),
        ([{"discrete_actions": [1, 0]}] * 3, [1, 0], {"surplus": 2}),
        ([{"discrete_actions": [2, 0]}], [2, 0], {"masked": 1}),
        ([{"discrete_actions": [0, 1]}], [0, 1], {"masked": 1}),
        ([{"discrete_actions": [3, 0]}], [3, 0], {"invalid": 1}),
        ([{"discrete_actions": [-1, 0]}], [-1, 0], {"invalid": 1}),
    ],
)
def test_what_unity_lets_pass_is_counted(server, player, entries, expected, counts):
    reply = server.reply({} if entries is None else {GRID: entries})
    decide(server, player, reply, GRID, [record(0, action_mask=[False, False, True, False, True])])
    assert player.get_actions(GRID, 0).discrete == expected
    assert player.tally == Tally(steps=1, decisions=1, **counts)
    assert player.tally.faults


def test_nan_reaches_the_game_and_is_counted(server, player):
    decide(server, player, server.reply({BALL: [PUSH, {"continuous_actions": [math.nan, 0]}]}))
    assert math.isnan(player.get_actions(BALL, 1).continuous[0])
    assert player.tally.invalid == 1


def test_reset_discards_the_replys_actions(server, player):
    assert decide(server, player, server.reply({BALL: [PUSH]}, command=unity.RESET))
    assert player.get_actions(BALL, 0).continuous == [0, 0]
    assert not decide(server, player, server.reply({BALL: [PUSH, PUSH]}))
    assert player.tally == Tally(steps=2, decisions=2, resets=1)


def test_before_communication_1_3_only_the_deprecated_fields_count(server):
    with connect(server, package_version="1.5.0", communication_version="1.2.0") as old:
        old.put_observations(BALL, record(0))
        entries = {BALL: [PUSH | {"vector_actions_deprecated": [3, 4]}], GRID: [{"vector_actions_deprecated": [2, 1]}]}
        decide(server, old, server.reply(entries), GRID, [record(1)])
        assert old.get_actions(BALL, 0) == ([3, 4], [])
        assert old.get_actions(GRID, 1) == ([], [2, 1])
        with pytest.raises(ValueError, match="cannot describe"):
            old.subscribe("Hybrid?team=0", ActionSpec(1, (2,)))
    capabilities = server.requests[0].unity_output.rl_initialization_output.capabilities
    assert (capabilities.compressedChannelMapping, capabilities.hybridActions) == (True, False)
    brains = server.requests[2].unity_output.rl_initialization_output.brain_parameters
    assert [(b.vector_action_size_deprecated, b.vector_action_space_type_deprecated) for b in brains] == [
        ([2], unity.continuous),
        ([3, 2], unity.discrete),
    ]
    assert not any(brain.HasField("action_spec") for brain in brains)


def test_a_hybrid_behavior_needs_the_servers_capability(server):
    server.script.append(server.welcome(capabilities={"baseRLCapabilities": True}))
    with connect(server) as player:
        player.subscribe("Hybrid?team=0", ActionSpec(1, (2,)))
        with pytest.raises(BadReply, match="hybridActions"):
            decide(server, player, server.reply(), "Hybrid?team=0")


HANDSHAKES = {
    "capabilities": lambda s: [s.welcome(capabilities=None)],
    "numeric communication_version": lambda s: [s.welcome(communication_version="one")],
    "rl_initialization_input": lambda s: [s.reply()],
    "rl_input": lambda s: [s.welcome(), unity.UnityMessageProto(header={"status": 200})],
    "status 200": lambda s: [unity.UnityMessageProto(header={"status": 400}, unity_input=s.welcome().unity_input)],
}


@pytest.mark.parametrize(("lack", "script"), HANDSHAKES.items(), ids=HANDSHAKES)
def test_an_incomplete_handshake_still_makes_the_second_call_and_no_goodbye(server, lack, script):
    server.script += script(server)
    with pytest.raises(Refused, match=lack):
        connect(server)
    assert [request.header.status for request in server.requests] == [200, 200]


def test_a_refusal_carries_the_servers_reason_as_plain_text(server):
    server.script.append(lambda context: context.abort(grpc.StatusCode.UNAVAILABLE, "draining\n\x1b[2Jnow"))
    with pytest.raises(Refused, match=r"refused the player: draining\\n\\x1b\[2Jnow") as refusal:
        connect(server)
    assert refusal.value.code == grpc.StatusCode.UNAVAILABLE


def test_wait_outlasts_a_server_that_is_not_ready(server):
    server.script += [lambda context: context.abort(grpc.StatusCode.UNAVAILABLE, "starting")] * 2
    with Communicator(server.address).connect(wait=30) as player:
        assert player.seed == 7


def test_nobody_listens():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(Unreachable, match="nothing listens there"):
            Communicator(f"127.0.0.1:{reserved.getsockname()[1]}").connect(wait=0.2)


def test_side_channels_both_ways(server):
    settings = wire.engine_frame(wire.EngineSetting.TIME_SCALE, 20) + wire.parameter_frame("gravity", 2.5)
    unreadable = wire.frame(bytes(16), b"unknown") + wire.frame(wire.ENGINE_CONFIGURATION, b"")
    server.script += [server.welcome(), server.reply(side_channel=unreadable + settings)]
    with connect(server) as player:
        assert player.engine_settings == {wire.EngineSetting.TIME_SCALE: (20,)}
        assert player.environment_parameters == {"gravity": 2.5}
        assert player.side_channels.dropped_frames == 2
        player.report_statistic("Wins", 3, wire.Aggregation.SUM)
        decide(server, player, server.reply(side_channel=wire.parameter_frame("gravity", 4)))
        decide(server, player, server.reply())
        assert player.environment_parameters == {"gravity": 4}
    assert [request.unity_output.rl_output.side_channel for request in server.requests[2:4]] == [
        wire.statistic_frame(wire.Statistic("Wins", 3, wire.Aggregation.SUM)),
        b"",
    ]


def test_each_player_has_its_own_connection_whatever_the_proxy_variables_say(server, monkeypatch):
    with socket.socket() as dead_proxy:
        dead_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "")
        monkeypatch.delenv("no_proxy", raising=False)
        with connect(server), connect(server):
            first, again, second, _ = server.peers
    assert first == again != second


def test_reconnecting_sends_neither_hello_nor_brain_parameters(server, player):
    decide(server, player, server.reply())
    player.reconnect()
    decide(server, player, server.reply())
    assert server.peers[2] != server.peers[3]
    assert not server.requests[3].unity_output.HasField("rl_initialization_output")


@pytest.mark.parametrize(("leave", "statuses"), [("close", [200, 200, 400]), ("vanish", [200, 200])])
def test_leaving(server, player, leave, statuses):
    getattr(player, leave)()
    player.close()
    assert [request.header.status for request in server.requests] == statuses
