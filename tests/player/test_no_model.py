"""`play` tells idle actions from a model's, which may be zeros too."""

import shutil

import pytest

from policy_broker_client.spec import ActionSpec
from resilience.parts import RunningRelay
from support.broker import RunningBroker, eventually, run_cli
from support.graphs import Graph
from support.playing import connect, decide, record


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    graph = Graph()
    graph.output("continuous_actions", graph.Mul(graph.MatMul(graph.input("obs_0", 6), graph.weights(6, 2)), 0.0))
    graph.save(folder / "Balance.onnx")
    shutil.copy(folder / "Balance.onnx", folder / "Corridor.onnx")
    return folder


@pytest.fixture(scope="module")
def broker(models):
    with RunningBroker("--models", models) as running:
        yield running


def test_a_missing_or_unfit_model_fails_the_run_also_through_a_relay(broker):
    with RunningRelay(broker) as relay:
        for server in (broker, relay):
            result = run_cli("play", "--to", server.address, "--steps", 30)
            assert result.returncode == 1
            assert "So far no model served Corridor, MaskedGrid:" in result.stdout
            assert "no model served Corridor, MaskedGrid:" in result.stderr


def test_a_model_that_gives_zeros_is_a_model(broker):
    result = run_cli("play", "--to", broker.address, "--scene", "Balance", "--steps", 5)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_model_that_arrives_late_counts(broker, models):
    key = "Late?team=0"
    with connect(broker, {key: ActionSpec(2)}) as player:

        def unserved():
            assert decide(player, key, record(0, [1] * 6)) == [[0, 0]]
            return player.unserved()

        assert unserved() == [key]
        shutil.copy(models / "Balance.onnx", models / "Late.onnx")
        eventually(lambda: not unserved())
        assert player.last_reply.header.message == ""
