"""A broker is ready only once it has a model."""

import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from support.behaviors import ACTIONS, BALL, point, write_ball
from support.broker import RunningBroker, eventually
from support.playing import connect, decide, record

SEVERAL = pytest.param(2, marks=pytest.mark.skipif(sys.platform != "linux", reason="--workers needs Linux"))


def is_healthy(broker):
    with grpc.insecure_channel(broker.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return reply.status == reply.SERVING


@pytest.mark.parametrize("workers", [1, SEVERAL])
def test_a_broker_is_not_ready_until_a_model_loads(tmp_path, workers):
    with RunningBroker("--models", tmp_path, "--workers", workers) as broker, connect(broker, ACTIONS) as player:
        code, body = broker.get("/readyz")
        assert (code, is_healthy(broker), broker.get("/healthz")[0]) == (503, False, 200)
        assert "no model is loaded" in body
        assert [sample.value for sample in broker.samples("models_loaded")] == [0]
        assert decide(player, BALL, record(0, point(0))) == [[0, 0]]

        (tmp_path / "Ball.onnx").write_text("broken")
        eventually(lambda: "Ball.onnx cannot be served" in broker.get("/readyz")[1])
        status = broker.status()
        assert not status["ready"]
        assert "Ball.onnx cannot be served" in status["not_ready_reason"]

        write_ball(tmp_path / "Ball.onnx")
        eventually(lambda: broker.metric("models_loaded") == workers)
        eventually(lambda: broker.get("/readyz")[0] == 200 and is_healthy(broker))
        assert broker.status()["not_ready_reason"] is None


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_a_broker_with_no_model_drains_and_a_late_model_does_not_make_it_ready(tmp_path):
    with RunningBroker("--models", tmp_path, config={"drain_seconds": 8}) as broker:
        with connect(broker, ACTIONS) as player:
            broker.process.terminate()
            eventually(lambda: "draining" in broker.get("/readyz")[1])
            assert decide(player, BALL, record(0, point(0))) == [[0, 0]]
            write_ball(tmp_path / "Ball.onnx")
            eventually(lambda: "event=model_loaded" in broker.log)
            assert (broker.get("/readyz")[0], is_healthy(broker)) == (503, False)
        assert broker.process.wait(60) == 0
