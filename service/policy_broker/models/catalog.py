"""Which models serve each behavior and team, kept up to date with the files."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

from policy_broker.analytics.metrics import Metrics
from policy_broker.inference.interface import Model
from policy_broker.models.discovery import ANY_BEHAVIOR, ModelFile, behavior_of, discover, usual_side_file
from policy_broker.models.loaded import LoadedModel
from policy_broker.models.lowering.files import ModelFiles, UnreadableModelError
from policy_broker.models.slot import Slot
from policy_broker.settings import BUNDLED_POLICIES, Settings
from policy_broker.yaml_files import read_yaml
from policy_broker_client import logs
from policy_broker_client.errors import UserError

Loader = Callable[[ModelFiles], Model]


def model_sources(settings: Settings) -> dict[Path, set[str] | None]:
    """Each file or folder to watch, with the behaviors wanted from it, or None for all. Raises if one is missing."""
    named: dict[Path, set[str]] = {}
    for name, behavior in settings.behaviors.items():
        for split in (behavior.model or {}, *behavior.teams.values()):
            for path in split:
                named.setdefault(path, set()).add(behavior_of(name))
    default = settings.models or (None if named else BUNDLED_POLICIES)
    sources: dict[Path, set[str] | None] = {**named, default: None} if default else {**named}
    for path in sources:
        if not path.exists():
            raise UserError(f"{path} does not exist. {_remedy_for_missing(path)}")
    return sources


def _remedy_for_missing(path: Path) -> str:
    missing = [part for part in (path, *path.parents) if not part.exists()][-1]
    if close := _closest(missing.name, [sibling.name for sibling in missing.parent.glob("*")]):
        return f"Did you mean {close!r}?"
    return "Name a model file, or a folder that holds models."


def _closest(name: str, names: Iterable[str]) -> str | None:
    folded = {each.casefold(): each for each in names}
    close = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.7)
    return folded[close[0]] if close else None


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

    def refresh(self, loader: Loader, *, settle: bool = True) -> None:
        for source, wanted in self._sources.items():
            found = discover(source, self._side_files)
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

    def choices(self, behavior: str, team: int | None = None) -> list[tuple[Slot, float]]:
        """The slots that share this behavior's episodes, with their weights."""
        configured = self._settings.behavior(behavior)
        split = configured.teams.get(team or 0) or configured.model or ({self._default: 1} if self._default else {})
        name, slots = behavior_of(behavior), self._slots
        found = [(slots.get((path, name)) or slots.get((path, ANY_BEHAVIOR)), weight) for path, weight in split.items()]
        return [(slot, weight) for slot, weight in found if slot]

    def explain_absence(self, behavior: str, team: int | None = None) -> str:
        for slot, _ in self.choices(behavior, team):
            if slot.failure:
                return slot.failure[1]
        close = _closest(behavior, self.behaviors().keys() - {behavior})
        hint = f"; there is one for {close!r}, and names must match in letter case too" if close else ""
        return f"no model for the behavior {behavior!r}: add {behavior + '.onnx'!r} to the models folder{hint}"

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
        return [slot.failure for slot in self._slots.values() if slot.failure]

    def _load(self, file: ModelFile, loader: Loader) -> LoadedModel:
        started = perf_counter()
        files = ModelFiles(file.path)
        try:
            model = loader(files)
        finally:  # a refused model may be waiting for one of them
            self._side_files.pop(file.path, None)
            if files.side_files - {usual_side_file(file.path)}:
                self._side_files[file.path] = sorted(files.side_files)
        # A file name need not be valid Unicode, and a label must be.
        file_name = file.path.name.encode(errors="replace").decode()
        if file.has_changed():  # what was read may be part one model and part another
            raise UnreadableModelError(f"{file_name} cannot be served: it changed while it was being read")
        name = f"{Path(file_name).stem}@{files.digest}"
        self._metrics.model_loads.labels("loaded").inc()
        logs.info("model_loaded", model=name, file=str(file.path), seconds=round(perf_counter() - started, 3))
        return LoadedModel(name, file_name, model, _run_options(file), self._metrics.run_observer(name))

    def _refused(self, file: ModelFile, reason: str) -> None:
        self._metrics.model_loads.labels("failed").inc()
        logs.warning("model_refused", file=str(file.path), reason=reason)


def _run_options(file: ModelFile) -> Mapping[str, Any]:
    try:
        return read_yaml(file.configuration) if file.configuration else {}
    except UserError as error:
        logs.warning("run_configuration_unreadable", reason=str(error))
        return {}
