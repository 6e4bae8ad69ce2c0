import pytest

from export.zoo import build_cases
from policy_broker_client.client import Client
from policy_broker_client.export import export_policy
from support.broker import RunningBroker


@pytest.fixture(scope="package")
def cases():
    return build_cases()


@pytest.fixture(scope="package")
def models(cases, tmp_path_factory):
    """Every case, exported once."""
    folder = tmp_path_factory.mktemp("exported") / "models"
    for name, case in cases.items():
        export_policy(case.policy, folder / f"{name}.onnx", **case.options)
    return folder


@pytest.fixture(scope="package")
def broker(models):
    with RunningBroker(
        "--models", models, "--seed", 1, config={"behaviors": {"Sb3Ppo": {"deterministic": True}}}
    ) as running:
        assert running.status()["refused_models"] == []
        yield running


@pytest.fixture(scope="package")
def client(broker):
    with Client(broker.address) as connected:
        yield connected
