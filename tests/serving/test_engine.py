"""Calls that arrive together, overlap or pile up."""

import sys
import threading

import numpy as np
import pytest

from policy_broker.inference import scheduler
from policy_broker.inference.policy import ProgramPolicy
from policy_broker_client.client import Client
from policy_broker_client.player.observations import png_image
from policy_broker_client.spec import ActionSpec
from policy_broker_client.wire.relayed import SEQUENCE_METADATA, SESSION_METADATA
from policy_broker_client.wire.side_channels import Statistic, statistic_frame
from resilience.parts import frozen
from support.behaviors import ACTIONS, BALL, MEMORY, assert_same, episode, point
from support.broker import RunningBroker, eventually
from support.core import Call, Core
from support.playing import EXCHANGE, GOODBYE, actions_in, hello_bytes, raw_channel, record, step_bytes

CAMERA = "Camera?team=0"


def relayed(request, sequence):
    return Call(request, "relay", {SESSION_METADATA: "secret", SEQUENCE_METADATA: str(sequence)})


def test_batches_form_across_players_over_grpc(models):
    with RunningBroker("--models", models, "--deterministic") as broker, Client(broker.address) as client:
        channels = [raw_channel(broker.address) for _ in range(32)]
        players = [channel.unary_unary(EXCHANGE) for channel in channels]
        for player in players:
            player(hello_bytes())
        client.act("Ball", {"obs_0": [point(0)]})
        for _ in range(5):
            with frozen(broker.process.pid):
                steps = [step_bytes({BALL: [record(0, point(number))]}, ACTIONS) for number in range(32)]
                replies = [player.future(step) for player, step in zip(players, steps, strict=True)]
            for number, reply in enumerate(replies):
                assert_same(actions_in(reply.result(60), BALL), episode(models / "Ball.onnx", point(number)))
        assert broker.metric("batch_size_sum") == 1 + 5 * 32
        assert broker.metric("batch_size_count") < 5 * 32 / 2
        for channel in channels:
            channel.close()


def test_a_step_its_retry_and_a_goodbye_in_one_tick_are_all_answered_in_order(models):
    core = Core(models)
    core.call(relayed(hello_bytes(), 0))
    step = step_bytes({MEMORY: [record(0, point(0))]}, ACTIONS)
    first, retry, goodbye = core.exchange([relayed(step, 1), relayed(step, 1), relayed(GOODBYE, 2)])
    assert_same(actions_in(first, MEMORY), episode(models / "Memory.onnx", point(0)))
    assert (retry, actions_in(goodbye, MEMORY)) == (first, [])
    assert (core.metric("retried_steps_total"), core.metric("players_left_total", reason="goodbye")) == (1, 1)


def test_overlapping_steps_on_one_connection_idle_from_then_on_and_name_the_relay(models):
    core = Core(models)
    player = core.join(MEMORY, ACTIONS[MEMORY])
    replies = core.exchange([player.call_for(record(0, point(0))), player.call_for(record(0, point(1)))])
    assert [actions_in(reply, MEMORY) for reply in replies] == [[[0, 0, 0]]] * 2
    assert player.decide(record(0, point(0), done=True, reward=1), record(0, point(0))) == [[0, 0, 0]]
    assert core.metric("episode_return_count") == 0
    assert "policy-broker relay" in player.status()["fallbacks"]["shared_connection"]["detail"]


@pytest.fixture
def stalled_cameras(monkeypatch):
    """Runs of the camera model wait for this event."""
    may_run, run = threading.Event(), ProgramPolicy.run
    monkeypatch.setattr(
        ProgramPolicy, "run", lambda self, batch: (not batch.tensors or may_run.wait()) and run(self, batch)
    )
    may_run.set()
    yield may_run
    may_run.set()


def test_a_quick_model_plays_on_while_a_slow_one_runs_and_its_images_wait_undecoded(
    models, stalled_cameras, monkeypatch
):
    image = record(0, png_image(np.ones((3, 180, 320))))
    monkeypatch.setattr(scheduler, "MAX_DECODED_IN_QUEUE", 2 * 3 * 180 * 320)
    core = Core(models)
    stalled_cameras.clear()
    slow = [core.join(CAMERA, ActionSpec(2)).call_for(image) for _ in range(10)]
    quick = core.join(BALL, ACTIONS[BALL])
    core.engine.tick(slow)
    eventually(lambda: core.engine.tick([]) is None or core.engine._models.unfinished_jobs == 2)
    other_camera = core.join("Unserved?team=0", ActionSpec(2))
    for _ in range(20):
        assert other_camera.decide(image) == [[0, 0]]
        assert_same(quick.decide(record(0, point(0))), episode(models / "Ball.onnx", point(0)))
    assert [call.answer for call in slow] == [None] * 10
    assert core.engine._models.unfinished_jobs == 2
    stalled_cameras.set()
    eventually(lambda: core.engine.tick([]) is None or all(call.answer for call in slow))
    assert core.metric("decisions_total", behavior="Camera") == 10


def test_ten_times_the_statistics_keys_take_ten_times_the_work(models):
    def calls_made(keys):
        core, count = Core(models), [0]
        frames = b"".join(statistic_frame(Statistic(f"Arena/Key number {key}", 1)) for key in range(keys))
        call = Call(step_bytes({}, side_channel=frames), core.join(BALL, ACTIONS[BALL]).peer)
        core.call(call)
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            core.call(call)
        finally:
            sys.setprofile(None)
        return count[0]

    assert calls_made(10_000) < 12 * calls_made(1000)
