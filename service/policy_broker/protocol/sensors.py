"""What an observation says of its sensor, and how its image axes are ordered."""

import math
from dataclasses import dataclass
from typing import Any

from policy_broker_client.spec import Shape
from policy_broker_client.stubs.communicator_objects import unity_pb2
from policy_broker_client.stubs.communicator_objects.views_pb2 import Observation
from policy_broker_client.wire.handshake import Version
from policy_broker_client.wire.limits import MAX_IMAGE_PIXELS, MAX_PNG_CHANNELS, enforce
from policy_broker_client.wire.png import png_size

_CHANNELS_FIRST = (1, 2, 2)
_CHANNELS_LAST = (2, 2, 1)
_FIRST_CHANNELS_FIRST_PACKAGE = (3,)
_FIRST_PLANAR_PACKAGE = (4, 0, 1)


class BadSensorError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class Sensor:
    name: str
    declared_shape: Shape
    # As declared, except that images are always [channels, height, width].
    shape: Shape
    # Whether uncompressed data is read pixel by pixel rather than plane by plane.
    interleaved: bool
    compressed: bool
    goal_signal: bool
    dimension_properties: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "shape": self.declared_shape,
            "dimension_properties": self.dimension_properties,
            "compression": "png" if self.compressed else "none",
            "observation_type": "goal_signal" if self.goal_signal else "default",
        }


def read_sensor(observation: Observation, package: Version | None, true_images: bool) -> Sensor:
    """Packages 3.0 to 4.0.0 declare planar images and send them interleaved. The trainer takes them at their word,
    and so does the broker, unless `true_images` is set."""
    if not 1 <= len(observation.shape) <= 3 or min(observation.shape) < 0:
        raise BadSensorError(f"a sensor has the shape {observation.shape[:8]}")
    declared = shape = tuple(observation.shape)
    interleaved, compressed = False, observation.compression_type == unity_pb2.PNG
    if len(declared) == 3:
        if _declares_channels_first(observation, package):
            interleaved = true_images and (package is None or package < _FIRST_PLANAR_PACKAGE)
        else:
            shape, interleaved = (declared[2], declared[0], declared[1]), True
        enforce("pixels in an image", shape[1] * shape[2], MAX_IMAGE_PIXELS)
        if compressed:
            enforce("channels in a compressed image", shape[0], MAX_PNG_CHANNELS)
    return Sensor(
        observation.name[:256].decode(errors="replace"),
        declared,
        shape,
        interleaved,
        compressed,
        observation.observation_type == unity_pb2.GOAL_SIGNAL,
        tuple(observation.dimension_properties[:3]),
    )


def _declares_channels_first(observation: Observation, package: Version | None) -> bool:
    shape, properties = tuple(observation.shape), tuple(observation.dimension_properties[:4])
    size = png_size(observation.pngs)
    if (size == shape[1:]) != (size == shape[:2]):
        return size == shape[1:]
    if properties in (_CHANNELS_FIRST, _CHANNELS_LAST):
        return properties == _CHANNELS_FIRST
    if package is not None:
        return package >= _FIRST_CHANNELS_FIRST_PACKAGE
    # No handshake was seen. Only 1.x leaves the properties out; otherwise take the short end for the channels.
    return bool(properties) and shape[0] < shape[2]
