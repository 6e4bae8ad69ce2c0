"""Takes the weights out of an ONNX file before protobuf parses it.

Protobuf holds the GIL while it copies them, which would stall every player for as long as a large model takes.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import StringStringEntryProto, TensorProto, helper, numpy_helper

from policy_broker.compiler.graph_limits import MAX_NODES

# The key in a tensor's `external_data` whose value is "START:STOP", the place of its content in the file.
PLACE = "<place in the model file>"

# Field numbers of onnx.proto: graph.initializer and graph.node.attribute.t, then raw_data and float_data, which holds
# the same bytes when it is packed. Each leads to the fields within it, or to None for content.
_TENSOR = {9: None, 4: None}
_MODEL = {7: {5: _TENSOR, 1: {5: {5: _TENSOR}}}}
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_SMALL_FIELD = 2**12


def without_weights(content: bytes) -> bytes:
    """The file, with a PLACE for the content of each large tensor. What cannot be read is left to protobuf."""
    # Bounds the time that a file of millions of tiny fields can take here.
    allowance = iter(range(32 * MAX_NODES))

    def message(start: int, stop: int, layout: dict[int, Any]) -> bytes:
        parts = []
        for _, (number, first, body, end) in zip(allowance, _fields(content, start, stop), strict=False):
            if number in layout and end - body >= _SMALL_FIELD:
                parts.append(content[start:first])
                if layout[number] is None:
                    entry = StringStringEntryProto(key=PLACE, value=f"{body}:{end}")
                    parts.append(TensorProto(external_data=[entry]).SerializeToString())
                else:
                    inner = message(body, end, layout[number])
                    parts += [_varint(number << 3 | _LENGTH_DELIMITED), _varint(len(inner)), inner]
                start = end
        return b"".join([*parts, content[start:stop]])

    return message(0, len(content), _MODEL)


def to_array(stored: TensorProto, content: bytes) -> np.ndarray:
    """Of a tensor parsed from `without_weights(content)`. Raises ValueError if the content does not fit the shape."""
    for entry in stored.external_data:
        if entry.key == PLACE:
            weight = memoryview(content)[slice(*map(int, entry.value.split(":")))]
            return np.frombuffer(weight, helper.tensor_dtype_to_np_dtype(stored.data_type)).reshape(stored.dims)
    return numpy_helper.to_array(stored)


def _fields(content: bytes, position: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and where it starts, where its body starts and where it ends."""
    while position < stop:
        tag, body = _read_varint(content, position)
        if tag & 7 == _LENGTH_DELIMITED:
            length, body = _read_varint(content, body)
            end = body + length
        else:
            end = body + _FIXED_SIZES[tag & 7] if tag & 7 in _FIXED_SIZES else _read_varint(content, body)[1]
        if end > stop:
            return
        yield tag >> 3, position, body, end
        position = end


def _read_varint(content: bytes, position: int) -> tuple[int, int]:
    """The number, and the position after it, which is past the content if the number is broken."""
    number = 0
    for index, byte in enumerate(content[position : position + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, position + index + 1
    return 0, len(content) + 1


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
