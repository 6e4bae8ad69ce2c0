"""How a player's sensors become the observation that a policy was trained on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from policy_broker_client import tensor_names as names
from policy_broker_client.errors import ExportError
from policy_broker_client.export.normalization import Key, Normalization, Normalize, Statistics
from policy_broker_client.spec import Shape

Sensors = Sequence[Shape] | Mapping[str, Shape | Sequence[Shape]]
PIXEL_MAX = 255
# Spaces also write "unbounded" as the largest float.
WIDEST_BOUND = 1e4


@dataclass(frozen=True)
class Part:
    """One array of the observation. Its sensors fill it in order, each flattened."""

    key: Key
    shape: Shape
    sensors: tuple[Shape, ...]
    # Unity's images are [channels, height, width] between 0 and 1, whatever the policy saw.
    channels_last: bool
    pixels: bool
    bounds: tuple[Any, Any]
    statistics: Statistics | None

    def example(self, rows: int, random: np.random.Generator) -> NDArray[np.float32]:
        size = (rows, *self.shape)
        if self.pixels:
            return random.integers(0, PIXEL_MAX, size, endpoint=True).astype(np.float32)
        if self.statistics:
            # The heavy tails reach the normalizer's clipping.
            return (self.statistics.mean + self.statistics.std * random.standard_t(2, size)).astype(np.float32)
        low, high = (np.asarray(bound, np.float64) for bound in self.bounds)
        bounded = (low > -WIDEST_BOUND) & (high < WIDEST_BOUND)
        within = random.uniform(np.where(bounded, low, 0), np.where(bounded, high, 1), size)
        return np.where(bounded, within, random.normal(size=size).clip(low, high)).astype(np.float32)

    def as_sensors(self, values: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        """What a player would send for these values."""
        values = values / np.float32(PIXEL_MAX) if self.pixels else values
        flat = (values.transpose(0, 3, 1, 2) if self.channels_last else values).reshape(len(values), -1)
        pieces = np.split(flat, np.cumsum([math.prod(sensor) for sensor in self.sensors])[:-1], axis=1)
        return [piece.reshape(-1, *sensor) for piece, sensor in zip(pieces, self.sensors, strict=True)]

    def from_sensors(self, sensors: Sequence[torch.Tensor]) -> torch.Tensor:
        shape = _channels_first(self.shape) if self.channels_last else self.shape
        values = sensors[0] if len(sensors) == 1 else torch.cat([sensor.flatten(1) for sensor in sensors], 1)
        values = values if values.shape[1:] == shape else values.reshape(-1, *shape)
        values = values.permute(0, 2, 3, 1) if self.channels_last else values
        return values * PIXEL_MAX if self.pixels else values


class Observer(torch.nn.Module):
    """Maps sensors to one tensor, or to a dict of tensors, normalized."""

    def __init__(self, space: Any, sensors: Sensors | None, normalization: Normalization) -> None:
        super().__init__()
        self.parts = [
            _plan_part(key, entry, shapes, normalization.statistics.get(key))
            for key, entry, shapes in _assign_sensors(space, sensors)
        ]
        if normalization.statistics.keys() - {part.key for part in self.parts}:
            raise ExportError("The normalizer is for other observations than the policy's; pass the one from training.")
        self.normalize_original = normalization.original
        self.normalizers = torch.nn.ModuleList(
            Normalize(part.statistics) if part.statistics else torch.nn.Identity() for part in self.parts
        )

    @property
    def sensors(self) -> list[Shape]:
        return [sensor for part in self.parts for sensor in part.sensors]

    def forward(self, sensors: Sequence[torch.Tensor]) -> Any:
        remaining = iter(sensors)
        arrays = [part.from_sensors([next(remaining) for _ in part.sensors]) for part in self.parts]
        return self._join([normalize(array) for normalize, array in zip(self.normalizers, arrays, strict=True)])

    def example(self, rows: int, random: np.random.Generator) -> tuple[list[NDArray[np.float32]], Any]:
        """Sensor readings, and the same as the training environment would have shown them to the policy."""
        arrays = [part.example(rows, random) for part in self.parts]
        sensors = [sensor for part, array in zip(self.parts, arrays, strict=True) for sensor in part.as_sensors(array)]
        return sensors, self.normalize_original(self._join(arrays))

    def _join(self, arrays: Sequence[Any]) -> Any:
        entries = {part.key: array for part, array in zip(self.parts, arrays, strict=True)}
        return entries.get(None, entries)


def read_shapes(shapes: Any) -> tuple[Shape, ...]:
    """Takes one shape or a list of them."""
    listed = [shapes] if isinstance(shapes, tuple) and shapes and np.isscalar(shapes[0]) else shapes
    if not (isinstance(listed, Sequence) and listed and all(map(_is_shape, listed))):
        raise ExportError(f"{shapes!r} is not a list of shapes of rank 1 to 3, such as [(8,), (3, 84, 84)].")
    return tuple(tuple(map(int, shape)) for shape in listed)


def _is_shape(shape: Any) -> bool:
    is_ranked = isinstance(shape, Sequence) and 1 <= len(shape) <= 3
    return is_ranked and all(isinstance(size, int | np.integer) and size > 0 for size in shape)


def _assign_sensors(space: Any, sensors: Sensors | None) -> list[tuple[Key, Any, tuple[Shape, ...] | None]]:
    """In wire order: each array's key, its space, and the sensors that the user named for it."""
    if space is None and sensors is None:
        raise ExportError("The policy has no observation space; pass the player's shapes, such as sensors=[(8,)].")
    if isinstance(sensors, Mapping):
        if space is not None and not (isinstance(space, Mapping) and set(space) == set(sensors)):
            raise ExportError(f"`sensors` has the keys {list(sensors)}, which are not those of the space {space}.")
        return [(key, None if space is None else space[key], read_shapes(sensors[key])) for key in sensors]
    if not isinstance(space, Mapping):
        return [(None, space, None if sensors is None else read_shapes(sensors))]
    if sensors is not None:
        raise ExportError(
            f"Pass `sensors` as a dict with the keys {list(space)}, in the order of the player's sensors."
        )
    # Gymnasium sorts keys as text, which puts obs_10 before obs_2.
    keys = sorted(space, key=lambda key: names.index_after(names.OBSERVATION_PREFIX, key) or 0)
    return [(key, space[key], None) for key in keys]


def _plan_part(key: Key, space: Any, sensors: tuple[Shape, ...] | None, statistics: Statistics | None) -> Part:
    label = "The observation" if key is None else f"The observation {key!r}"
    if space is None and sensors:
        shape = sensors[0] if len(sensors) == 1 else (sum(map(math.prod, sensors)),)
    elif isinstance(space, tuple):
        (shape,) = read_shapes([space])
    elif hasattr(space, "low"):
        shape = tuple(map(int, space.shape))
    else:
        raise ExportError(f"{label} is {space}; only a Box, or a Dict of Boxes, can be fed from sensors.")
    bounds = getattr(space, "low", -np.inf), getattr(space, "high", np.inf)
    is_image = len(shape) == 3
    channels_last = is_image and _is_channels_last(shape, sensors[0] if sensors else ())
    as_sent = _channels_first(shape) if channels_last else shape
    sensors = sensors or read_shapes([as_sent])
    # Sensors of the observation's own rank are stacked on their first axis, so the others must agree.
    axes_agree = all(len(sensor) != len(shape) or sensor[1:] == as_sent[1:] for sensor in sensors)
    if sum(map(math.prod, sensors)) != math.prod(shape) or not axes_agree:
        raise ExportError(f"{label} has the shape {shape}, which the sensors {list(sensors)} do not fill exactly.")
    if statistics and statistics.mean.shape not in (shape, ()):
        raise ExportError(f"{label} has the shape {shape}, but its normalizer has {statistics.mean.shape}.")
    pixels = is_image and bool(np.all(bounds[0] == 0) and np.all(bounds[1] == PIXEL_MAX))
    pixels = pixels or (statistics is not None and statistics.of_pixels)
    return Part(key, shape, sensors, channels_last, pixels, bounds, statistics)


def _is_channels_last(shape: Shape, sensor: Shape) -> bool:
    """By the sensor's height and width; failing that by which axes make a square, or which end is smaller."""
    if len(sensor) == 3:
        return sensor[1:] != shape[1:]
    return shape[1] != shape[2] and (shape[0] == shape[1] or shape[2] < shape[0])


def _channels_first(shape: Shape) -> Shape:
    return (shape[2], shape[0], shape[1])
