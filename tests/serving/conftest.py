import pytest

from support.behaviors import write_models
from support.broker import RunningBroker


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="package")
def broker(models):
    """Shared, so tests compare counters before and after, or use a behavior or a team of their own."""
    with RunningBroker("--models", models, "--deterministic", "--seed", 100) as running:
        yield running
    assert "traceback=" not in running.log
