"""Unity's side channels: frames of a channel id, a length and a payload, back to back. Numbers are little-endian."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any
from uuid import UUID

# .NET writes the first three groups of a GUID in little-endian order.
ENGINE_CONFIGURATION = UUID("e951342c-4f7e-11ea-b238-784f4387d1f7").bytes_le
ENVIRONMENT_PARAMETERS = UUID("534c891e-810f-11ea-a9d0-822485860400").bytes_le
STATISTICS = UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520").bytes_le

_HEADER = struct.Struct("<16sI")
_CONSTANT_PARAMETER, _SAMPLED_PARAMETER = 0, 1


class MalformedFrameError(ValueError):
    pass


class EngineSetting(IntEnum):
    RESOLUTION = 0
    QUALITY_LEVEL = 1
    TIME_SCALE = 2
    TARGET_FRAME_RATE = 3
    CAPTURE_FRAME_RATE = 4

    @property
    def fields(self) -> str:
        return {EngineSetting.RESOLUTION: "ii", EngineSetting.TIME_SCALE: "f"}.get(self, "i")


class SamplerType(IntEnum):
    UNIFORM = 0
    GAUSSIAN = 1
    MULTIRANGEUNIFORM = 2


@dataclass(frozen=True, slots=True)
class SeededSampler:
    seed: int
    kind: SamplerType
    # A mean and a standard deviation, or the minimum and maximum of each range.
    numbers: tuple[float, ...]


class Aggregation(IntEnum):
    AVERAGE = 0
    MOST_RECENT = 1
    SUM = 2
    HISTOGRAM = 3


@dataclass(frozen=True, slots=True)
class Statistic:
    key: str
    value: float
    aggregation: Aggregation = Aggregation.AVERAGE


def frame(channel: bytes, payload: bytes) -> bytes:
    return _HEADER.pack(channel, len(payload)) + payload


def read_frames(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields each channel id with its payload, and raises at the first frame that is cut short."""
    end = 0
    while end < len(data):
        channel, length = _unpack(_HEADER.format, data, end)
        start = end + _HEADER.size
        end = start + length
        if end > len(data):
            raise MalformedFrameError(f"a frame promises {length} bytes and holds {len(data) - start}")
        yield channel, data[start:end]


def engine_frame(setting: EngineSetting, *values: float) -> bytes:
    return frame(ENGINE_CONFIGURATION, struct.pack(f"<i{setting.fields}", setting, *values))


def read_engine_setting(payload: bytes) -> tuple[EngineSetting, tuple[float, ...]]:
    setting = EngineSetting(_unpack("<i", payload)[0])
    return setting, _unpack(f"<{setting.fields}", payload, 4)


def parameter_frame(key: str, value: float) -> bytes:
    return frame(ENVIRONMENT_PARAMETERS, _pack_keyed(key, "if", _CONSTANT_PARAMETER, value))


def sampler_frame(key: str, seed: int, kind: SamplerType, numbers: Sequence[float]) -> bytes:
    head = [_SAMPLED_PARAMETER, seed, kind, *([len(numbers)] if kind is SamplerType.MULTIRANGEUNIFORM else [])]
    return frame(ENVIRONMENT_PARAMETERS, _pack_keyed(key, f"{len(head)}i{len(numbers)}f", *head, *numbers))


def read_parameter(payload: bytes) -> tuple[str, float | SeededSampler]:
    key, form, value = _unpack_keyed(payload, "if")
    if form == _CONSTANT_PARAMETER:
        return key, value
    _, _, seed, kind, count = _unpack_keyed(payload, "3iI")
    listed = kind == SamplerType.MULTIRANGEUNIFORM
    if form != _SAMPLED_PARAMETER or kind not in list(SamplerType) or (listed and count < 2):
        raise MalformedFrameError(f"the environment parameter {key!r} is neither a constant nor a known sampler")
    return key, SeededSampler(
        seed, SamplerType(kind), _unpack_keyed(payload, f"16x{count}f" if listed else "12x2f")[1:]
    )


def statistic_frame(statistic: Statistic) -> bytes:
    return frame(STATISTICS, _pack_keyed(statistic.key, "fi", statistic.value, statistic.aggregation))


def read_statistic(payload: bytes) -> Statistic:
    key, value, aggregation = _unpack_keyed(payload, "fi")
    try:
        return Statistic(key, value, Aggregation(aggregation))
    except ValueError as error:
        raise MalformedFrameError(str(error)) from error


def _pack_keyed(key: str, fields: str, *values: float) -> bytes:
    text = key.encode("ascii", "replace")  # as .NET's ASCII encoder does
    return struct.pack(f"<I{len(text)}s{fields}", len(text), text, *values)


def _unpack_keyed(payload: bytes, fields: str) -> tuple[Any, ...]:
    (length,) = _unpack("<I", payload)
    return payload[4 : 4 + length].decode("ascii", "replace"), *_unpack(f"<{fields}", payload, 4 + length)


def _unpack(layout: str, data: bytes, offset: int = 0) -> tuple[Any, ...]:
    try:
        return struct.unpack_from(layout, data, offset)
    except struct.error as error:
        raise MalformedFrameError("a frame is cut short") from error
