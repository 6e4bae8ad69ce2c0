"""The value of one environment parameter, as ML-Agents writes it: a number or a sampler."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError

from policy_broker_client.wire.side_channels import SamplerType

Float32 = Annotated[float, Field(gt=-3e38, lt=3e38)]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
NO_SEED = -1

# ML-Agents' own defaults, in the order in which Unity reads the numbers.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "constant": {"value": 0.0},
    "uniform": {"min_value": 0.0, "max_value": 1.0},
    "gaussian": {"mean": 1.0, "st_dev": 1.0},
    "multirangeuniform": {"intervals": [(0.0, 1.0)]},
}
_NUMBER = TypeAdapter[Any](Float32), "a plain number, such as 9 or 0.5"
_FIELDS = {
    "seed": (TypeAdapter[Any](Int32), "a whole number"),
    "intervals": (
        TypeAdapter[Any](Annotated[list[tuple[Float32, Float32]], Field(min_length=1)]),
        "a list of ranges, such as [[7, 10], [15, 20]]",
    ),
}


@dataclass(frozen=True, slots=True)
class Sampler:
    sampler_type: str
    sampler_parameters: dict[str, Any]
    seed: int = NO_SEED

    def for_unity(self) -> tuple[SamplerType, list[float]]:
        rows = self.sampler_parameters.get("intervals") or [self.sampler_parameters.values()]
        return SamplerType[self.sampler_type.upper()], [number for row in rows for number in row]


def ascii_name(name: str) -> str:
    if not name.isascii():
        raise ValueError("Unity reads parameter names as ASCII")
    return name


def read_value(written: Any) -> float | Sampler:
    """Raises ValueError, in words for the user."""
    if isinstance(written, Sampler):
        return written
    if not isinstance(written, dict):
        return float(_read_field("the value", written))
    if "curriculum" in written:
        raise ValueError("a curriculum advances only in training. Give the value of one lesson")
    if "sampler_type" in written or "sampler_parameters" in written:
        kind, given = str(written.get("sampler_type")), written.get("sampler_parameters")
        if len(written) != 2 or not isinstance(given, dict):
            raise ValueError("a sampler has a sampler_type, and its numbers indented under sampler_parameters")
    else:  # older trainers save the numbers alone
        given = {key: value for key, value in written.items() if key != "sampler-type"}
        kind = next((kind for kind, defaults in _DEFAULTS.items() if defaults.keys() & given), "")
    if kind not in _DEFAULTS:
        raise ValueError(f"sampler_type must be one of {', '.join(_DEFAULTS)}")
    defaults = _DEFAULTS[kind] | {"seed": NO_SEED}
    if unknown := given.keys() - defaults.keys():
        raise ValueError(f"a {kind} sampler takes {', '.join(defaults)}, not {min(unknown)!r}")
    fields = {key: _read_field(key, value) for key, value in (defaults | given).items()}
    seed = fields.pop("seed")
    ranges = [fields.values()] if kind == "uniform" else fields.get("intervals", [])
    if any(low > high for low, high in ranges):
        raise ValueError("a range's minimum is above its maximum")
    return float(fields["value"]) if kind == "constant" else Sampler(kind, fields, seed)


def _read_field(name: str, value: Any) -> Any:
    adapter, expected = _FIELDS.get(name, _NUMBER)
    try:
        return adapter.validate_python(value)
    except ValidationError:
        raise ValueError(f"{name} must be {expected}") from None
