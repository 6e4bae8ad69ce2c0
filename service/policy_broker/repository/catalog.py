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
from policy_broker.repository.completeness import Contents
from policy_broker.repository.diagnostics import Diagnostics
from policy_broker.repository.discovery import ANY_BEHAVIOR, Scanner, trainer_name
from policy_broker.repository.entry import ModelEntry, Origin
from policy_broker.repository.loaded import LoadedModel
from policy_broker.repository.model_sources import Sources
from policy_broker.repository.ranking import Ranking
from policy_broker.repository.stamps import Candidates, ModelFile, Stamp, usual_side_file
from policy_broker.telemetry.metrics import Metrics
from policy_broker_client import logs
from policy_broker_client.errors import UserError

Loader = Callable[[ModelFiles], Model]
# A source, and the name that it holds a behavior's files under.
_Key = tuple[Path, str]
_MOST_REASONS = 3


class Catalog:
    """One thread calls `refresh`; any number read. Files are polled, since change events miss many kinds of mount."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        # Rises whenever `choices` may answer differently.
        self.generation = 0
        # If set, it is told of each change: a key, and the snapshot that replaces the last one with that key.
        self.on_snapshot: Callable[[str, bytes], None] | None = None
        self.settings = settings
        self._metrics = metrics
        self._sources = Sources(settings)
        self._diagnostics = Diagnostics(self._sources)
        self._entries: dict[_Key, ModelEntry] = {}
        self._scanners = {source: Scanner(source) for source in self._sources.watched}
        self._found: dict[Path, dict[str, Candidates]] = {}

    def restore(self, snapshots: Iterable[bytes], loader: Loader) -> None:
        """Takes up where another worker of this broker left off, whatever has become of the files."""
        for key, state in map(pickle.loads, snapshots):
            if isinstance(state, Ranking):
                self._entry_at(key).ranking = state
            else:
                files, origin, was_asked = state
                if was_asked:
                    self._diagnostics.note_asked(key[1])
                self._note_side_files(key, files)
                self._serve(key, files, perf_counter(), loader(files), origin)

    def refresh(self, loader: Loader, *, settle: bool = True) -> None:
        for source, scanner in self._scanners.items():
            found = scanner.look()
            if found is not self._found.get(source):
                self._found[source] = found
                likely = sorted(name for name, each in found.items() if each.files and not each.on_demand)
                held = None if ANY_BEHAVIOR in found else likely
                if held != self._diagnostics.held.get(source):  # idle agents' messages quote it
                    self._diagnostics.held[source] = held
                    self.generation += 1
            wanted = self._wanted(source)
            for name in sorted({*wanted, *(name for path, name in self._entries if path == source)}):
                key, candidates = (source, name), found.get(name) or Candidates(set(), source)
                entry = self._entry_at(key)
                if entry.observe(candidates, settle=settle):
                    self._send_snapshot("ranking", key, entry.ranking)
                is_unwanted = candidates.on_demand and name not in wanted
                if not is_unwanted and entry.update(partial(self._read, key, loader)):
                    self.generation += 1
                if is_unwanted or not (entry.current or candidates.files):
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

    def _wanted(self, source: Path) -> set[str]:
        found = self._found[source]
        if (names := self._sources.watched[source]) is None:
            names = {*(self._diagnostics.held.get(source) or ()), *self._diagnostics.asked.copy(), *self._sources.keys}
        return {name if name in found else trainer_name(name) for name in (*names, ANY_BEHAVIOR)} & found.keys()

    def _entry(self, source: Path, behavior: str) -> ModelEntry | None:
        entries = (self._entries.get((source, name)) for name in (behavior, trainer_name(behavior), ANY_BEHAVIOR))
        return next(filter(None, entries), None)

    def _entry_at(self, key: _Key) -> ModelEntry:
        if key not in self._entries:  # a copy is made, since readers take no lock
            self._entries = self._entries | {key: ModelEntry(self._refused)}
        return self._entries[key]

    def _read(self, key: _Key, loader: Loader, file: ModelFile) -> tuple[str, Contents, Callable[[Origin], None]]:
        started, files = perf_counter(), ModelFiles(file.path)
        if os.path.islink(file.path) and not os.path.exists(file.path):  # noqa: PTH110, PTH114 (these never raise)
            raise UnreadableModelError(f"{_file_name(file)} cannot be served: it is a link whose target is missing")
        try:
            model = loader(files)
        finally:  # a refused model may be waiting for one of them
            self._note_side_files(key, files)
        if file.has_changed():  # what was read may be part one model and part another
            raise UnreadableModelError(f"{_file_name(file)} cannot be served: it changed while it was being read")
        return files.digest, Contents(files), partial(self._serve, key, files, started, model)

    def _note_side_files(self, key: _Key, files: ModelFiles) -> None:
        side_files = self._scanners[key[0]].side_files
        side_files.pop(files.path, None)
        if files.side_files - {usual_side_file(files.path)}:
            side_files[files.path] = sorted(files.side_files)

    def _serve(self, key: _Key, files: ModelFiles, started: float, model: Model, origin: Origin) -> None:
        self._send_snapshot("model", key, (files, origin, key[1] in self._diagnostics.asked))
        file, because = origin.file, origin.chosen_because
        name = f"{Path(_file_name(file)).stem}@{origin.digest}"
        options = _run_options(file.configuration, file.configuration_stamp) if file.configuration else {}
        loaded = LoadedModel(name, _file_name(file), model, options, self._metrics.run_observer(name), because)
        self._entry_at(key).replace(origin, loaded)
        self._metrics.model_loads.labels("loaded").inc()
        seconds = round(perf_counter() - started, 3)
        logs.info("model_loaded", model=name, file=str(file.path), seconds=seconds, chosen_because=because)

    def _send_snapshot(self, kind: str, key: _Key, state: object) -> None:
        if self.on_snapshot:
            self.on_snapshot(repr((kind, key)), pickle.dumps((key, state)))

    def _refused(self, file: ModelFile, reason: str) -> None:
        self._metrics.model_loads.labels("failed").inc()
        logs.warning("model_refused", file=str(file.path), reason=reason)


class _TrainerSections(dict[str, Any]):
    """A run's `behaviors`, whose keys are the trainer's names for them."""

    def get(self, behavior: str, default: Any = None) -> Any:
        return super().get(behavior) or super().get(trainer_name(behavior), default)


def _file_name(file: ModelFile) -> str:
    """A file name need not be valid Unicode, and a label must be."""
    return file.path.name.encode(errors="replace").decode()


@lru_cache(maxsize=16)
def _run_options(configuration: Path, _: Stamp) -> Mapping[str, Any]:
    """Read, and reported, once for all the models of a run."""
    try:
        options = read_yaml(configuration)
    except UserError as error:
        logs.warning("run_configuration_unreadable", reason=str(error))
        return {}
    sections = options.get("behaviors")
    return {**options, "behaviors": _TrainerSections(sections)} if isinstance(sections, dict) else options
