"""Builds the settings from flags, variables and a file, and explains what is wrong with them."""

import difflib
import os
import re
import unicodedata
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource, SettingsError

from policy_broker.config.settings import ENVIRONMENT_PREFIX, BehaviorSettings, EngineSettings, Settings
from policy_broker.config.yaml_files import read_yaml
from policy_broker_client.errors import UserError

_PATH_KEYS = ("models", "record", "token_file", "tls_cert", "tls_key")
# A secret that failed to arrive must not leave the broker open.
_NEVER_BLANK = ("token", "token_file")
_BLANK = "is set but blank. Give it a value, or remove it to serve with no token"
_CASE_SENSITIVE_VARIABLES = (f"{ENVIRONMENT_PREFIX}BEHAVIORS__", f"{ENVIRONMENT_PREFIX}ENVIRONMENT_PARAMETERS__")
_SECTIONS: dict[str, type[BaseModel]] = {"engine": EngineSettings, "behaviors": BehaviorSettings}
# What users write at the top level, and the setting that they mean by it.
_MEANINGS = {
    **{key: key for key in Settings.model_fields},
    **{spelt: f"engine.{key}" for key in EngineSettings.model_fields for spelt in (key, f"engine.{key}")},
    "engine_settings": "engine",
}
# With its value. The first two are Kubernetes' links to any Service named policy-broker*; the last are the tests'.
_VARIABLE_OF_OTHERS = re.compile(
    r"(\w+_)?(service_host|service_port\w*|port_\d+_(tcp|udp|sctp)\w*)=|\w+_port=(tcp|udp|sctp)://|(test_\w+|unity_host)="
)
# By pydantic's error type, within one section or anywhere. Its own words name Python types and no remedy.
_PLAIN_WORDS = {
    "behaviors.model_type": "must hold settings. For a model, write {model: PATH}",
    **dict.fromkeys(("model_type", "dict_type"), "must hold `key: value` lines"),
    **dict.fromkeys(("float_type", "float_parsing"), "must be a plain number, such as 9 or 0.5"),
    "path_type": "must be one path. Put it in quotes if it looks like a number or a date",
    "string_type": "must be one piece of text. Put it in quotes",
}


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """Flags that are None were not given."""
    for variable in os.environ:
        if variable.upper().startswith(ENVIRONMENT_PREFIX):
            _check_variable(variable)
    from_file = _read_config(Path(os.path.expanduser(config))) if config else {}  # noqa: PTH111 (never raises)
    from_flags = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**reduce(_merged, [from_file, EnvSettingsSource(Settings)(), from_flags]))
    except ValidationError as error:
        raise UserError("; ".join(map(_explain, error.errors()))) from None  # its own text would show a token
    except SettingsError as error:
        field = next(key for key in Settings.model_fields if f'"{key}"' in str(error))
        raise UserError(f"{_variable(field)} must hold JSON, with names in double quotes: {error.__cause__}") from error


def _merged(below: Any, above: Any, key: str = "") -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    if key == "environment_parameters":  # two samplers of one name must not blend, and an empty table means none
        return below | above if above else {}
    return below | {name: _merged(below.get(name), value, name) for name, value in above.items()}


def _check_variable(variable: str) -> None:
    if variable.upper().startswith(_CASE_SENSITIVE_VARIABLES):
        whole = variable.split("__")[0]
        raise UserError(f"{variable}: a name would lose its letter case. Use the config file, or JSON in {whole}")
    meanings = _MEANINGS | {"config": "config"}
    name = variable[len(ENVIRONMENT_PREFIX) :].lower()
    if name in _NEVER_BLANK and not os.environ[variable].strip():
        raise UserError(f"{variable} {_BLANK}")
    if variable.upper() in map(_variable, meanings.values()) or _VARIABLE_OF_OTHERS.match(
        f"{name}={os.environ[variable]}"
    ):
        return
    close = difflib.get_close_matches(name, meanings, n=1)
    remedy = f"did you mean {_variable(meanings[close[0]])}?" if close else "unset it, or see docs/configuration.md"
    raise UserError(f"unknown variable {variable}: {remedy}")


def _variable(setting: str) -> str:
    return ENVIRONMENT_PREFIX + setting.replace(".", "__").upper()


def _read_config(config: Path) -> dict[str, Any]:
    written = read_yaml(config)
    for key in _NEVER_BLANK:
        if key in written and (written[key] is None or not str(written[key]).strip()):
            raise UserError(f"{config}: {key} {_BLANK}")
    values = _without_blanks(written)
    behaviors = values.get("behaviors")
    sections = [each for each in behaviors.values() if isinstance(each, dict)] if isinstance(behaviors, dict) else []
    if "default_settings" in values or any("trainer_type" in behavior for behavior in sections):
        raise UserError(f"{config} configures mlagents-learn, not the broker. Give the run's folder to --models")
    if unknown := [key for key in values if key not in Settings.model_fields]:  # pydantic would let `Models` pass
        raise UserError(f"{config}: {_unknown(unknown[:1])}")
    folder = config.absolute().parent

    def located(path: Any) -> Any:
        if isinstance(path, dict):
            return {located(key): weight for key, weight in path.items()}
        if not isinstance(path, str):
            return path
        if any(unicodedata.category(character) == "Cc" for character in path):
            raise UserError(f"{config}: the path {path!r} holds a control character. Put it in single quotes")
        path = path.replace("\\", "/")
        return path if path.startswith("~") else str(folder / path)

    values |= {key: located(values[key]) for key in _PATH_KEYS if key in values}
    for behavior in sections:
        if "model" in behavior:
            behavior["model"] = located(behavior["model"])
        if isinstance(behavior.get("teams"), dict):
            behavior["teams"] = {team: located(split) for team, split in behavior["teams"].items()}
    return values


def _without_blanks(values: dict[str, Any]) -> dict[str, Any]:
    """A section whose lines are all commented out reads as null. Sections that share an anchor get a copy each."""
    as_written = ("model", "teams", "environment_parameters")
    return {
        key: _without_blanks(value) if isinstance(value, dict) and key not in as_written else value
        for key, value in values.items()
        if value is not None
    }


def _explain(error: ErrorDetails) -> str:
    location, kind = [str(part) for part in error["loc"] if part != "[key]"] or ["settings"], error["type"]
    if kind == "extra_forbidden":
        return _unknown(location)
    setting = ".".join(location)
    name = _variable(setting) if (_variable(setting), error["input"]) in os.environ.items() else setting
    words = _PLAIN_WORDS.get(f"{location[0]}.{kind}") or _PLAIN_WORDS.get(kind)
    return f"{name}: {words or error['msg'].removeprefix('Value error, ')}"


def _unknown(location: list[str]) -> str:
    known = _SECTIONS.get(location[0], Settings).model_fields
    meanings = {key: key for key in known} if location[0] in _SECTIONS else _MEANINGS
    if close := difflib.get_close_matches(location[-1].lower(), meanings, n=1):
        remedy = f"did you mean {' under '.join(map(repr, meanings[close[0]].split('.')[::-1]))}?"
    else:
        remedy = f"the settings here are {', '.join(known)}"
    return f"unknown setting {'.'.join(location)!r}: {remedy}"
