"""Which files could serve which behavior: in one file, a folder of models, or an `mlagents-learn` results folder."""

import difflib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath

from policy_broker.config.settings import behavior_of

# Best first. The last two are found only so that the user learns what to bring instead.
SUFFIXES = (".onnx", ".pt2", ".nn", ".pt")
# A lone file serves whichever behavior it fits. No behavior has this name: it is not a whole character.
ANY_BEHAVIOR = "\ud800"
RUN_CONFIGURATION = "configuration.yaml"
# Copying a finished run shuffles its modification times by up to this much.
_COPY_SLACK_NS = 60 * 10**9
_CHECKPOINT = re.compile(r"(.+)-(\d{1,18})", re.DOTALL)

Stamp = tuple[int, int, int]
# For the models that have been read: the files that their graphs name for their weights.
SideFiles = Mapping[Path, Sequence[Path]]
_NO_SIDE_FILES: SideFiles = {}


@dataclass(frozen=True, slots=True)
class ModelFile:
    """Equal for as long as the file and its companions are unchanged."""

    path: Path
    stamp: Stamp
    # One for each file that may hold its weights, or None where that is missing.
    weights_stamps: tuple[Stamp | None, ...]
    # The run's configuration.yaml, if it has one.
    configuration: Path | None
    configuration_stamp: Stamp | None

    @property
    def modified(self) -> int:
        return self.stamp[0]

    def has_changed(self) -> bool:
        return _stamp(self.path) not in (self.stamp, None)


def discover(source: Path, side_files: SideFiles = _NO_SIDE_FILES) -> dict[str, list[ModelFile]]:
    """The candidates for each behavior, best first. Anything unreadable is left out, since files come and go."""
    source = Path(os.path.abspath(source))  # noqa: PTH100 (`.` needs a name, and a link must stay a link)
    describe = partial(_describe, side_files)
    if not os.path.isdir(source):  # noqa: PTH112 (Path.is_dir raises on a folder that may not be read)
        run = source.parent.parent if _checkpoint_step(source) is not None else source.parent
        return {ANY_BEHAVIOR: describe([source], run)}
    finals: defaultdict[str, list[ModelFile]] = defaultdict(list)
    checkpoints = {}
    entries = _entries(source)
    if own := _checkpoints(entries):  # one behavior's folder inside a run
        checkpoints[behavior_of(source.name)] = describe(own, source.parent)
    for path in entries:
        if path.suffix.lower() in SUFFIXES and not (own and (path in own or path.suffix == ".pt")):
            finals[behavior_of(path.stem)] += describe([path], source)
        elif inner := _checkpoints(_entries(path)):
            checkpoints[behavior_of(path.name)] = describe(inner, source)
    return {name: _rank(finals[name], checkpoints.get(name, []), source) for name in {*finals, *checkpoints}}


def usual_side_file(model: Path) -> Path:
    return model.with_name(f"{model.name}.data")


def explain_missing(path: Path, remedy: str) -> str:
    """`remedy` is for when nothing nearby suggests a better one."""
    missing = [part for part in (path, *path.parents) if not part.exists()][-1]
    if missing.is_symlink():
        remedy = f"{missing.name!r} is a link to {str(missing.readlink())!r}, which is missing."
    elif close := closest(missing.name, [sibling.name for sibling in _entries(missing.parent)]):
        remedy = f"Did you mean {close!r}?"
    return f"{path} does not exist. {remedy}"


def closest(name: str, names: Iterable[str], cutoff: float = 0.7) -> str | None:
    folded = {each.casefold(): each for each in names}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=cutoff)
    return folded[close[0]] if close else None


def _entries(folder: Path) -> list[Path]:
    with suppress(OSError):
        return [path for path in folder.iterdir() if not path.name.startswith(".")]
    return []


def _checkpoint_step(path: Path) -> int | None:
    match = _CHECKPOINT.fullmatch(path.stem)
    return int(match[2]) if match and match[1] == path.parent.name else None


def _checkpoints(entries: list[Path]) -> list[Path]:
    return [path for path in entries if path.suffix == ".onnx" and _checkpoint_step(path) is not None]


def _stamp(path: Path, *, follow_symlinks: bool = True) -> Stamp | None:
    with suppress(OSError, ValueError):  # a graph can name a side file that no system allows
        status = path.stat(follow_symlinks=follow_symlinks)
        # The change time catches a copy that keeps size and modification time, and a mended permission.
        return status.st_mtime_ns, status.st_ctime_ns, status.st_size
    return None


def _describe(side_files: SideFiles, paths: list[Path], run: Path) -> list[ModelFile]:
    configuration_stamp = _stamp(run / RUN_CONFIGURATION)
    configuration = run / RUN_CONFIGURATION if configuration_stamp else None
    files = []
    for path in paths:
        if stamp := _stamp(path) or _stamp(path, follow_symlinks=False):  # a broken link is to be reported
            weights = tuple(map(_stamp, side_files.get(path) or [usual_side_file(path)]))
            files.append(ModelFile(path, stamp, weights, configuration, configuration_stamp))
    return files


def _rank(finals: list[ModelFile], checkpoints: list[ModelFile], run: Path) -> list[ModelFile]:
    """The final model leads unless training has gone on since. Step numbers restart when a run id is reused."""
    finals.sort(key=lambda file: SUFFIXES.index(file.path.suffix.lower()))
    checkpoints.sort(key=lambda file: (file.modified, _checkpoint_step(file.path)), reverse=True)
    if not finals:
        return checkpoints
    later = [file for file in checkpoints if file.modified > finals[0].modified]
    if later:
        status = run / "run_logs" / "training_status.json"
        finished = _finished_checkpoints(status)
        latest_copy = (_stamp(status) or (0,))[0] + _COPY_SLACK_NS
        later = [file for file in later if file.path.name not in finished or file.modified > latest_copy]
    return [*later, *finals, *(file for file in checkpoints if file not in later)]


def _finished_checkpoints(status_file: Path) -> set[str]:
    """Those that the trainer listed when it last exited."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        status = json.loads(status_file.read_bytes())
        listed = [entry for behavior in status.values() for entry in behavior.get("checkpoints", ())]
        return {PureWindowsPath(entry["file_path"]).name for entry in listed}
    return set()
