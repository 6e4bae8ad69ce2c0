"""Named numpy arrays to and from the API's tensor messages. The client and the server share it."""

import math
from collections.abc import Mapping

import numpy as np
from google.protobuf.internal.containers import MessageMap
from numpy.typing import ArrayLike, NDArray

from policy_broker_client.errors import UserError
from policy_broker_client.stubs.policy_broker.v1 import broker_pb2 as api

Array = NDArray[np.generic]

MAX_RANK = 8
DTYPES: dict[int, np.dtype[np.generic]] = {
    api.DATA_TYPE_FLOAT32: np.dtype("<f4"),
    api.DATA_TYPE_FLOAT64: np.dtype("<f8"),
    api.DATA_TYPE_INT32: np.dtype("<i4"),
    api.DATA_TYPE_INT64: np.dtype("<i8"),
    api.DATA_TYPE_UINT8: np.dtype("u1"),
    api.DATA_TYPE_BOOL: np.dtype("?"),
}
WIRE_TYPES = {dtype: api.DataType.ValueType(wire_type) for wire_type, dtype in DTYPES.items()}


class TensorError(UserError):
    """An array has no wire form, or a message describes no array."""


def pack_tensors(arrays: Mapping[str, ArrayLike], into: "MessageMap[str, api.Tensor]") -> None:
    for name, values in arrays.items():
        try:
            array = np.asarray(values)
            if array.dtype not in WIRE_TYPES:
                array = array.astype(np.float64, casting="safe")
        except (TypeError, ValueError) as error:
            raise TensorError(f"{name!r} is not a rectangular array of real numbers: {error}") from error
        tensor = into[name]
        tensor.dtype = WIRE_TYPES[array.dtype]
        tensor.shape.extend(array.shape)
        tensor.data = array.tobytes()


def unpack_tensors(tensors: Mapping[str, api.Tensor]) -> dict[str, Array]:
    """The arrays are writable, as Torch demands."""
    return {name: _unpack(name, tensor) for name, tensor in tensors.items()}


def _unpack(name: str, tensor: api.Tensor) -> Array:
    dtype = DTYPES.get(tensor.dtype)
    if dtype is None:
        raise TensorError(f"{name!r} has the unknown data type {tensor.dtype}.")
    if len(tensor.shape) > MAX_RANK:
        raise TensorError(f"{name!r} has {len(tensor.shape)} axes; the limit is {MAX_RANK}.")
    shape, data = tensor.shape[:], tensor.data
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != len(data):
        raise TensorError(f"{name!r} has {len(data)} bytes, which do not make a {dtype} tensor of shape {shape}.")
    try:
        if tensor.dtype == api.DATA_TYPE_BOOL:
            return np.frombuffer(data, np.uint8).astype(np.bool_).reshape(shape)  # numpy's own must be 0 or 1.
        return np.ndarray(shape, dtype, bytearray(data))
    except ValueError as error:  # An empty tensor can still claim more than numpy can address.
        raise TensorError(f"{name!r} has the impossible shape {shape}.") from error
