"""Every setting of `policy-broker serve`. A flag beats a variable, which beats the YAML file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

ENVIRONMENT_PREFIX = "POLICY_BROKER_"
BUNDLED_POLICIES = Path(__file__).parent / "policies"


def _as_split(value: Any) -> Any:
    return {value: 1} if isinstance(value, str | Path) else value


def _ascii_only(key: str) -> str:
    if not key.isascii():
        raise ValueError("Unity reads parameter names as ASCII")
    return key


Count = Annotated[int, Field(ge=1, lt=2**31)]
Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Float32 = Annotated[float, Field(gt=-3e38, lt=3e38)]
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(ge=0, le=10**9)]
# Model files or folders, each with its share of the episodes. A lone path stands for all of them.
Split = Annotated[dict[Path, Annotated[Float32, Field(gt=0)]], Field(min_length=1), BeforeValidator(_as_split)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class EngineSettings(_Section):
    time_scale: Annotated[Float32, Field(gt=0)] | None = None
    width: Count | None = None
    height: Count | None = None
    quality_level: Int32 | None = None
    target_frame_rate: Int32 | None = None
    capture_frame_rate: Int32 | None = None

    @model_validator(mode="after")
    def _whole_resolution(self) -> Self:
        if (self.width is None) != (self.height is None):
            raise ValueError("set width and height together")
        return self


class BehaviorSettings(_Section):
    model: Split | None = None
    teams: dict[int, Split] = {}
    deterministic: bool | None = None
    uncompressed_images: Literal["as_trained", "true_image"] = "as_trained"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=ENVIRONMENT_PREFIX, env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
    )

    models: Path | None = None
    host: str = "localhost"
    port: Port = 5004
    metrics_port: Port = 9504
    deterministic: bool = False
    seed: Int32 | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    record: Path | None = None

    token: SecretStr | None = None
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_unauthenticated: bool = False
    allow_pt2: bool = False

    pin_cores: bool = True
    max_players: Count = 2000
    swap_grace_seconds: Seconds = 60
    drain_seconds: Seconds = 0
    log_level: Literal["info", "warning", "error"] = "info"

    num_areas: Count | None = None
    engine: EngineSettings = EngineSettings()
    environment_parameters: dict[Annotated[str, AfterValidator(_ascii_only)], Float32] = {}
    behaviors: dict[str, BehaviorSettings] = {}

    @model_validator(mode="after")
    def _whole_certificate(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("set tls_cert and tls_key together")
        return self

    def behavior(self, name: str) -> BehaviorSettings:
        return self.behaviors.get(name) or BehaviorSettings()

    def is_deterministic(self, behavior: str) -> bool:
        chosen = self.behavior(behavior).deterministic
        return self.deterministic if chosen is None else chosen
