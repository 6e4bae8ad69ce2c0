"""The environment parameters with which an `mlagents-learn` run ended."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from policy_broker.config.samplers import NO_SEED, Sampler, ascii_name, read_value
from policy_broker.config.yaml_files import read_yaml
from policy_broker_client.errors import UserError

# The trainer creates the folder when it starts, and writes both files when it exits.
LOGS = "run_logs"
CONFIGURATION = "configuration.yaml"
STATUS = f"{LOGS}/training_status.json"


@dataclass(frozen=True, slots=True)
class Parameter:
    value: float | Sampler
    source: str = field(compare=False)


@dataclass(slots=True)
class Run:
    name: str
    # None while they are unknown, which differs from a run that had none.
    parameters: dict[str, Parameter] | None = None
    # By the parameter's name, or under None for the whole run.
    problems: dict[str | None, str] = field(default_factory=dict)


def find_run(models: Path) -> Path | None:
    """The run that `models` is or lies in, also by way of a link."""
    for path in map(Path, (os.path.abspath(models), os.path.realpath(models))):  # noqa: PTH100 (keeps links)
        folder = path if path.is_dir() else path.parent
        if (folder / LOGS).is_dir() or (folder / CONFIGURATION).exists():
            return folder
        run = folder.parent
        if (run / LOGS).is_dir() or ((run / CONFIGURATION).exists() and any(folder.glob("*-[0-9]*.onnx"))):
            return run
    return None


def read_run(folder: Path) -> Run:
    run = Run(f"the run {folder.name!r}")
    try:
        if not (folder / CONFIGURATION).exists():
            raise UserError(f"it has no {CONFIGURATION}, which mlagents-learn writes when it exits")
        if not (options := read_yaml(folder / CONFIGURATION)):
            raise UserError(f"{CONFIGURATION} is empty")
        curricula = list(_curricula(options))
    except UserError as error:
        reason = str(error).replace(f"{folder}{os.sep}", "")  # /status shows no paths
        run.problems[None] = f"Games get no environment parameters from {run.name}: {reason}"
        return run
    run.parameters = {}
    status = _read_status(folder)
    for name, status_key, lessons in curricula:
        try:
            index, doubt = _lesson_reached(status, status_key, len(lessons))
            value = read_value(lessons[index])
            # The trainer saves the seeds that it chose. Keeping them would replay its draws under any --seed.
            value = replace(value, seed=NO_SEED) if isinstance(value, Sampler) else value
            source = run.name + (f", lesson {index + 1} of {len(lessons)}" if len(lessons) > 1 else "")
            run.parameters[ascii_name(name)] = Parameter(value, source)
            if doubt:
                run.problems[name] = f"Games get {name!r} from {source}: {doubt}"
        except ValueError as error:
            run.problems[name] = f"Games do not get {name!r} from {run.name}: {error}"
    return run


def _curricula(options: dict[str, Any]) -> Iterator[tuple[str, str, list[Any]]]:
    """Each parameter's name, the key of its lesson number, and its value in each lesson."""
    for name, written in _section(options, "environment_parameters").items():
        lessons = written.get("curriculum") if isinstance(written, dict) else None
        if not isinstance(lessons, list):
            lessons = [{"value": written}]
        yield name, name, [lesson.get("value") if isinstance(lesson, dict) else None for lesson in lessons]
    # mlagents 0.17 keeps samplers apart, and has one curriculum for each behavior.
    for name, written in _section(options, "parameter_randomization").items():
        if name != "resampling-interval":
            yield name, name, [written]
    curricula = _section(options, "curriculum")
    for behavior in curricula:
        for name, values in _section(_section(curricula, behavior), "parameters").items():
            yield name, behavior, values if isinstance(values, list) else [values]


def _section(options: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(section := options.get(key), dict | None):
        raise UserError(f"{key} in {CONFIGURATION} must hold `key: value` lines")
    return section or {}


def _read_status(folder: Path) -> Any:
    """None if the file is damaged."""
    try:
        return json.loads((folder / STATUS).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError):
        return None


def _lesson_reached(status: Any, key: str, lessons: int) -> tuple[int, str]:
    """Its index, and any reason to doubt it."""
    if not lessons:
        raise ValueError("its curriculum has no lessons")
    if lessons == 1:
        return 0, ""
    match status.get(key, {}) if isinstance(status, dict) else None:
        case {"lesson_num": int(index)} if index >= 0:
            return (index, "") if index < lessons else (lessons - 1, f"{STATUS} names a later lesson, which is missing")
        case dict(entry) if "lesson_num" not in entry:
            return 0, f"no {STATUS} says which lesson it reached"
    raise ValueError(f"{STATUS} cannot be read, so its lesson is unknown")
