"""The sensors of one kind of agent, and how the observations of N such agents lie in arrays."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from policy_broker.protocol.sensors import Sensor
from policy_broker_client.spec import Shape
from policy_broker_client.stubs.communicator_objects import unity_pb2
from policy_broker_client.stubs.communicator_objects.views_pb2 import AgentRecord, ObservationColumns
from policy_broker_client.wire.png import decode_unmapped

Floats = NDArray[np.float32]
FLOAT = np.dtype("<f4")


class Layout:
    def __init__(self, sensors: Sequence[Sensor], problem: str | None = None) -> None:
        self.sensors = tuple(sensors)
        self.shapes = tuple(sensor.shape for sensor in sensors)
        # Why agents of this kind cannot be read at all.
        self.problem = problem
        self.width = sum(sensor.size for sensor in sensors)
        self.further_pngs = sum(max(s.shape[0] - 1, 0) // 3 for s in sensors if s.compressed and len(s.shape) == 3)

        plain = [sensor for sensor in sensors if not sensor.compressed]
        tensors = [sensor for sensor in sensors if len(sensor.shape) != 1]
        # Each with its place among the tensors.
        self._cameras = [(place, sensor) for place, sensor in enumerate(tensors) if sensor.compressed]
        # Columns do not say which observation a PNG or a block of floats came from, so the sizes must tell.
        self.suits_columns = {sensor.size for _, sensor in self._cameras}.isdisjoint(sensor.size for sensor in plain)
        ends = pairwise(accumulate((sensor.size for sensor in plain), initial=0))
        self._spans = [(sensor, slice(*span)) for sensor, span in zip(plain, ends, strict=True)]
        self._dimensions = [size for sensor in sensors for size in sensor.declared_shape]
        self._block_bytes = [4 * sensor.size for sensor in plain if sensor.size]
        self._plain_width = sum(sensor.size for sensor in plain)
        self._only_vectors = all(len(sensor.shape) == 1 for sensor in plain)

    def match_columns(self, records: Sequence[AgentRecord], columns: ObservationColumns) -> Floats | None:
        """The uncompressed sensors side by side, or None unless every record has exactly these sensors."""
        count = len(records)
        blocks = columns.floats.blocks[:]
        if (
            len(blocks) == len(self._block_bytes) * count
            and list(map(len, blocks)) == self._block_bytes * count
            and {len(record.observations) for record in records} == {len(self.sensors)}
            and columns.shapes[:] == self._dimensions * count
            and (not self._cameras or _are_plain_pngs(columns, len(self._cameras) * count))
        ):
            return np.ndarray((count, self._plain_width), FLOAT, bytearray().join(blocks))
        return None

    def read_columns(self, floats: Floats, columns: ObservationColumns) -> tuple[Floats, list[Floats]]:
        """The joined rank-1 sensors and the others, from columns that match. Raises BadImageError."""
        vectors, tensors = (floats, []) if self._only_vectors else self._split(floats)
        for first, (place, sensor) in enumerate(self._cameras):
            tensors.insert(place, images := allocate(sensor, len(floats)))
            decode_unmapped(columns.pngs[first :: len(self._cameras)], images)
        return vectors, tensors

    def _split(self, floats: Floats) -> tuple[Floats, list[Floats]]:
        vectors, tensors = [floats[:, :0]], []
        for sensor, span in self._spans:
            if len(sensor.shape) == 1:
                vectors.append(floats[:, span])
            else:
                tensors.append(shaped(floats[:, span], sensor))
        return np.concatenate(vectors, axis=1), tensors


def allocate(sensor: Sensor, count: int) -> Floats:
    """A PNG of one frame is kept pixel by pixel, as it comes and as convolutions want it."""
    if sensor.compressed and len(sensor.shape) == 3 and sensor.shape[0] == 3:
        return _channels_last(np.empty((count, sensor.size), FLOAT), sensor.shape)
    return np.empty((count, *sensor.shape), FLOAT)


def shaped(floats: Floats, sensor: Sensor) -> Floats:
    """[N, *sensor.shape] from [N, sensor.size] in the order of the wire."""
    return _channels_last(floats, sensor.shape) if sensor.interleaved else floats.reshape(len(floats), *sensor.shape)


def _channels_last(floats: Floats, shape: Shape) -> Floats:
    channels, height, width = shape
    return floats.reshape(len(floats), height, width, channels).transpose(0, 3, 1, 2)


def _are_plain_pngs(columns: ObservationColumns, count: int) -> bool:
    return (
        len(columns.pngs) == count == len(columns.compression_types)
        and not columns.channel_mappings
        and set(columns.compression_types) == {unity_pb2.PNG}
    )
