"""Orders one behavior's files: by when they appeared, and those that appeared together by their contents.

Copying a run shuffles its modification times, so these count only where they are far apart.
"""

import math
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from policy_broker.repository.runs import finished_checkpoints
from policy_broker.repository.stamps import Candidates, ModelFile, stamp_of, usual_side_file

# Best first. The last two are found only so that the user learns what to bring instead.
SUFFIXES = (".onnx", ".pt2", ".nn", ".pt")
# Files that are written less far apart than this may belong to one copy.
_COPY_SECONDS = 60
# No trainer exits, starts again and writes a checkpoint in less.
_RESTART_SECONDS = 10
# How much of a file is compared to tell new weights from a touched or re-copied file.
_CHECKPOINT_SAMPLE_BYTES, _FINAL_SAMPLE_BYTES = 2**14, 2**24
_AT_START = -math.inf


@dataclass(slots=True)
class _Seen:
    file: ModelFile
    # None while the file is missing.
    checksum: int | None
    # Its modification time, when it was first seen with this checksum.
    written: float
    # On the monotonic clock, which workers share: when its name appeared, and when its contents did.
    named: float
    arrived: float


class Ranking:
    def __init__(self) -> None:
        self._seen: dict[Path, _Seen] = {}
        # Changes count as one batch, which began at this time, until a look finds none.
        self._batch: float | None = None

    def end_batch(self) -> None:
        self._batch = None

    def rank(self, found: Candidates, served: ModelFile | None = None, *, at_start: bool) -> dict[ModelFile, str]:
        """Best first, each with the reason to serve it. The served file keeps its rank if it is deleted."""
        self._note(found, served, at_start=at_start)
        finals = [each for each in self._seen.values() if each.file.step is None]
        finals.sort(key=lambda each: SUFFIXES.index(each.file.path.suffix.lower()) if len(finals) > 1 else 0)
        checkpoints = [each for each in self._seen.values() if each.file.step is not None]
        if not checkpoints:
            return {each.file: "it is the only model file for its behavior" for each in finals}
        finished = finished_checkpoints(found.status_file)
        # The final model is a copy of the last checkpoint, which shows even where the status file is lost.
        copied = _checksum(finals[0].file._replace(step=0)) if finals else -1
        listed = [each for each in checkpoints if each.file.path.name in finished or each.checksum == copied != 0]
        last = finals[0] if finals else max(listed, key=lambda each: each.file.step or 0, default=None)
        ranks = {each.file: (each.arrived, each.written) for each in checkpoints}
        if last:
            # The trainer writes the final model last, so a finished checkpoint that follows it is part of a copy.
            copies = [
                each.arrived + _RESTART_SECONDS
                for each in listed
                if last.arrived < each.arrived < max(each.named, last.arrived) + _RESTART_SECONDS
            ]
            ranks |= {each.file: (each.arrived, min(each.written, last.written)) for each in listed}
            ranks[last.file] = max(copies, default=last.arrived), last.written
        ranked = _order(ranks, last.file if last else None)
        return ranked | {each.file: "no other file for its behavior can be loaded" for each in finals[1:]}

    def _note(self, found: Candidates, served: ModelFile | None, *, at_start: bool) -> None:
        now = time.monotonic()
        if self._batch is None or now - self._batch > _COPY_SECONDS:
            self._batch = _AT_START if at_start else now
        before = self._seen
        self._seen = {file.path: before[file.path] for file in found.files if file.path in before}
        recent = [each for each in self._seen.values() if each.arrived > now - _COPY_SECONDS]
        latest = max(recent, key=lambda each: each.written, default=None)
        for file in found.files:
            seen = self._seen.get(file.path)
            if seen and seen.checksum is not None and (seen.file == file or _checksum(file) in (seen.checksum, 0)):
                seen.file = file
                continue
            written, arrived = _written(file, found.status_file), self._batch
            if latest and file.step is not None and written < latest.written - _COPY_SECONDS:
                arrived = latest.arrived  # a slow copy that keeps times has come to an older checkpoint
            self._seen[file.path] = _Seen(file, _checksum(file), written, seen.named if seen else arrived, arrived)
        if served and served.path not in self._seen and (gone := before.get(served.path)):
            self._seen[served.path] = _Seen(served, None, gone.written, gone.named, gone.arrived)


def _order(ranks: dict[ModelFile, tuple[float, float]], last: ModelFile | None) -> dict[ModelFile, str]:
    """`ranks` gives when each file arrived and when it was written."""
    groups: list[list[ModelFile]] = []
    previous = math.inf, math.inf
    for file, (arrived, written) in sorted(ranks.items(), key=lambda item: item[1], reverse=True):
        if arrived != previous[0] or written < previous[1] - _COPY_SECONDS:
            groups.append([])
        groups[-1].append(file)
        previous = arrived, written
    earliest, ranked = previous[0], {}
    for group in groups:
        for file in sorted(group, key=lambda file: (file == last, file.step or 0), reverse=True):
            if file.step is None:
                ranked[file] = "it is the run's final model"
            elif file == last:
                ranked[file] = "it is the last checkpoint in the run's training_status.json"
            elif ranks[file][0] > earliest:
                ranked[file] = "it is the newest file to appear while the broker was watching"
            elif len(groups) == 1:
                ranked[file] = "it is the checkpoint with the highest step number"
            else:
                ranked[file] = "it has the highest step number of the checkpoints that were written last"
    return ranked


def _written(file: ModelFile, status_file: Path) -> float:
    """Goes by the file that the trainer wrote with it: a final model may be rolled back, and a checkpoint touched."""
    if file.step is None:
        return max(file.stamp, stamp_of(status_file) or file.stamp).modified
    return min(file.stamp, stamp_of(file.path.with_suffix(".pt")) or file.stamp).modified


def _checksum(file: ModelFile) -> int:
    """Of the middle of the file and of its side file, where the weights are. It is 0 if they cannot be read."""
    checksum, size = 0, _FINAL_SAMPLE_BYTES if file.step is None else _CHECKPOINT_SAMPLE_BYTES
    with suppress(OSError):
        for path in filter(Path.is_file, (file.path, usual_side_file(file.path))):
            with path.open("rb") as opened:
                length = path.stat().st_size
                opened.seek(max(0, (length - size) // 2))
                checksum = zlib.crc32(opened.read(min(size, length)), checksum)
    return checksum
