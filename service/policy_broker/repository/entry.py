"""One place that a model comes from, and the versions that it has held."""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from policy_broker.compiler.model_files import UnreadableModelError
from policy_broker.inference.interface import ModelRefusedError
from policy_broker.repository.completeness import HOLD_SECONDS, Contents
from policy_broker.repository.loaded import LoadedModel
from policy_broker.repository.ranking import Ranking
from policy_broker.repository.stamps import Candidates, ModelFile


@dataclass(frozen=True, slots=True)
class Origin:
    file: ModelFile
    chosen_because: str
    digest: str
    contents: Contents


# Reads a file. Returns its digest and contents, and a function that puts the model into service.
Reader = Callable[[ModelFile], tuple[str, Contents, Callable[[Origin], None]]]


class ModelEntry:
    """Only a new or changed file that loads replaces the model. A broken or deleted one changes nothing."""

    def __init__(self, on_refusal: Callable[[ModelFile, str], None]) -> None:
        self.current: LoadedModel | None = None
        # The name of the best file, and why it is not the one being served.
        self.failure: tuple[str, str] | None = None
        self.ranking = Ranking()
        self._origin: Origin | None = None
        self._older: list[weakref.ref[LoadedModel]] = []
        self._found: Candidates | None = None
        self._ranked: dict[ModelFile, str] = {}
        # The files that have changed since the look before, and so may be in mid-write.
        self._unsettled: set[ModelFile] = set()
        # Each with the reason, and whether to try it again.
        self._refused: dict[ModelFile, tuple[str, bool]] = {}
        self._held_until: dict[ModelFile, float] = {}
        self._on_refusal = on_refusal

    def versions(self) -> list[LoadedModel]:
        """Newest first. An older one lasts for as long as some player that the newest does not fit is using it."""
        return [model for model in (self.current, *(older() for older in self._older)) if model and not model.withdrawn]

    def observe(self, found: Candidates, *, settle: bool) -> bool:
        """Returns whether the files changed. With `settle`, a file is read once it looks the same twice running."""
        if found is self._found or found == self._found:
            self._found, self._unsettled = found, set()
            self.ranking.end_batch()
            return False
        self._unsettled = found.files - (self._found.files if self._found else set()) if settle else set()
        self._found = found
        served = self._origin.file if self._origin else None
        self._ranked = self.ranking.rank(found, served, at_start=not settle and not served)
        self._refused = {file: why for file, why in self._refused.items() if file in found.files}
        self._held_until = {file: until for file, until in self._held_until.items() if file in found.files}
        return True

    def update(self, read: Reader) -> bool:
        """Tries the files that rank above the served one, best first. Returns whether anything changed."""
        before = self.current, self.failure
        served = self._origin.file if self._origin else None
        failure = None
        for file, reason in self._ranked.items():
            if file == served or self._try(file, f"of the files that load, {reason}" if failure else reason, read):
                break
            if file in self._refused:
                failure = failure or (file.path.name, self._refused[file][0])
            if served and file.path == served.path:
                break
        self.failure = failure
        return before != (self.current, self.failure)

    def replace(self, origin: Origin, model: LoadedModel) -> None:
        if self.current and self.current.name != model.name and origin.contents.completes_previous:
            self.current.withdrawn = True
        self._older = [weakref.ref(older) for older in self.versions() if older.name != model.name]
        self.current, self._origin = model, origin

    def _try(self, file: ModelFile, reason: str, read: Reader) -> bool:
        is_refused_for_good = file in self._refused and not self._refused[file][1]
        if file in self._unsettled or is_refused_for_good or time.monotonic() < self._held_until.get(file, 0):
            return False
        try:
            digest, contents, serve = read(file)
            if self._origin and (self._origin.digest, self._origin.file.path) == (digest, file.path):
                contents = self._origin.contents  # one file of a pair may have been replaced by its equal
            elif self._origin:
                contents.compare_with(self._origin.contents)
                if contents.is_doubtful and file not in self._held_until:
                    self._held_until[file] = time.monotonic() + HOLD_SECONDS
                    return False
        except ModelRefusedError as error:
            if file not in self._refused:
                self._on_refusal(file, str(error))
            self._refused[file] = str(error), isinstance(error, UnreadableModelError)
            return False
        self._refused.pop(file, None)
        serve(Origin(file, reason, digest, contents))
        return True
