"""What makes a model the one that it is: the bytes of its file, and of the side files that its graph names."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from google.protobuf.message import DecodeError

from policy_broker.inference.interface import ModelRefusedError
from policy_broker.models.lowering.limits import MAX_MODEL_BYTES


def side_files_of(model: Path) -> list[Path]:
    """A model that is renamed still names its old side file."""
    import onnx  # slow to import, and the port must be open first

    if model.suffix.lower() == ".onnx" and model.is_file() and model.stat().st_size <= MAX_MODEL_BYTES:
        # The loader says what is wrong. A location that is not UTF-8 comes as bytes, which make no path.
        with suppress(DecodeError, ValueError, TypeError):
            weights = onnx.ModelProto.FromString(model.read_bytes()).graph.initializer
            places = {entry.value for weight in weights for entry in weight.external_data if entry.key == "location"}
            return sorted({model.with_name(PureWindowsPath(place).name) for place in places})
    return []


def digest_of(model: Path, side_files: list[Path]) -> str:
    if not model.is_file():
        raise ModelRefusedError(f"{model.name} cannot be served: it is not a regular file")
    digest = hashlib.sha256()
    for path in [model, *filter(os.path.isfile, side_files)]:
        if path.stat().st_size <= MAX_MODEL_BYTES:  # the loader refuses a larger one at once
            with path.open("rb") as stream:
                hashlib.file_digest(stream, lambda: digest)
    return digest.hexdigest()[:8]
