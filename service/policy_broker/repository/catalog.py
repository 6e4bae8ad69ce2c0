"""Which models serve each behavior and team, kept up to date with the files."""

import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from pathlib import Path
from time import perf_counter
from typing import Any

from policy_broker.compiler.model_files import ModelFiles, UnreadableModelError
from policy_broker.config.settings import Settings, behavior_of
from policy_broker.config.yaml_files import read_yaml
from policy_broker.inference.interface import Model
from policy_broker.repository.diagnostics import Diagnostics
from policy_broker.repository.discovery import ANY_BEHAVIOR, ModelFile, Stamp, discover, usual_side_file
from policy_broker.repository.entry import ModelEntry
from policy_broker.repository.loaded import LoadedModel
from policy_broker.repository.sources import Sources
from policy_broker.telemetry.metrics import Metrics
from policy_broker_client import logs
from policy_broker_client.errors import UserError

Loader = Callable[[ModelFiles], Model]
_MOST_REASONS = 3


class Catalog:
    """One thread calls `refresh`; any number read. Files are polled, since change events miss many kinds of mount."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        # Rises whenever `choices` may answer differently.
        self.generation = 0
        # If set, it is told of each load: a key, and the snapshot that replaces the last one with that key.
        self.on_snapshot: Callable[[str, bytes], None] | None = None
        self._metrics = metrics
        self._sources = Sources(settings)
        self._diagnostics = Diagnostics(self._sources)
        self._entries: dict[tuple[Path, str], ModelEntry] = {}
        self._side_files: dict[Path, list[Path]] = {}

    def restore(self, snapshots: Iterable[bytes], loader: Loader) -> None:
        """Loads what another worker of this broker last loaded, whatever has become of the files."""
        for key, file, files in map(pickle.loads, snapshots):
            self._entries = self._entries | {key: ModelEntry(self._refused)}
            self._entries[key].replace(file, self._loaded(file, files, loader(files), perf_counter()))

    def refresh(self, loader: Loader, *, settle: bool = True) -> None:
        for source, wanted in self._sources.watched.items():
            found = discover(source, self._side_files)
            held = None if ANY_BEHAVIOR in found else sorted(name for name, files in found.items() if files)
            if held != self._diagnostics.held.get(source):  # idle lanes quote it
                self._diagnostics.held[source] = held
                self.generation += 1
            for name in sorted({*found, *(name for path, name in self._entries if path == source)}):
                if wanted is not None and name not in (*wanted, ANY_BEHAVIOR):
                    continue
                if (source, name) not in self._entries:  # a copy is made, since readers take no lock
                    self._entries = self._entries | {(source, name): ModelEntry(self._refused)}
                entry = self._entries[source, name]
                if entry.update(found.get(name, []), partial(self._load, (source, name), loader), settle=settle):
                    self.generation += 1
                if not entry.current and not found.get(name):
                    self._entries = {key: kept for key, kept in self._entries.items() if kept is not entry}
        self._diagnostics.review(self._entry)
        self._metrics.models_loaded.set(sum(entry.current is not None for entry in self._entries.values()))

    def not_ready_reason(self) -> str | None:
        """None once any model has loaded."""
        if any(entry.current for entry in self._entries.values()):
            return None
        reasons = [reason for _, reason in self.failures()[:_MOST_REASONS]]
        return f"no model is loaded: {'; '.join(reasons) or 'put a <Behavior>.onnx in the models folder'}"

    def choices(self, behavior: str, team: int | None = None) -> list[tuple[ModelEntry, float]]:
        """The entries that share this behavior's episodes, with their weights."""
        name = behavior_of(behavior)
        self._diagnostics.note_asked(name)
        split = self._sources.split(name, team)
        return [(entry, weight) for path, weight in split.items() if (entry := self._entry(path, name))]

    def explain_absence(self, behavior: str, team: int | None = None) -> str:
        for entry, _ in self.choices(behavior, team):
            if entry.failure:
                return entry.failure[1]
        return f"no model for the behavior {behavior!r}: {self._diagnostics.remedy(behavior_of(behavior), team)}"

    def behaviors(self) -> Mapping[str, list[LoadedModel]]:
        """A lone file that no behavior is configured for goes by its own name."""
        served: dict[str, list[LoadedModel]] = {}
        for (source, name), entry in self._entries.items():
            if entry.current:
                for behavior in (self._sources.watched[source] or [source.stem]) if name == ANY_BEHAVIOR else [name]:
                    served.setdefault(behavior, []).append(entry.current)
        return served

    def models_in_use(self) -> set[str]:
        return {model.name for entry in self._entries.values() for model in entry.versions()}

    def failures(self) -> list[tuple[str, str]]:
        """The files that stand refused, and the configured paths that have none, each with why."""
        return [entry.failure for entry in self._entries.values() if entry.failure] + sorted(
            self._diagnostics.vacant_paths
        )

    def doubts(self) -> list[tuple[str, str]]:
        return sorted(self._diagnostics.doubtful_keys)

    def _entry(self, source: Path, behavior: str) -> ModelEntry | None:
        return self._entries.get((source, behavior)) or self._entries.get((source, ANY_BEHAVIOR))

    def _load(self, key: tuple[Path, str], loader: Loader, file: ModelFile) -> LoadedModel:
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
        if self.on_snapshot:
            self.on_snapshot(repr(key), pickle.dumps((key, file, files)))
        return self._loaded(file, files, model, started)

    def _loaded(self, file: ModelFile, files: ModelFiles, model: Model, started: float) -> LoadedModel:
        file_name = file.path.name.encode(errors="replace").decode()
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
