import grpc
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from policy_broker_client.client import BrokerError
from policy_broker_client.connection import Endpoint
from policy_broker_client.stubs.policy_broker.v1 import broker_pb2 as api
from policy_broker_client.wire.tensors import WIRE_TYPES, TensorError, serialize_tensors, unpack_tensors

REFUSALS = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.RESOURCE_EXHAUSTED}
SHAPES = {"obs_0": (2,), "obs_1": (1, 2, 2), "action_masks": (2,), "recurrent_in": (2,)}

names = st.sampled_from([*SHAPES, "pixels", "log_prob", "mean", "logits"]) | st.text(max_size=8)
arrays = npst.arrays(st.sampled_from(list(WIRE_TYPES)), npst.array_shapes(min_dims=0, max_dims=4, min_side=0))
sizes = st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1)
tensors = st.builds(
    api.Tensor,
    dtype=st.integers(-1, 8),
    shape=st.lists(sizes, max_size=4) | st.lists(st.just(1), max_size=70),
    data=st.sampled_from([0, 1, 4, 8, 16]).flatmap(lambda size: st.binary(min_size=size, max_size=size)),
)


def pack_tensors(arrays, into):
    """Protobuf's own way, as the oracle."""
    for name, values in arrays.items():
        array = values if values.dtype in WIRE_TYPES else values.astype(np.float64)
        into[name].CopyFrom(api.Tensor(dtype=WIRE_TYPES[array.dtype], shape=array.shape, data=array.tobytes()))


@given(arrays, st.booleans())
def test_an_array_survives_the_wire(array, transposed):
    array, request = array.T if transposed else array, api.ActRequest()
    sent = serialize_tensors(b"", request.INPUTS_FIELD_NUMBER, {"x": array})
    found = unpack_tensors(api.ActRequest.FromString(sent).inputs)["x"]
    np.testing.assert_array_equal(found, array, strict=True)
    assert found.flags.writeable
    assert found.flags.aligned


@given(st.dictionaries(names, arrays | arrays.map(np.transpose) | st.just(np.ones(5000, np.float16)), max_size=3))
def test_the_quick_serializer_writes_what_protobuf_would(inputs):
    request = api.ActRequest(behavior="Echo")
    quick = serialize_tensors(request.SerializeToString(), request.INPUTS_FIELD_NUMBER, inputs)
    pack_tensors(inputs, request.inputs)
    assert api.ActRequest.FromString(quick) == request


@given(tensors)
@example(api.Tensor(dtype=api.DATA_TYPE_FLOAT32, shape=[0, 2**62, 2**62]))
@example(api.Tensor(dtype=api.DATA_TYPE_FLOAT32, shape=[-1, -1], data=bytes(4)))
@example(api.Tensor(dtype=api.DATA_TYPE_BOOL, shape=[2], data=b"\x02\xff"))
def test_a_tensor_decodes_exactly_or_is_refused_by_name(tensor):
    try:
        array = unpack_tensors({"x": tensor})["x"]
    except TensorError as error:
        assert "'x'" in str(error)  # noqa: PT017
    else:
        data = bytes(map(bool, tensor.data)) if tensor.dtype == api.DATA_TYPE_BOOL else tensor.data
        assert (list(array.shape), array.tobytes()) == (tensor.shape, data)


@pytest.fixture(scope="module")
def send(broker, credentials):
    endpoint = Endpoint(broker.address, **credentials[1])

    def answered_or_refused(method, data):
        try:
            channel.unary_unary(f"/policy_broker.v1.PolicyBroker/{method}")(data, 30, endpoint.metadata())
        except grpc.RpcError as error:
            assert error.code() in REFUSALS, error  # noqa: PT017

    with endpoint.open_channel() as channel:
        yield answered_or_refused


@given(st.sampled_from(["Act", "ListBehaviors", "ReportTraining"]), st.binary(max_size=40))
def test_any_bytes_are_answered_or_refused(send, method, data):
    send(method, data)


@given(st.just("Echo") | st.text(), st.dictionaries(names, tensors, max_size=3), st.lists(names, max_size=2))
def test_any_request_is_answered_or_refused(send, behavior, inputs, further):
    send("Act", api.ActRequest(behavior=behavior, inputs=inputs, further_outputs=further).SerializeToString())


@given(st.dictionaries(names, arrays, max_size=2), st.lists(names, max_size=1))
def test_a_sound_request_with_tensors_replaced_never_breaks_the_broker(client, replaced, further):
    inputs = {name: np.ones((1, *shape)) for name, shape in SHAPES.items()} | replaced
    code = None
    try:
        client.act("Echo", inputs, further_outputs=further)
    except BrokerError as error:
        code = error.code
    assert code in {None, grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION}


@given(st.integers(1, 4), st.data())
def test_a_call_is_answered_rightly_exactly_when_every_row_is_sound(client, rows, data):
    values = st.floats(-99, 99, width=32, allow_subnormal=False)
    inputs = {name: data.draw(npst.arrays("f4", (rows, *shape), elements=values)) for name, shape in SHAPES.items()}
    masks = inputs["action_masks"] = inputs["action_masks"] > -50
    spoiled = data.draw(st.sampled_from([None, None, None, "obs_0", "obs_1", "recurrent_in"]))
    if spoiled:
        inputs[spoiled].flat[data.draw(st.integers(0, 2 * rows - 1))] = data.draw(st.sampled_from([np.nan, np.inf]))
    if spoiled or not masks.any(1).all():
        with pytest.raises(BrokerError, match=f"INVALID_ARGUMENT.*'({spoiled}|action_masks)'"):
            client.act("Echo", inputs)
    else:
        outputs = client.act("Echo", inputs, deterministic=True)
        np.testing.assert_array_equal(outputs["continuous_actions"], inputs["obs_0"])
        np.testing.assert_array_equal(outputs["recurrent_out"], inputs["recurrent_in"] + inputs["obs_0"])
        assert np.take_along_axis(masks, outputs["discrete_actions"], 1).all()
