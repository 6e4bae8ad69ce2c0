"""Tells a model that has been replaced whole from a mixture of two, which can be a valid model too."""

import io
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from policy_broker.compiler.model_files import ModelFiles, Version
from policy_broker.inference.interface import ModelRefusedError

# How long files that may be only partly replaced must stay as they are, before they are served.
HOLD_SECONDS = 5
_ENDING_BYTES = 16
# An exporter writes a graph and its side file closer together than this.
_EXPORT_NS = 10**9


@dataclass(frozen=True, slots=True)
class _Part:
    version: Version
    checksum: int
    # The last bytes of its weights, or none if it holds no weights. Zeros mean that they have yet to be written.
    ending: bytes


class Contents:
    """What one load read from each file."""

    def __init__(self, files: ModelFiles) -> None:
        self._parts = {path: _part(files, path) for path in files.versions}
        newest = max(version.modified for version in files.versions.values())
        # The files that may have yet to be replaced, or to be finished.
        self._suspects = {path for path, version in files.versions.items() if version.modified < newest - _EXPORT_NS}
        self.is_doubtful = False
        self.completes_previous = False

    def compare_with(self, previous: "Contents") -> None:
        """Raises ModelRefusedError while only one file of a pair has been replaced."""
        pairs = {path: (previous._parts[path], part) for path, part in self._parts.items() if path in previous._parts}
        if not pairs:
            return
        untouched = {path for path, (old, new) in pairs.items() if old.version == new.version}
        replaced = self._parts.keys() - untouched
        in_place = {path for path, (old, new) in pairs.items() if old.version.inode == new.version.inode} - untouched
        is_awaited = replaced <= previous._suspects
        if not is_awaited and (missing := sorted(path.name for path in untouched if self._parts[path].ending)):
            raise ModelRefusedError(
                f"{min(replaced).name} has changed and {missing[0]} has not, so they may hold parts of "
                f"two models. Replace {missing[0]} too, or touch it if they belong together"
            )
        self._suspects = untouched | {
            path
            for path, (old, new) in pairs.items()
            if new.ending
            and (new.checksum == old.checksum or (path in in_place and new.ending == old.ending) or not any(new.ending))
        }
        self.is_doubtful = bool(self._suspects)
        self.completes_previous = is_awaited and bool(untouched or in_place - self._suspects)


def _part(files: ModelFiles, path: Path) -> _Part:
    checksum, chunks = 0, files.chunks(path)
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    if path != files.path:
        weights = chunks[-1]
    elif path.suffix.lower() == ".pt2":
        weights = b"" if _is_intact(chunks[0]) else bytes(1)
    else:
        weights = _last_weight(chunks[0])
    return _Part(files.versions[path], checksum, weights[-_ENDING_BYTES:])


def _is_intact(archive: bytes) -> bool:
    with suppress(Exception):  # zipfile has no one error for a damaged archive
        return zipfile.ZipFile(io.BytesIO(archive)).testzip() is None
    return False


def _last_weight(graph: bytes) -> bytes:
    """Passes over tensors of one repeated value, which are constants of the architecture."""
    import onnx  # the supervisor imports this module, and never loads a model

    from policy_broker.compiler.inline_weights import to_array, without_weights

    for tensor in reversed(onnx.load_from_string(without_weights(graph)).graph.initializer):
        is_float = tensor.data_type in (tensor.FLOAT, tensor.FLOAT16, tensor.BFLOAT16, tensor.DOUBLE)
        if is_float and tensor.data_location != tensor.EXTERNAL:
            with suppress(ValueError, TypeError):  # a tensor that no output needs is not checked by the load
                values = to_array(tensor, graph).ravel()
                if (values != values[:1]).any():
                    return bytes(values[-_ENDING_BYTES:].tobytes())
    return b""
