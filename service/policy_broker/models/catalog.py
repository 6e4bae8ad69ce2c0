"""Which models serve each behavior and team, kept up to date with the files."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from time import perf_counter
from typing import Any

from policy_broker.analytics.metrics import Metrics
from policy_broker.inference.interface import Model
from policy_broker.models.discovery import (
    ANY_BEHAVIOR,
    ModelFile,
    Stamp,
    closest,
    discover,
    explain_missing,
    usual_side_file,
)
from policy_broker.models.loaded import LoadedModel
from policy_broker.models.lowering.files import ModelFiles, UnreadableModelError
from policy_broker.models.slot import Slot
from policy_broker.settings import BUNDLED_POLICIES, Settings, behavior_of
from policy_broker.yaml_files import read_yaml
from policy_broker_client import logs
from policy_broker_client.errors import UserError

Loader = Callable[[ModelFiles], Model]

_MOST_ASKED_NAMES = 256
_MOST_LISTED_NAMES = 10
# Above the likeness of 3DBall and 3DBallHard.
_MISSPELLING_CUTOFF = 0.8


def model_sources(settings: Settings) -> dict[Path, set[str] | None]:
    """Each file or folder to watch, with the behaviors wanted from it, or None for all. Raises if one is missing."""
    named: dict[Path, set[str]] = {}
    for path, behavior in _configured(settings):
        named.setdefault(path, set()).add(behavior)
    default = settings.models or (None if named else BUNDLED_POLICIES)
    sources: dict[Path, set[str] | None] = {**named, default: None} if default else {**named}
    for path in sources:
        if not path.exists():
            raise UserError(explain_missing(path, "Name a model file, or a folder that holds models."))
    return sources


def _configured(settings: Settings) -> Iterator[tuple[Path, str]]:
    for name, behavior in settings.behaviors.items():
        for split in (behavior.model or {}, *behavior.teams.values()):
            yield from ((path, name) for path in split)


class Catalog:
    """One thread calls `refresh`; any number read. Files are polled, since change events miss many kinds of mount."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        # Rises whenever `choices` may answer differently.
        self.generation = 0
        self._settings = settings
        self._metrics = metrics
        self._sources = model_sources(settings)
        self._default = next((path for path, wanted in self._sources.items() if wanted is None), None)
        self._slots: dict[tuple[Path, str], Slot] = {}
        self._side_files: dict[Path, list[Path]] = {}
        # The behaviors that each source holds, wanted or not.
        self._held: dict[Path, list[str]] = {}
        self._asked: set[str] = set()
        # The configured paths and keys that have no effect, each with why.
        self._mistakes: set[tuple[str, str]] = set()

    def refresh(self, loader: Loader, *, settle: bool = True) -> None:
        for source, wanted in self._sources.items():
            found = discover(source, self._side_files)
            if (held := sorted(name for name in found.keys() - {ANY_BEHAVIOR} if found[name])) != self._held.get(
                source
            ):
                self._held[source] = held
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
        mistakes = {*self._vacant_sources(), *self._misspelt_keys()}
        for place, reason in sorted(mistakes - self._mistakes):
            logs.warning("setting_unused", setting=place, reason=reason)
        self._mistakes = mistakes

    def choices(self, behavior: str, team: int | None = None) -> list[tuple[Slot, float]]:
        """The slots that share this behavior's episodes, with their weights."""
        name = behavior_of(behavior)
        if len(self._asked) < _MOST_ASKED_NAMES or name in self._settings.behaviors:
            self._asked.add(name)
        split = self._split(name, team)
        return [(slot, weight) for path, weight in split.items() if (slot := self._slot(path, name))]

    def explain_absence(self, behavior: str, team: int | None = None) -> str:
        for slot, _ in self.choices(behavior, team):
            if slot.failure:
                return slot.failure[1]
        name = behavior_of(behavior)
        unused = {key for _, key in _configured(self._settings)} - self._asked.copy()
        if name not in self._settings.behaviors and (key := closest(name, unused, _MISSPELLING_CUTOFF)):
            remedy = _explain_misspelling(key, name)
        elif split := self._split(name, team):
            remedy = "; ".join(self._explain_vacancy(path, name) for path in split)
        else:
            remedy = "set `models`, or give it a `model` under `behaviors`"
        return f"no model for the behavior {behavior!r}: {remedy}"

    def behaviors(self) -> Mapping[str, list[LoadedModel]]:
        """A lone file that no behavior is configured for goes by its own name."""
        served: dict[str, list[LoadedModel]] = {}
        for (source, name), slot in self._slots.items():
            if slot.current:
                for behavior in (self._sources[source] or [source.stem]) if name == ANY_BEHAVIOR else [name]:
                    served.setdefault(behavior, []).append(slot.current)
        return served

    def models_in_use(self) -> set[str]:
        return {model.name for slot in self._slots.values() for model in slot.versions()}

    def failures(self) -> list[tuple[str, str]]:
        return [slot.failure for slot in self._slots.values() if slot.failure] + sorted(self._mistakes)

    def _split(self, behavior: str, team: int | None) -> Mapping[Path, float]:
        configured = self._settings.behavior(behavior)
        return configured.teams.get(team or 0) or configured.model or ({self._default: 1} if self._default else {})

    def _slot(self, source: Path, behavior: str) -> Slot | None:
        return self._slots.get((source, behavior)) or self._slots.get((source, ANY_BEHAVIOR))

    def _vacant_sources(self) -> Iterator[tuple[str, str]]:
        for source, behavior in _configured(self._settings):
            if not self._slot(source, behavior):
                reason = f"a path set for {behavior!r} plays no episodes: {self._explain_vacancy(source, behavior)}"
                yield f"behaviors.{behavior}", reason

    def _explain_vacancy(self, source: Path, behavior: str) -> str:
        """Names the folder without its path, as /status does every file."""
        held = self._held.get(source, [])
        if behavior in held:
            return "its file has not been loaded yet"
        listed = ", ".join(map(repr, held[:_MOST_LISTED_NAMES])) + (" and more" if held[_MOST_LISTED_NAMES:] else "")
        close = closest(behavior, held)
        hint = f" (there is one for {close!r}, and names must match in letter case too)" if close else ""
        contents = f"models for {listed}" if held else "no model"
        if source == BUNDLED_POLICIES:
            return f"give --models, without which there are only the bundled {contents}{hint}"
        return f"add {behavior + '.onnx'!r} to the folder {source.absolute().name!r}, which holds {contents}{hint}"

    def _misspelt_keys(self) -> Iterator[tuple[str, str]]:
        """A key is in doubt while nobody has asked for it, and the default folder has no model of its name."""
        asked, keys = self._asked.copy(), self._settings.behaviors.keys()
        for key in keys - asked:
            if (self._default, key) not in self._slots and (name := closest(key, asked - keys, _MISSPELLING_CUTOFF)):
                yield f"behaviors.{key}", _explain_misspelling(key, name)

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


def _explain_misspelling(key: str, behavior: str) -> str:
    return (
        f"the key {key!r} under `behaviors` does not apply to {behavior!r}, since names must match exactly. "
        f"Rename it, or add `{behavior!r}: {{}}` if they are two behaviors"
    )


@lru_cache(maxsize=16)
def _run_options(configuration: Path, _: Stamp) -> Mapping[str, Any]:
    """Read, and reported, once for all the models of a run."""
    try:
        return read_yaml(configuration)
    except UserError as error:
        logs.warning("run_configuration_unreadable", reason=str(error))
        return {}
