from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from policy_broker_client.client import (
    BrokerError,
    Client,
    TrainingBehaviorInitialized,
    TrainingEnvironmentInitialized,
)
from policy_broker_client.connection import Endpoint
from policy_broker_client.errors import UserError
from policy_broker_client.spec import ActionSpec
from support.broker import free_port

INPUTS = {"obs_0": [[1, 2], [4, 3]], "obs_1": np.arange(8.0).reshape(2, 1, 2, 2)}


def refusal(call, *arguments, **options):
    with pytest.raises(BrokerError) as raised:
        call(*arguments, **options)
    return raised.value


def test_act_returns_named_tensors(client):
    outputs = client.act("Echo", INPUTS, further_outputs=["pixels"], deterministic=True)
    assert {name: array.tolist() for name, array in outputs.items()} == {
        "continuous_actions": [[1, 2], [4, 3]],
        "discrete_actions": [[1], [0]],
        "recurrent_out": [[1, 2], [4, 3]],
        "pixels": [[0, 1, 2, 3], [4, 5, 6, 7]],
    }
    assert outputs.model.startswith("Echo@")


def test_act_samples_unless_told_not_to(client):
    for deterministic in (None, False):
        outputs = client.act("Echo", INPUTS, deterministic=deterministic)
        assert (outputs["continuous_actions"] != INPUTS["obs_0"]).all()
        assert "pixels" not in outputs


def test_the_caller_holds_the_memory(client):
    first = client.act("Echo", INPUTS)["recurrent_out"]
    assert (client.act("Echo", INPUTS)["recurrent_out"] == first).all()
    for memory in (first, first[:, None]):
        assert (client.act("Echo", INPUTS | {"recurrent_in": memory})["recurrent_out"] == 2 * first).all()


@pytest.mark.parametrize("dtype", [bool, np.float32, np.int64, np.int8])
def test_one_allows_an_action(client, dtype):
    outputs = client.act("Echo", INPUTS | {"action_masks": np.eye(2, dtype=dtype)})
    assert outputs["discrete_actions"].tolist() == [[0], [1]]


def test_concurrent_callers_get_their_own_answers_whatever_the_others_send(client):
    def call(number):
        rows = 1 + number % 5
        inputs = {"obs_0": np.full((rows, 2), number if number % 7 else np.nan), "obs_1": np.zeros((rows, 1, 2, 2))}
        if number % 7 == 0:
            return refusal(client.act, "Echo", inputs, deterministic=True).code is StatusCode.INVALID_ARGUMENT
        return np.array_equal(client.act("Echo", inputs, deterministic=True)["continuous_actions"], inputs["obs_0"])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, range(200)))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"obs_1": None}, ["obs_1"]),
        ({"obs_7": [[0], [0]]}, ["obs_7"]),
        ({"obs_0": np.zeros((2, 3))}, ["obs_0", "3"]),
        ({"obs_0": np.zeros((3, 2))}, ["obs_"]),
        ({"obs_0": np.zeros(2)}, ["obs_0"]),
        ({"obs_0": 1.0}, ["obs_0"]),
        ({"obs_0": np.zeros((0, 2)), "obs_1": np.zeros((0, 1, 2, 2))}, ["obs_", "one row"]),
        ({"obs_0": [[0, 0], [np.nan, 0]]}, ["obs_0", "row 1"]),
        ({"obs_0": [[1e300, 0], [0, 0]]}, ["obs_0", "row 0"]),
        ({"obs_1": np.full((2, 1, 2, 2), np.inf)}, ["obs_1", "row 0"]),
        ({"obs_1": np.zeros((2, 1, 2, 2), np.uint8)}, ["obs_1", "255"]),
        ({"recurrent_in": [[0, 0], [0, np.nan]]}, ["recurrent_in", "row 1"]),
        ({"recurrent_in": np.zeros((2, 3))}, ["recurrent_in"]),
        ({"action_masks": [[1, 0], [0, 0]]}, ["action_masks", "row 1"]),
        ({"action_masks": [[1, np.nan], [1, 1]]}, ["action_masks"]),
        ({"action_masks": np.ones((2, 3))}, ["action_masks"]),
    ],
)
def test_a_bad_tensor_is_named(client, change, words):
    inputs = {name: values for name, values in (INPUTS | change).items() if values is not None}
    error = refusal(client.act, "Echo", inputs)
    assert error.code is StatusCode.INVALID_ARGUMENT
    assert all(word in str(error) for word in words), error


@pytest.mark.parametrize(
    ("behavior", "inputs", "further", "code", "word"),
    [
        ("echo", INPUTS, [], StatusCode.NOT_FOUND, "'echo'"),
        ("", INPUTS, [], StatusCode.INVALID_ARGUMENT, "behavior"),
        ("Echo", {}, [], StatusCode.INVALID_ARGUMENT, "obs_0"),
        ("Echo", INPUTS, ["colour"], StatusCode.INVALID_ARGUMENT, "colour"),
        ("Echo", INPUTS | {"obs_0": [[0, 0], [-101, 0]]}, [], StatusCode.FAILED_PRECONDITION, "row 1"),
        ("Echo", {"obs_0": np.zeros((50_001, 2))}, [], StatusCode.RESOURCE_EXHAUSTED, "obs_0"),
        ("Echo", {str(name): [0] for name in range(2000)}, [], StatusCode.RESOURCE_EXHAUSTED, "inputs"),
        ("Echo", INPUTS, ["pixels"] * 2000, StatusCode.RESOURCE_EXHAUSTED, "further outputs"),
        ("Echo", INPUTS, [""] * 5_000_000, StatusCode.RESOURCE_EXHAUSTED, "protobuf fields"),
    ],
)
def test_other_refusals(client, behavior, inputs, further, code, word):
    error = refusal(client.act, behavior, inputs, further_outputs=further)
    assert (error.code, word in str(error)) == (code, True), error


@pytest.mark.parametrize("values", [[[1, 2], [3]], [["1", "2"]], [[1j, 2]], None])
def test_the_client_names_what_is_not_an_array_of_numbers(client, values):
    with pytest.raises(UserError, match="'obs_0' is not a rectangular array"):
        client.act("Echo", INPUTS | {"obs_0": values})


def test_the_largest_batch_is_served(client):
    inputs = {"obs_0": np.random.default_rng(0).random((50_000, 2), np.float32), "obs_1": np.zeros((50_000, 1, 2, 2))}
    assert np.array_equal(client.act("Echo", inputs, deterministic=True)["continuous_actions"], inputs["obs_0"])


def test_decisions_are_counted(client, broker):
    before = broker.metric("decisions_total", behavior="Echo")
    client.act("Echo", INPUTS)
    assert broker.metric("decisions_total", behavior="Echo") == before + 2


def test_behaviors_are_listed_with_their_specs(client):
    ((name, (model,)),) = client.behaviors().items()
    assert (name, model.observations) == ("Echo", {"obs_0": (2,), "obs_1": (1, 2, 2)})
    assert (model.actions, model.memory_size, model.further_outputs["pixels"]) == (ActionSpec(2, (2,)), 2, (4,))


def test_the_broker_says_which_model_would_act(client):
    assert client.model("Echo").name == client.act("Echo", INPUTS).model
    assert refusal(client.model, "echo").code is StatusCode.NOT_FOUND
    assert refusal(client.model, "").code is StatusCode.INVALID_ARGUMENT


def test_a_trainers_report_reaches_the_analytics(client, broker):
    behavior = TrainingBehaviorInitialized(behavior_name="Taught", trainer_type="tianshou-ppo", recurrent_enabled=False)
    for bad in ([], [behavior, TrainingBehaviorInitialized()]):
        assert refusal(client.report_training, behaviors=bad).code is StatusCode.INVALID_ARGUMENT
    client.report_training(TrainingEnvironmentInitialized(torch_version="9.9", num_envs=4), [behavior])
    assert broker.metric("environment_initialized_total", source="trainer", torch_version="9.9") == 1
    labels = {"source": "trainer", "behavior": "Taught", "trainer_type": "tianshou-ppo"}
    assert broker.metric("behavior_initialized_total", **labels) == 1


@pytest.mark.parametrize("token", [None, "wrong"])
def test_every_call_needs_the_token(broker, credentials, token):
    with Client(broker.address, **credentials[1] | {"token": token}) as stranger:
        for call in (stranger.behaviors, stranger.report_training, lambda: stranger.act("Echo", INPUTS)):
            assert refusal(call).code is StatusCode.UNAUTHENTICATED


def test_a_token_may_come_straight_from_a_file(broker, credentials):
    with Client(broker.address, **credentials[1] | {"token": credentials[1]["token"] + "\r\n"}) as client:
        assert list(client.behaviors()) == ["Echo"]


def test_a_broker_that_cannot_be_reached_or_trusted_is_named(broker):
    for address, options in [(f"127.0.0.1:{free_port()}", {}), (broker.address, {}), (broker.address, {"tls": True})]:
        with Client(address, **options) as client:
            error = refusal(client.behaviors)
        assert error.code is StatusCode.UNAVAILABLE
        assert address in str(error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"address": "http://localhost:5004"}, "HOST:PORT"),
        ({"address": "localhost"}, "HOST:PORT"),
        ({"address": "localhost:70000"}, "HOST:PORT"),
        ({"token": "two\nlines"}, "one line"),
        ({"address": "broker.invalid:5004", "token": "sesame"}, "in plain text"),
        ({"ca_file": "absent.pem"}, "absent.pem"),
        ({"ca_file": __file__}, "PEM"),
    ],
)
def test_a_bad_setting_is_refused_before_connecting(options, message):
    with pytest.raises(UserError, match=message):
        Client(**options)


@pytest.mark.parametrize("option", ["tls", "allow_plaintext_token"])
def test_a_token_leaves_this_machine_encrypted_or_on_request(option):
    Client("broker.invalid:5004", token="sesame", **{option: True}).close()  # connects only for a call


def test_each_channel_has_its_own_connection():
    server = grpc.server(ThreadPoolExecutor(1))
    handler = grpc.unary_unary_rpc_method_handler(lambda _, context: context.peer().encode())
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", {"Peer": handler})])
    endpoint = Endpoint(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    server.start()
    try:
        with endpoint.open_channel() as first, endpoint.open_channel() as second:
            assert first.unary_unary("/Test/Peer")(b"") != second.unary_unary("/Test/Peer")(b"")
    finally:
        server.stop(None).wait()
