"""What the file system says about model files, without reading them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    modified: float
    # Catches a copy that keeps size and modification time, and a corrected permission.
    changed: int
    size: int


class ModelFile(NamedTuple):
    """Equal for as long as the file and its companions are unchanged."""

    path: Path
    # None unless it is a checkpoint.
    step: int | None
    stamp: Stamp
    # One for each file that may hold its weights, or None where that is missing.
    weights_stamps: tuple[Stamp | None, ...]
    # The run's configuration.yaml, if it has one.
    configuration: Path | None
    configuration_stamp: Stamp | None

    @property
    def name(self) -> str:
        """A file name need not be valid Unicode, and a label must be."""
        return self.path.name.encode(errors="replace").decode()

    def has_changed(self) -> bool:
        return stamp_of(self.path) not in (self.stamp, None)


@dataclass(slots=True)
class Candidates:
    """The files that could serve one behavior, in no order."""

    files: set[ModelFile]
    status_file: Path
    # Of the status file and the checkpoints' folder, which show that a copy is still going on.
    other_stamps: tuple[Stamp | None, ...] = ()
    # `Kart-1000.onnx` is a checkpoint of `Kart` or the model of `Kart-1000`. The less likely one waits to be asked for.
    on_demand: bool = False


def stamp_of(path: Path, *, follow_symlinks: bool = True) -> Stamp | None:
    with suppress(OSError, ValueError):  # a graph can name a side file that no system allows
        status = path.stat(follow_symlinks=follow_symlinks)
        return Stamp(status.st_mtime, status.st_ctime_ns, status.st_size)
    return None


def usual_side_file(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")
