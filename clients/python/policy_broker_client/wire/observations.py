"""One behavior's observations in one step, as arrays. N counts records, those that are done included."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from policy_broker_client.stubs.communicator_objects import unity_pb2
from policy_broker_client.stubs.communicator_objects.views_pb2 import AgentRecord, FloatColumns, Observation
from policy_broker_client.wire.handshake import Version
from policy_broker_client.wire.limits import (
    MAX_DECODED_FLOATS_PER_STEP,
    MAX_LAYOUTS_PER_BEHAVIOR,
    MAX_SENSORS_PER_AGENT,
    enforce,
)
from policy_broker_client.wire.png import BadImageError, decode_pngs
from policy_broker_client.wire.sensors import BadSensorError, Sensor, read_sensor

Floats = NDArray[np.float32]
_FLOAT = np.dtype("<f4")


class Layout:
    """The sensors of one kind of agent."""

    def __init__(self, sensors: Sequence[Sensor], problem: str | None = None) -> None:
        self.sensors = tuple(sensors)
        self.shapes = tuple(sensor.shape for sensor in sensors)
        # Why agents of this kind cannot be read at all.
        self.problem = problem
        self.compressed = any(sensor.compressed for sensor in sensors)
        self.width = sum(sensor.size for sensor in sensors)
        self.spans = [slice(*ends) for ends in pairwise(accumulate((sensor.size for sensor in sensors), initial=0))]
        self._dimensions = [size for sensor in sensors for size in sensor.declared_shape]
        self._block_bytes = [4 * sensor.size for sensor in sensors if sensor.size]
        self._only_vectors = all(len(shape) == 1 for shape in self.shapes)

    def read_columns(self, records: Sequence[AgentRecord], columns: FloatColumns) -> Floats | None:
        """All floats as [N, width], or None unless every record is uncompressed and has exactly these sensors."""
        count = len(records)
        blocks = columns.floats.blocks[:]
        if (
            len(blocks) == len(self._block_bytes) * count
            and list(map(len, blocks)) == self._block_bytes * count
            and columns.shapes[:] == self._dimensions * count
            and {len(record.observations) for record in records} == {len(self.sensors)}
        ):
            return np.ndarray((count, self.width), _FLOAT, bytearray().join(blocks))
        return None

    def split(self, floats: Floats, *, as_sent: bool) -> tuple[Floats, list[Floats]]:
        """Cuts [N, width] into the joined rank-1 sensors and the others. Unless `as_sent`, images are planar."""
        if self._only_vectors:
            return floats, []
        vectors, tensors = [floats[:, :0]], []
        for sensor, span in zip(self.sensors, self.spans, strict=True):
            if len(sensor.shape) == 1:
                vectors.append(floats[:, span])
            else:
                tensors.append(_shaped(floats[:, span], sensor, as_sent and sensor.interleaved))
        return np.concatenate(vectors, axis=1), tensors


@dataclass(slots=True)
class Observed:
    """The records that share a layout, which is nearly always all of them."""

    layout: Layout
    # Where each of the N stands among the behavior's records.
    rows: Sequence[int]
    # [N, V]: the rank-1 sensors, joined.
    vectors: Floats
    # The other sensors: [N, entities, features] or [N, channels, height, width].
    tensors: list[Floats]
    # Why some of the N could not be read. Their floats are zeros.
    errors: dict[int, str]


class ObservationDecoder:
    """Reads one behavior of one player, and remembers its layouts from step to step."""

    def __init__(self, package: Version | None, true_images: bool = False) -> None:
        self._package = package
        self._true_images = true_images
        self._layouts: dict[object, Layout] = {}
        self._uniform: Layout | None = None

    @property
    def expects_floats(self) -> bool:
        """Whether `decode` can make use of columns."""
        return self._uniform is not None

    def decode(self, records: Sequence[AgentRecord], columns: FloatColumns | None = None) -> list[Observed]:
        layout = self._uniform
        if layout and columns and (floats := layout.read_columns(records, columns)) is not None:
            return [Observed(layout, range(len(records)), *layout.split(floats, as_sent=True), {})]
        groups = self._group_by_layout(records)
        floats_needed = sum(layout.width * len(members) for layout, members in groups.items())
        enforce("decoded floats in a step", floats_needed, MAX_DECODED_FLOATS_PER_STEP)
        layout, *others = groups
        self._uniform = None if others or layout.compressed or layout.problem else layout
        return [_read_records(layout, members) for layout, members in groups.items()]

    def _group_by_layout(self, records: Sequence[AgentRecord]) -> dict[Layout, dict[int, list[Observation]]]:
        if len(self._layouts) >= MAX_LAYOUTS_PER_BEHAVIOR:
            self._layouts.clear()
        groups: dict[Layout, dict[int, list[Observation]]] = {}
        for row, record in enumerate(records):
            encoded = record.observations
            enforce("sensors on an agent", len(encoded), MAX_SENSORS_PER_AGENT)
            observations = [Observation.FromString(observation) for observation in encoded]
            key = tuple([(*observation.shape[:4], observation.compression_type) for observation in observations])
            layout = self._layouts.get(key)
            if layout is None:
                enforce("sensor layouts in one behavior", len(groups) + 1, MAX_LAYOUTS_PER_BEHAVIOR)
                layout = self._layouts[key] = self._read_layout(observations)
            groups.setdefault(layout, {})[row] = observations
        return groups

    def _read_layout(self, observations: list[Observation]) -> Layout:
        try:
            return Layout([read_sensor(observation, self._package, self._true_images) for observation in observations])
        except BadSensorError as error:
            return Layout((), str(error))


def _read_records(layout: Layout, members: dict[int, list[Observation]]) -> Observed:
    floats = np.empty((len(members), layout.width), np.float32)
    errors = {}
    for index, observations in enumerate(members.values()):
        try:
            if layout.problem:
                raise BadSensorError(layout.problem)
            for sensor, span, observation in zip(layout.sensors, layout.spans, observations, strict=True):
                _read_observation(observation, sensor, floats[index, span].reshape(sensor.shape))
        except BadSensorError as error:
            errors[index] = str(error)
            floats[index] = 0
    return Observed(layout, list(members), *layout.split(floats, as_sent=False), errors)


def _read_observation(observation: Observation, sensor: Sensor, out: Floats) -> None:
    try:
        if observation.compression_type == unity_pb2.NONE:
            block = observation.floats.block
            if len(block) != out.nbytes:
                raise BadSensorError(f"{len(block) / 4:g} floats came")
            out[...] = _shaped(np.frombuffer(block, _FLOAT)[None], sensor, sensor.interleaved)[0]
        elif sensor.compressed and out.ndim == 3 and out.size:
            decode_pngs(observation.pngs, observation.channel_mapping[:], out)
        else:
            raise BadSensorError(f"compression type {observation.compression_type} does not apply to it")
    except (BadImageError, BadSensorError) as error:
        raise BadSensorError(f"sensor {sensor.name!r} declares {list(sensor.declared_shape)}, but {error}") from error


def _shaped(floats: Floats, sensor: Sensor, interleaved: bool) -> Floats:
    if interleaved:
        channels, height, width = sensor.shape
        return floats.reshape(len(floats), height, width, channels).transpose(0, 3, 1, 2)
    return floats.reshape(len(floats), *sensor.shape)
