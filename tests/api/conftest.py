import onnx
import pytest

from policy_broker_client.client import Client
from support.broker import RunningBroker
from support.certificates import write_certificates

# Every output can be worked out by hand, and `continuous_actions` is NaN where the first observation is below -100.
ECHO = """
<ir_version: 8, opset_import: ["": 17]>
echo (float[B, 2] obs_0, float[B, 1, 2, 2] obs_1, float[B, 2] action_masks, float[B, 1, 2] recurrent_in) => (
    float[B, 2] continuous_actions, int64[B, 1] discrete_actions, float[B, 1, 2] recurrent_out, float[B, 4] pixels,
    float[1] version_number, float[1] memory_size,
    float[1] continuous_action_output_shape, float[1, 1] discrete_action_output_shape
) <float hundred = {100}, float zero = {0}, float big = {1000}, int64[1] one = {1}> {
    shifted = Add(obs_0, hundred)
    root = Sqrt(shifted)
    poison = Mul(root, zero)
    noise = RandomNormalLike(obs_0)
    noisy = Add(obs_0, noise)
    continuous_actions = Add(noisy, poison)
    bonus = Mul(action_masks, big)
    scores = Add(obs_0, bonus)
    discrete_actions = ArgMax<axis = 1>(scores)
    step = Unsqueeze(obs_0, one)
    recurrent_out = Add(recurrent_in, step)
    pixels = Flatten(obs_1)
    version_number = Constant<value = float[1] {3}>()
    memory_size = Constant<value = float[1] {2}>()
    continuous_action_output_shape = Constant<value = float[1] {2}>()
    discrete_action_output_shape = Constant<value = float[1, 1] {2}>()
}
"""


@pytest.fixture(scope="package")
def credentials(tmp_path_factory):
    """The broker's settings and the client's arguments for TLS and a token."""
    files, token = write_certificates(tmp_path_factory.mktemp("credentials")), "a-token-for-the-api-tests"
    settings = {"token": token, "tls_cert": str(files.chain), "tls_key": str(files.key)}
    return settings, {"token": token, "ca_file": files.issuer}


@pytest.fixture(scope="package")
def broker(tmp_path_factory, credentials):
    models = tmp_path_factory.mktemp("models")
    onnx.save(onnx.parser.parse_model(ECHO), models / "Echo.onnx")
    with RunningBroker("--models", models, config=credentials[0]) as running:
        assert running.status()["refused_models"] == []
        yield running
        assert "level=error" not in running.log


@pytest.fixture(scope="package")
def client(broker, credentials):
    with Client(broker.address, **credentials[1]) as connected:
        yield connected
