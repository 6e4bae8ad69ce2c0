"""Builds the settings from flags, variables and a file, and words what is wrong with them."""

import difflib
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsError

from policy_broker.settings import ENVIRONMENT_PREFIX, BehaviorSettings, EngineSettings, Settings
from policy_broker.yaml_files import read_yaml
from policy_broker_client.errors import UserError

_PATH_KEYS = ("models", "record", "token_file", "tls_cert", "tls_key")
_CASE_SENSITIVE_VARIABLES = (f"{ENVIRONMENT_PREFIX}BEHAVIORS__", f"{ENVIRONMENT_PREFIX}ENVIRONMENT_PARAMETERS__")
_SECTIONS: dict[str, type[BaseModel]] = {"engine": EngineSettings, "behaviors": BehaviorSettings}


def load_settings(flags: Mapping[str, Any], config: Path | None = None) -> Settings:
    """Flags that are None were not given."""
    for variable in os.environ:
        if variable.upper().startswith(ENVIRONMENT_PREFIX):
            _check_variable(variable)
    from_file = _read_config(config) if config else {}

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            env_settings: PydanticBaseSettingsSource,
            dotenv_settings: PydanticBaseSettingsSource,
            file_secret_settings: PydanticBaseSettingsSource,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return init_settings, env_settings, InitSettingsSource(settings_cls, from_file)

    try:
        layered = Layered(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        raise UserError("; ".join(map(_explain, error.errors()))) from None  # its own text would show a token
    except SettingsError as error:
        raise UserError(f"{error}: the variable must hold JSON") from error
    return Settings.model_construct(**dict(layered))  # a plain Settings can be pickled for a worker


def _check_variable(variable: str) -> None:
    """Only a near miss is refused, since Kubernetes and users' own scripts set variables with this prefix too."""
    if variable.upper().startswith(_CASE_SENSITIVE_VARIABLES):
        whole = variable.split("__")[0]
        raise UserError(f"{variable}: a name would lose its letter case. Use the config file, or JSON in {whole}")
    meanings = {key: key for key in (*Settings.model_fields, "config")}
    meanings |= {spelt: f"engine__{key}" for key in EngineSettings.model_fields for spelt in (key, f"engine__{key}")}
    name = variable[len(ENVIRONMENT_PREFIX) :].lower()
    if name not in meanings.values() and (close := difflib.get_close_matches(name, meanings, n=1, cutoff=0.8)):
        raise UserError(f"unknown variable {variable}: did you mean {ENVIRONMENT_PREFIX}{meanings[close[0]].upper()}?")


def _read_config(config: Path) -> dict[str, Any]:
    values = _without_blanks(read_yaml(config))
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
        return folder / Path(path.replace("\\", "/")).expanduser()

    values |= {key: located(values[key]) for key in _PATH_KEYS if key in values}
    for behavior in sections:
        if "model" in behavior:
            behavior["model"] = located(behavior["model"])
        if isinstance(behavior.get("teams"), dict):
            behavior["teams"] = {team: located(split) for team, split in behavior["teams"].items()}
    return values


def _without_blanks(values: dict[str, Any]) -> dict[str, Any]:
    """A section whose lines are all commented out reads as null. The copy also parts sections that share an anchor."""
    return {
        key: _without_blanks(value) if isinstance(value, dict) and key not in ("model", "teams") else value
        for key, value in values.items()
        if value is not None
    }


def _explain(error: ErrorDetails) -> str:
    location = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        return _unknown(location)
    variable = ENVIRONMENT_PREFIX + "__".join(location).upper()
    name = variable if (variable, error["input"]) in os.environ.items() else ".".join(location)
    return f"{name or 'settings'}: {error['msg'].removeprefix('Value error, ')}"


def _unknown(location: list[str]) -> str:
    known = list(_SECTIONS.get(location[0], Settings).model_fields)
    close = difflib.get_close_matches(location[-1].lower(), known, n=1)
    remedy = f"did you mean {close[0]!r}?" if close else f"the settings here are {', '.join(known)}"
    return f"unknown setting {'.'.join(location)!r}: {remedy}"
