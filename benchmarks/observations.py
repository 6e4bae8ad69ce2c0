"""Observations to replay: a real recording's where one fits the scene, and otherwise made up."""

import os
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
from imagecodecs import png_decode, png_encode

from policy_broker_client.demonstrations import read_demo
from policy_broker_client.player.observations import buffer, png_image, vector
from policy_broker_client.spec import Shape
from policy_broker_client.stubs.communicator_objects.unity_pb2 import ObservationProto

MOMENTS, MOMENTS_WITH_CAMERAS = 251, 53
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def corpus() -> Path | None:
    folder = os.environ.get("POLICY_BROKER_TEST_DATA")
    return Path(folder, "corpus").resolve(strict=True) if folder else None


@cache
def moments(sensors: tuple[Shape, ...]) -> list[list[ObservationProto]]:
    """What one agent observes, step after step."""
    count = MOMENTS_WITH_CAMERAS if any(len(shape) == 3 for shape in sensors) else MOMENTS
    rng = np.random.default_rng(0)
    arrays = _recorded().get(sensors) or [[_invent(shape, t, rng) for shape in sensors] for t in range(count)]
    return [list(map(_observe, moment)) for moment in arrays[:count]]


def _observe(array: np.ndarray) -> ObservationProto:
    if array.ndim < 3:
        return vector(array) if array.ndim == 1 else buffer(array)
    observation = png_image(array, stacks=len(array) // 3 if len(array) % 3 == 0 else 1)
    files = [PNG_SIGNATURE + rest for rest in observation.compressed_data.split(PNG_SIGNATURE)[1:]]
    # The frames in Unity's recordings have a filter chosen for each row, and zlib's fastest level.
    observation.compressed_data = b"".join(png_encode(png_decode(file), level=1) for file in files)
    return observation


@cache
def _recorded() -> dict[tuple[Shape, ...], list[list[np.ndarray]]]:
    found = {}
    for path in sorted(folder.glob("demos/Expert*.demo")) if (folder := corpus()) else []:
        records = islice(read_demo(path).records(), MOMENTS)
        arrays = [list(map(_array, record.agent_info.observations)) for record in records]
        found[tuple(array.shape for array in arrays[0])] = arrays
    return found


def _array(observation: ObservationProto) -> np.ndarray:
    array = np.array(observation.float_data.data).reshape(observation.shape)
    return array.transpose(2, 0, 1) if array.ndim == 3 else array


def _invent(shape: Shape, time: int, rng: np.random.Generator) -> np.ndarray:
    if len(shape) == 3:
        channels, height, width = shape
        return np.concatenate([_render(height, width, time + age) for age in range(-(-channels // 3))])[:channels]
    values = rng.normal(0, 0.5, shape)
    if len(shape) == 2:
        values[rng.integers(1, len(values) + 1) :] = 0  # absent entities
    return values


def _render(height: int, width: int, time: int) -> np.ndarray:
    """A sky, a tiled floor, a tilting platform, and a lit ball with its shadow. Drawn twice as large, to antialias."""
    y, x = np.meshgrid(np.linspace(-1, 1, 2 * height), np.linspace(-1, 1, 2 * width), indexing="ij")

    def paint(where: np.ndarray, color: tuple[float, float, float], light: np.ndarray | float) -> None:
        np.copyto(image, np.reshape(color, (3, 1, 1)) * light, where=where)

    image = np.reshape((0.55, 0.7, 0.9), (3, 1, 1)) * (1 + 0.15 * y)
    depth = 1 / np.maximum(y + 0.45, 0.05)
    tiles = (np.floor(2 * x * depth + 0.07 * time) + np.floor(2 * depth)) % 2
    paint(y > -0.3, (0.45, 0.45, 0.5), 0.7 + 0.1 * tiles + 0.15 * y)
    across, tilt = 0.45 * np.sin(0.23 * time), 0.25 * np.sin(0.31 * time)
    level = y - 0.35 - tilt * x
    shadow = np.exp(-(((x - across) / 0.25) ** 2) - (level / 0.08) ** 2)
    paint((abs(level) < 0.18) & (abs(x) < 0.7 + 0.4 * level), (0.15, 0.55, 0.9), 0.9 - 0.1 * x - 0.5 * shadow)
    right, down = (x - across) / 0.24, (y - 0.1 - tilt * across) / 0.24
    toward = np.sqrt(np.maximum(1 - right**2 - down**2, 0))
    paint(toward > 0, (0.9, 0.85, 0.8), 0.3 + 0.7 * np.clip(0.7 * toward - 0.4 * right - 0.55 * down, 0, 1))
    return image.reshape(3, height, 2, width, 2).mean((2, 4)).clip(0, 1)
