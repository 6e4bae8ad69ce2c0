"""Which models serve each behavior and team, kept up to date with the files."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from time import perf_counter
from typing import Any

from policy_broker.compiler.model_files import ModelFiles, UnreadableModelError
from policy_broker.config.settings import Settings, behavior_of
from policy_broker.config.yaml_files import read_yaml
from policy_broker.inference.interface import Model
from policy_broker.repository.diagnostics import Advice
from policy_broker.repository.discovery import ANY_BEHAVIOR, ModelFile, Stamp, discover, usual_side_file
from policy_broker.repository.entry import Slot
from policy_broker.repository.loaded import LoadedModel
from policy_broker.repository.sources import Sources
from policy_broker.telemetry.metrics import Metrics
from policy_broker_client import logs
from policy_broker_client.errors import UserError

Loader = Callable[[ModelFiles], Model]


class Catalog:
    """One thread calls `refresh`; any number read. Files are polled, since change events miss many kinds of mount."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        # Rises whenever `choices` may answer differently.
        self.generation = 0
        self._metrics = metrics
        self._sources = Sources(settings)
        self._advice = Advice(self._sources)
        self._slots: dict[tuple[Path, str], Slot] = {}
        self._side_files: dict[Path, list[Path]] = {}

    def refresh(self, loader: Loader, *, settle: bool = True) -> None:
        for source, wanted in self._sources.watched.items():
            found = discover(source, self._side_files)
            held = None if ANY_BEHAVIOR in found else sorted(name for name, files in found.items() if files)
            if held != self._advice.held.get(source):  # idle lanes quote it
                self._advice.held[source] = held
                self.generation += 1
            for name in sorted({*found, *(name for path, name in self._slots if path == source)}):
                if wanted is not None and name not in (*wanted, ANY_BEHAVIOR):
                    continue
                if (source, name) not in self._slots:  # a copy is made, since readers take no lock
                    self._slots = self._slots | {(source, name): Slot(self._refused)}
                slot = self._slots[source, name]
                if slot.update(found.get(name, []), lambda file: self._load(file, loader), settle=settle):
                    self.generation += 1
                if not slot.current and not found.get(name):
                    self._slots = {key: kept for key, kept in self._slots.items() if kept is not slot}
        self._advice.review(self._slot)

    def choices(self, behavior: str, team: int | None = None) -> list[tuple[Slot, float]]:
        """The slots that share this behavior's episodes, with their weights."""
        name = behavior_of(behavior)
        self._advice.note_asked(name)
        split = self._sources.split(name, team)
        return [(slot, weight) for path, weight in split.items() if (slot := self._slot(path, name))]

    def explain_absence(self, behavior: str, team: int | None = None) -> str:
        for slot, _ in self.choices(behavior, team):
            if slot.failure:
                return slot.failure[1]
        return f"no model for the behavior {behavior!r}: {self._advice.remedy(behavior_of(behavior), team)}"

    def behaviors(self) -> Mapping[str, list[LoadedModel]]:
        """A lone file that no behavior is configured for goes by its own name."""
        served: dict[str, list[LoadedModel]] = {}
        for (source, name), slot in self._slots.items():
            if slot.current:
                for behavior in (self._sources.watched[source] or [source.stem]) if name == ANY_BEHAVIOR else [name]:
                    served.setdefault(behavior, []).append(slot.current)
        return served

    def models_in_use(self) -> set[str]:
        return {model.name for slot in self._slots.values() for model in slot.versions()}

    def failures(self) -> list[tuple[str, str]]:
        """The files that stand refused, and the configured paths that have none, each with why."""
        return [slot.failure for slot in self._slots.values() if slot.failure] + sorted(self._advice.vacant_paths)

    def doubts(self) -> list[tuple[str, str]]:
        return sorted(self._advice.doubtful_keys)

    def _slot(self, source: Path, behavior: str) -> Slot | None:
        return self._slots.get((source, behavior)) or self._slots.get((source, ANY_BEHAVIOR))

    def _load(self, file: ModelFile, loader: Loader) -> LoadedModel:
        started = perf_counter()
        # A file name need not be valid Unicode, and a label must be.
        file_name = file.path.name.encode(errors="replace").decode()
        if os.path.islink(file.path) and not os.path.exists(file.path):  # noqa: PTH110, PTH114 (these never raise)
            raise UnreadableModelError(f"{file_name} cannot be served: it is a link whose target is missing")
        files = ModelFiles(file.path)
        try:
            model = loader(files)
        finally:  # a refused model may be waiting for one of them
            self._side_files.pop(file.path, None)
            if files.side_files - {usual_side_file(file.path)}:
                self._side_files[file.path] = sorted(files.side_files)
        if file.has_changed():  # what was read may be part one model and part another
            raise UnreadableModelError(f"{file_name} cannot be served: it changed while it was being read")
        name = f"{Path(file_name).stem}@{files.digest}"
        self._metrics.model_loads.labels("loaded").inc()
        logs.info("model_loaded", model=name, file=str(file.path), seconds=round(perf_counter() - started, 3))
        options = _run_options(file.configuration, file.configuration_stamp) if file.configuration else {}
        return LoadedModel(name, file_name, model, options, self._metrics.run_observer(name))

    def _refused(self, file: ModelFile, reason: str) -> None:
        self._metrics.model_loads.labels("failed").inc()
        logs.warning("model_refused", file=str(file.path), reason=reason)


@lru_cache(maxsize=16)
def _run_options(configuration: Path, _: Stamp) -> Mapping[str, Any]:
    """Read, and reported, once for all the models of a run."""
    try:
        return read_yaml(configuration)
    except UserError as error:
        logs.warning("run_configuration_unreadable", reason=str(error))
        return {}
