"""Unity's protocol, through the socket."""

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from policy_broker_client.player.communicator import Communicator
from policy_broker_client.player.link import Refused
from policy_broker_client.spec import ActionSpec
from policy_broker_client.wire.side_channels import EngineSetting
from support.behaviors import ACTIONS, BALL, GRID, MEMORY, assert_same, episode, point
from support.broker import RunningBroker, eventually, run_cli
from support.playing import EXCHANGE, GOODBYE, connect, decide, hello_bytes, raw_channel, record, step_bytes


@pytest.mark.parametrize("version", ["1.0.0", "1.1.0", "1.2.0", "1.3.0", "1.4.0", "1.5.0"])
def test_every_communication_version_gets_its_actions(broker, models, version):
    with connect(broker, {key: ACTIONS[key] for key in (BALL, GRID)}, communication_version=version) as player:
        assert_same(decide(player, BALL, record(0, point(0))), episode(models / "Ball.onnx", point(0)))
        masked = record(1, point(1), forbidden=[1, 1, 0, 1, 0])
        assert decide(player, GRID, masked) == [[2, 1]]
        assert player.tally.faults == 0


def test_another_major_version_is_refused_at_the_hello(broker):
    with pytest.raises(Refused, match=r"'0\.15\.0'.*1\.0 to 1\.5"):
        Communicator(broker.address, communication_version="0.15.0").connect()


def test_the_game_is_left_alone_and_each_player_has_its_own_seed(broker):
    with connect(broker, {}) as first, connect(broker, {}) as second:
        assert (first.engine_settings, first.environment_parameters, first.server.num_areas) == ({}, {}, 1)
        assert 100 <= first.seed < second.seed


def test_what_is_configured_reaches_the_game(models):
    engine = {"time_scale": 20, "width": 84, "height": 64, "quality_level": 0, "target_frame_rate": -1}
    config = {"engine": engine, "environment_parameters": {"gravity": 9.5}, "num_areas": 3}
    with RunningBroker("--models", models, config=config) as broker, connect(broker, {}) as player:
        assert player.engine_settings == {
            EngineSetting.TIME_SCALE: (20,),
            EngineSetting.RESOLUTION: (84, 64),
            EngineSetting.QUALITY_LEVEL: (0,),
            EngineSetting.TARGET_FRAME_RATE: (-1,),
        }
        assert (player.environment_parameters, player.server.num_areas) == ({"gravity": 9.5}, 3)


def test_an_id_that_ends_and_restarts_in_one_step_has_fresh_memory(broker, models):
    a, b = point(0), point(1)
    first, second = episode(models / "Memory.onnx", a, b)
    (fresh,) = episode(models / "Memory.onnx", b)
    assert not np.allclose(second, fresh, atol=1e-3)
    with connect(broker, ACTIONS) as player:
        assert_same(decide(player, MEMORY, record(3, a), record(4, a)), [first, first])
        assert_same(decide(player, MEMORY, record(3, a, done=True), record(3, b), record(4, b)), [fresh, second])
        assert decide(player, MEMORY, record(4, b, done=True)) == []
        assert not player.last_reply.unity_input.rl_input.agent_actions
        assert player.tally.faults == 0


def test_a_late_behavior_is_served_and_a_silent_one_is_left_out(broker, models):
    with connect(broker, ACTIONS) as player:
        for _ in range(50):
            decide(player, BALL, record(0, point(0)))
            assert list(player.last_reply.unity_input.rl_input.agent_actions) == [BALL]
        assert_same(decide(player, GRID, record(1, point(1))), episode(models / "Grid.onnx", point(1)))


def test_behaviors_and_teams_share_a_step(broker, models):
    keys = {**ACTIONS, "Ball?team=7": ACTIONS[BALL]}
    with connect(broker, keys) as player:
        for agent, key in enumerate(keys):
            player.put_observations(key, record(agent, point(agent)))
        player.decide_batch()
        for agent, key in enumerate(keys):
            continuous, discrete = player.get_actions(key, agent)
            assert_same([continuous + discrete], episode(models / f"{key.split('?')[0]}.onnx", point(agent)))


def test_two_players_with_the_same_agent_id_each_equal_their_solo_run(broker, models):
    runs = [[point(10 * index + step) for step in range(5)] for index in range(2)]
    with connect(broker, ACTIONS) as first, connect(broker, ACTIONS) as second:
        steps = [
            (decide(first, MEMORY, record(0, a)), decide(second, MEMORY, record(0, b)))
            for a, b in zip(*runs, strict=True)
        ]
    for index, run in enumerate(runs):
        assert_same([step[index][0] for step in steps], episode(models / "Memory.onnx", *run))


@pytest.mark.parametrize("version", ["1.0.0", "1.5.0"])
def test_a_player_that_reconnects_is_served(broker, models, version):
    before = broker.metric("players_joined_total", reason="reconnect")
    with connect(broker, {GRID: ACTIONS[GRID]}, communication_version=version) as player:
        decide(player, GRID, record(0, point(0)))
        player.reconnect()
        assert decide(player, GRID, record(0, point(1), forbidden=[1, 0, 1, 1, 0])) == [[1, 1]]
        assert player.tally.faults == 0
    assert broker.metric("players_joined_total", reason="reconnect") == before + 1


def test_a_reconnected_player_starts_with_fresh_memory_and_the_loss_is_counted(broker, models):
    before = broker.metric("memory_resets_total", reason="reconnect")
    with connect(broker, ACTIONS) as player:
        decide(player, MEMORY, record(0, point(0)))
        player.reconnect()
        assert_same(decide(player, MEMORY, record(0, point(1))), episode(models / "Memory.onnx", point(1)))
        decide(player, MEMORY, record(0, point(1), done=True), record(0, point(2)))
    assert broker.metric("memory_resets_total", reason="reconnect") == before + 1


def test_a_second_play_on_one_connection_starts_afresh(broker):
    step = step_bytes({MEMORY: [record(0, point(0))]}, ACTIONS)
    with raw_channel(broker.address) as channel:
        exchange = channel.unary_unary(EXCHANGE)
        exchange(hello_bytes())
        first, second = exchange(step), exchange(step)
        exchange(GOODBYE)
        exchange(hello_bytes())
        assert exchange(step) == first != second


def test_a_request_past_grpcs_default_limit_is_served(broker):
    key = "Wide?team=0"
    with connect(broker, {key: ActionSpec(2)}) as player:
        actions = decide(player, key, *(record(agent, np.full(65_536, agent / 100)) for agent in range(16)))
    assert len(actions) == 16
    assert broker.metric("decisions_total", behavior="Wide") == 16


def test_players_leave_the_gauge_with_or_without_a_goodbye(broker):
    eventually(lambda: broker.metric("players") == 0)
    polite, crashing, paused = (connect(broker, ACTIONS) for _ in range(3))
    first = decide(paused, MEMORY, record(0, point(0)))
    assert (broker.metric("players"), broker.metric("agents", behavior="Memory")) == (3, 1)
    polite.close()
    assert broker.metric("players") == 2
    crashing.vanish()
    eventually(lambda: broker.metric("players") == 1)
    assert decide(paused, MEMORY, record(0, point(0))) != first
    paused.close()
    assert (broker.status()["players"], broker.metric("agents")) == ([], 0)


def test_status_names_the_usual_causes_while_no_agent_has_asked(broker):
    with connect(broker, ACTIONS) as player:
        shown = run_cli("status", "--metrics-port", broker.metrics_port).stdout
        assert "no agent has asked for a decision" in shown
        assert "DecisionRequester" in shown
        assert any(decide(player, BALL, record(0, point(0)))[0])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_health_and_reflection(broker, host):
    with raw_channel(f"{host}:{broker.port}") as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        database = ProtoReflectionDescriptorDatabase(channel)
        assert health.status == health.SERVING
        for service in database.get_services():
            assert database.FindFileContainingSymbol(service).service
        assert "communicator_objects.UnityToExternalProto" in database.get_services()
    assert [broker.get(path)[0] for path in ("/healthz", "/readyz", "/nothing")] == [200, 200, 404]


@pytest.mark.parametrize("garbage", [b"", b"\xff\xff\xff", step_bytes({BALL: [record(0, point(0))]})[:-3]])
def test_bytes_that_are_no_message_get_invalid_argument(broker, garbage):
    with raw_channel(broker.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary(EXCHANGE)(garbage)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
