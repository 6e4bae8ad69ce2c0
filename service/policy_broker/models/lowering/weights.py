"""Reads the tensors of an ONNX file, and of the side files beside it."""

import math
from pathlib import Path, PureWindowsPath

import torch
from onnx import TensorProto, numpy_helper

from policy_broker.inference.interface import ModelRefusedError
from policy_broker.models.lowering.limits import check_model_size
from policy_broker.models.lowering.operators.dtypes import torch_dtype


class Weights:
    def __init__(self, model_path: Path) -> None:
        self._model_path = model_path
        self.total_bytes = 0

    def read(self, stored: TensorProto, name: str) -> torch.Tensor:
        dtype = torch_dtype(stored.data_type)
        if any(length < 0 for length in stored.dims):
            raise ModelRefusedError(f"its weight {name!r} has the shape {list(stored.dims)}")
        size = math.prod(stored.dims) * dtype.itemsize
        self.total_bytes += size
        check_model_size(self.total_bytes)
        if stored.data_location == TensorProto.EXTERNAL:
            content = self._read_side_file({entry.key: entry.value for entry in stored.external_data}, size)
            stored = TensorProto(dims=stored.dims, data_type=stored.data_type, raw_data=content)
        return checked_weight(torch.tensor(numpy_helper.to_array(stored)), name)

    def _read_side_file(self, place: dict[str, str], size: int) -> bytes:
        location = place.get("location", "").removeprefix("./")
        path = self._model_path.with_name(PureWindowsPath(location).name or "?")
        # Kubernetes volumes and model caches link both files into one other folder.
        homes = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        if path.name != location or (path.exists() and path.resolve().parent not in homes):
            raise ModelRefusedError(f"its weights are in {location!r}, and only a file beside the model is read")
        if not path.is_file():
            raise ModelRefusedError(f"its weights are in {location!r}, which is missing; copy it beside the model")
        with path.open("rb") as file:
            file.seek(int(place.get("offset", 0)))
            content = file.read(size)
        if len(content) < size:
            raise ModelRefusedError(f"its weights are in {location!r}, which is cut short or belongs to another model")
        return content


def checked_weight(weight: torch.Tensor, name: str) -> torch.Tensor:
    if weight.isnan().any():
        raise ModelRefusedError(f"its weight {name!r} holds NaN, so training diverged; use an earlier checkpoint")
    return weight
