"""One place that a model comes from, and the versions that it has held."""

import weakref
from collections.abc import Callable

from policy_broker.compiler.model_files import UnreadableModelError
from policy_broker.inference.interface import ModelRefusedError
from policy_broker.repository.discovery import ModelFile
from policy_broker.repository.loaded import LoadedModel


class ModelEntry:
    """Only a new or changed file that loads replaces the model. A broken or deleted one changes nothing."""

    def __init__(self, on_refusal: Callable[[ModelFile, str], None]) -> None:
        self.current: LoadedModel | None = None
        # The name of the best file, and why it is not the one being served.
        self.failure: tuple[str, str] | None = None
        self._current_file: ModelFile | None = None
        self._older: list[weakref.ref[LoadedModel]] = []
        self._handled: set[ModelFile] = set()
        self._refused: set[ModelFile] = set()
        self._last_seen: list[ModelFile] = []
        self._on_refusal = on_refusal

    def versions(self) -> list[LoadedModel]:
        """Newest first. An older one lasts for as long as some player that the newest does not fit is using it."""
        return [model for model in (self.current, *(older() for older in self._older)) if model]

    def update(self, files: list[ModelFile], load: Callable[[ModelFile], LoadedModel], *, settle: bool) -> bool:
        """Returns whether anything changed. With `settle`, a file is read once it looks the same twice running."""
        last_seen, self._last_seen = self._last_seen, files
        self._handled.intersection_update(files)
        self._refused.intersection_update(files)
        before = self.current, self.failure
        failure = None
        for file in files:
            if file == self._current_file:
                self._handled.update(files[files.index(file) :])
                break
            if file in self._handled:
                continue
            if settle and file not in last_seen:
                break
            try:
                self.replace(file, load(file))
            except ModelRefusedError as error:
                self._refuse(file, error)
                failure = self.failure = failure or (file.path.name, str(error))
            else:
                self.failure = failure
                self._handled.update(files[files.index(file) :])
                break
        if self.failure and all(file.path.name != self.failure[0] or file == self._current_file for file in files):
            self.failure = None
        return before != (self.current, self.failure)

    def _refuse(self, file: ModelFile, error: ModelRefusedError) -> None:
        if not isinstance(error, UnreadableModelError):
            self._handled.add(file)
        if file not in self._refused:
            self._refused.add(file)
            self._on_refusal(file, str(error))

    def replace(self, file: ModelFile, model: LoadedModel) -> None:
        self._older = [weakref.ref(older) for older in self.versions() if older.name != model.name]
        self.current, self._current_file = model, file
