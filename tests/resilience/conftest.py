import pytest

from support.behaviors import write_ball, write_memory
from support.broker import RunningBroker
from support.certificates import write_certificates


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_ball(folder / "Ball.onnx")
    write_memory(folder / "Memory.onnx")
    return folder


@pytest.fixture(scope="module")
def replicas(models):
    """Two brokers that are alike."""
    flags = "--models", models, "--deterministic"
    with RunningBroker(*flags, wait=False) as one, RunningBroker(*flags, wait=False) as two:
        yield one.wait_until_ready(), two.wait_until_ready()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))
