"""Large weights bypass protobuf, which would hold the GIL while it copied them."""

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from policy_broker.compiler.inline_weights import PLACE, without_weights
from policy_broker.compiler.loading import load_model
from policy_broker.inference.interface import ModelRefusedError
from support.graphs import Graph
from support.oracle import Oracle
from support.policies import assert_agrees


def stored_in_every_way(size):
    graph = Graph()
    x = graph.MatMul(graph.input("obs_0", size), graph.weights(size, size))
    x = graph.MatMul(x, graph.Constant(value=numpy_helper.from_array(graph.weights(size, size))))
    x = graph.MatMul(x, graph.Cast(graph.weights(size, 2 * size).astype(np.float16), to=onnx.TensorProto.FLOAT))
    graph.constants.append(helper.make_tensor("floats", 1, (2 * size, size), graph.weights(2 * size, size).ravel()))
    graph.output("continuous_actions", graph.MatMul(x, "floats"))
    return graph


def test_protobuf_never_sees_the_weights(tmp_path, monkeypatch):
    path = stored_in_every_way(256).save(tmp_path / "model.onnx")
    oracle, parse, sizes = Oracle(path), onnx.ModelProto.FromString, []
    monkeypatch.setattr(onnx.ModelProto, "FromString", lambda content: sizes.append(len(content)) or parse(content))
    model = load_model(path)
    assert max(sizes) < 2000
    assert_agrees(model, oracle, 3)


def test_a_weight_of_the_wrong_length_is_refused(load):
    graph = stored_in_every_way(64)
    graph.constants[0].raw_data += b"more"
    with pytest.raises(ModelRefusedError, match=r"does not fit its shape, \[64, 64\]"):
        load(graph)


CONTENT = stored_in_every_way(32).model().SerializeToString()
# Where the structure is, since a changed weight shows nothing.
HEADERS = [place for place in range(len(CONTENT)) if sum(byte > 127 for byte in CONTENT[max(0, place - 8) :][:16]) < 4]


def parsed(content):
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        return None


@given(st.dictionaries(st.sampled_from(HEADERS), st.integers(0, 255), max_size=2), st.integers(-len(CONTENT), 9999))
def test_a_damaged_file_means_what_it_would_to_protobuf(changes, cut):
    content = bytes(changes.get(place, byte) for place, byte in enumerate(CONTENT))[: len(CONTENT) + cut]
    expected, actual = parsed(content), parsed(without_weights(content))
    if expected is None:
        # Only protobuf checks that packed floats are whole, and the loader then checks each weight's length.
        assert actual is None or any(entry.key == PLACE for each in tensors(actual) for entry in each.external_data)
        return
    for tensor in (*tensors(expected), *tensors(actual)):
        for field in ("raw_data", "float_data", "external_data"):
            tensor.ClearField(field)
    assert actual == expected


def tensors(model):
    attributes = [attribute for node in model.graph.node for attribute in node.attribute]
    return [*model.graph.initializer, *(attribute.t for attribute in attributes if attribute.HasField("t"))]
