"""Past a limit the answer names it; below it, a step takes bounded time and memory."""

import sys
from contextlib import ExitStack
from functools import partial

import grpc
import numpy as np
import psutil
import pytest
from google.protobuf.internal.encoder import _VarintBytes

from policy_broker_client.player.link import Refused
from policy_broker_client.player.observations import png_image
from policy_broker_client.recordings import Recording
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire import limits
from policy_broker_client.wire.field_count import UNCOUNTED_BYTES
from policy_broker_client.wire.side_channels import Statistic, statistic_frame
from support.behaviors import ACTIONS, BALL, GRID, MEMORY, assert_same, episode, point
from support.broker import RunningBroker, eventually
from support.core import Call, Core
from support.playing import EXCHANGE, GOODBYE, actions_in, connect, decide, hello_bytes, raw_channel, record, step_bytes

SPARE_BYTES = 10 * limits.MAX_REQUEST_BYTES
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


def nested(payload, *numbers):
    """`payload` inside the fields with these numbers, the outermost first."""
    for number in reversed(numbers):
        payload = bytes([number << 3 | 2]) + _VarintBytes(len(payload)) + payload
    return payload


def swollen(piece, *numbers, size=limits.MAX_REQUEST_BYTES - 1000):
    """A step with one small piece repeated, written by hand since protobuf would need gigabytes for it."""
    return step_bytes({}) + nested(piece * (size // len(piece)), *numbers)


def camera(shape, data=b"", mapping=()):
    return unity.ObservationProto(
        shape=shape, compression_type=unity.PNG, compressed_data=data, compressed_channel_mapping=mapping
    )


def many_behaviors(*records, actions=None):
    keys = [f"B{index}" for index in range(limits.MAX_BEHAVIORS_PER_PLAYER - 1)]
    return step_bytes(dict.fromkeys(keys, records), actions and dict.fromkeys(keys, actions))


OUTPUT, STEP, RECORDS, OBSERVATION = (2,), (2, 1), (2, 1, 2, 2), (2, 1, 2, 2, 1, 13)
FAR_PAST_A_LIMIT = {
    "agent records in a step: empty ones": lambda: swollen(nested(b"", 1), *RECORDS),
    "agent records in a step: uncounted": lambda: swollen(nested(b"", 1), *RECORDS, size=UNCOUNTED_BYTES - 1000),
    "observations in a step: empty ones": lambda: swollen(nested(nested(b"", 13) * 1024, 1), *RECORDS, size=10**8),
    "observations in a step: uncounted": lambda: swollen(nested(nested(b"", 13) * 1024, 1), *RECORDS, size=8 * 10**6),
    "observations in a step: PNGs": lambda: step_bytes({BALL: [record(0, camera([3000, 1, 1]))] * 1000}),
    "behaviors in a player: listed": lambda: swollen(nested(b"", 2), *STEP),
    "behaviors in a player: introduced": lambda: swollen(nested(b"", 5), *OUTPUT, 2),
    "behaviors in a player: uncounted": lambda: swollen(nested(b"", 5), *OUTPUT, 2, size=UNCOUNTED_BYTES - 1000),
    "protobuf fields: a shape": lambda: swollen(b"\1", *OBSERVATION, 1),
    "protobuf fields: compression types": lambda: swollen(b"\1", *OBSERVATION, 2),
    "protobuf fields: a channel mapping": lambda: swollen(b"\1", *OBSERVATION, 5),
    "protobuf fields: branches": lambda: swollen(b"\1", *OUTPUT, 2, 5, 9, 3),
    "protobuf fields: blocks of floats": lambda: swollen(nested(b"", 1), *OBSERVATION, 4),
    "channels in a compressed image: one pixel each": lambda: step_bytes(
        {BALL: [record(0, camera([2**27, 1, 1], mapping=[0]))]}
    ),
    "decoded floats: behaviors just under": lambda: many_behaviors(record(0, unity.ObservationProto(shape=[2**27]))),
    "bytes of actions in a reply: behaviors just under": lambda: many_behaviors(
        record(0), actions=ActionSpec(limits.MAX_ACTIONS - 100)
    ),
}
TINY_PNG = png_image(np.zeros((3, 1, 1))).compressed_data
EMPTY_CHUNK = b"\0\0\0\0IDAT\x35\xaf\x06\x1e"
WASTEFUL = {
    "mask bytes": lambda: swollen(b"\1", *RECORDS, 1, 11),
    "side-channel frames": lambda: swollen(statistic_frame(Statistic("Flood", 1)), *STEP, 3),
    "PNG chunks": lambda: step_bytes(
        {BALL: [record(0, camera([3, 1, 1], TINY_PNG[:33] + EMPTY_CHUNK * 10**7 + TINY_PNG[33:]))]}
    ),
    "a long channel mapping": lambda: step_bytes({BALL: [record(0, camera([3, 1, 1], TINY_PNG, bytes(7 * 10**6)))]}),
    "floats that never come": lambda: step_bytes({BALL: [record(0, unity.ObservationProto(shape=[2**27]))]}),
    "one short mask among many agents": lambda: step_bytes(
        {"Idle": [record(0, forbidden=[True])] + [record(1)] * 40_000}, {"Idle": ActionSpec(0, (limits.MAX_ACTIONS,))}
    ),
}


@pytest.fixture(scope="module")
def broker(models):
    with RunningBroker("--models", models, "--deterministic") as running:
        yield running
    assert "traceback=" not in running.log


@pytest.fixture
def exchange(broker):
    """Where the system can cap a running process, the broker has room for only a few copies of a request.

    The cap is set afresh for each test, since malloc keeps some of what each of gRPC's threads has freed.
    """
    if sys.platform == "linux":
        process = psutil.Process(broker.process.pid)
        _, hard = process.rlimit(psutil.RLIMIT_DATA)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + SPARE_BYTES, hard))
    with raw_channel(broker.address) as channel:
        call = partial(channel.unary_unary(EXCHANGE), timeout=60)
        call(hello_bytes())
        yield call
        call(GOODBYE)


@pytest.mark.parametrize("case", PAST_A_LIMIT | FAR_PAST_A_LIMIT)
def test_a_step_past_a_limit_is_refused_by_name_and_changes_nothing(models, exchange, case):
    first = exchange(step_bytes({MEMORY: [record(0, point(0))]}, {MEMORY: ACTIONS[MEMORY]}))
    with pytest.raises(grpc.RpcError) as refusal:
        exchange((PAST_A_LIMIT | FAR_PAST_A_LIMIT)[case]())
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert case.partition(":")[0] in refusal.value.details()
    second = exchange(step_bytes({MEMORY: [record(0, point(1))], BALL: [record(0, point(2))], GRID: []}, ACTIONS))
    remembered = episode(models / "Memory.onnx", point(0), point(1))
    assert_same(actions_in(first, MEMORY) + actions_in(second, MEMORY), remembered)
    assert_same(actions_in(second, BALL), episode(models / "Ball.onnx", point(2)))


@pytest.mark.parametrize("case", WASTEFUL)
def test_a_wasteful_step_within_the_limits_is_answered(broker, exchange, case):
    assert unity.UnityMessageProto.FromString(exchange(WASTEFUL[case]())).header.status == 200
    assert broker.metric("fallback_actions_total", reason="internal_error") == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can cap a running process")
def test_a_broker_that_runs_out_of_memory_while_receiving_ends_and_keeps_its_recording(models, tmp_path):
    with RunningBroker("--models", models, "--record", tmp_path) as starved, raw_channel(starved.address) as channel:
        exchange = partial(channel.unary_unary(EXCHANGE), timeout=30)
        exchange(hello_bytes())
        exchange(step_bytes({BALL: [record(0, point(0))]}, {BALL: ACTIONS[BALL]}))
        eventually(lambda: starved.metric("recording_written_records_total"))
        exchange(step_bytes({BALL: [record(0, point(0), done=True)]}))
        # Room for gRPC's own copy of the request, but not for Python's as well.
        process, size = psutil.Process(starved.process.pid), limits.MAX_REQUEST_BYTES
        _, hard = process.rlimit(psutil.RLIMIT_DATA)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + size * 7 // 4, hard))
        with pytest.raises(grpc.RpcError) as failure:
            exchange(bytes(size))
        assert failure.value.code() == grpc.StatusCode.UNAVAILABLE
        assert starved.process.wait(30) == 1
        assert "event=thread_died" in starved.log
    assert [each.terminated for each in Recording(tmp_path).episodes("Ball")] == [True]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no limit on open files")
def test_a_thousand_players_join_a_worker_that_started_with_256_files(models):
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        broker = stack.enter_context(RunningBroker("--models", models))
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
        for _ in range(1100):
            stack.enter_context(raw_channel(broker.address)).unary_unary(EXCHANGE)(hello_bytes(), timeout=60)
        assert broker.metric("players") == 1100


@pytest.mark.usefixtures("exchange")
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


@pytest.mark.parametrize("case", ["bytes of actions in a reply", "sensor layouts"])
def test_a_refused_step_leaves_no_behavior_and_no_request_behind(models, case):
    core = Core(models)
    call = Call(PAST_A_LIMIT[case](), core.join(BALL, ACTIONS[BALL]).peer)
    holders = sys.getrefcount(call)
    assert isinstance(core.exchange([call])[0], limits.LimitError)
    call.answer = None
    assert sys.getrefcount(call) == holders
    assert core.broker.status()["players"][0]["behaviors"] == []
