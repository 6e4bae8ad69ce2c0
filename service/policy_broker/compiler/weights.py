"""Reads the tensors of an ONNX file, and of the side files beside it."""

import math

import numpy as np
import torch
from onnx import TensorProto, helper

from policy_broker.compiler.graph_limits import check_model_size
from policy_broker.compiler.inline_weights import to_array
from policy_broker.compiler.model_files import ModelFiles
from policy_broker.compiler.operators.dtypes import torch_dtype
from policy_broker.inference.interface import ModelRefusedError


class Weights:
    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.total_bytes = 0

    def read(self, stored: TensorProto, name: str) -> torch.Tensor:
        dtype = torch_dtype(stored.data_type)
        if any(length < 0 for length in stored.dims):
            raise ModelRefusedError(f"its weight {name!r} has the shape {list(stored.dims)}")
        size = math.prod(stored.dims) * dtype.itemsize
        self.total_bytes += size
        check_model_size(self.total_bytes)
        if stored.data_location == TensorProto.EXTERNAL:
            place = {entry.key: entry.value for entry in stored.external_data}
            content = self._files.read_weights(place.get("location", ""), int(place.get("offset", 0)), size)
            array = np.frombuffer(content, helper.tensor_dtype_to_np_dtype(stored.data_type)).reshape(stored.dims)
        else:
            try:
                array = to_array(stored, self._files.read_model())
            except ValueError:
                raise ModelRefusedError(f"its weight {name!r} does not fit its shape, {list(stored.dims)}") from None
        # Torch releases the GIL while it copies.
        return checked_weight(torch.tensor(array, dtype=dtype), name)


def checked_weight(weight: torch.Tensor, name: str) -> torch.Tensor:
    if weight.isnan().any():
        raise ModelRefusedError(f"its weight {name!r} holds NaN, so training diverged; use an earlier checkpoint")
    return weight
