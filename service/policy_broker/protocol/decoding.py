"""One behavior's observations in one step, as arrays. N counts records, those that are done included."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from policy_broker.protocol.layouts import FLOAT, Floats, Layout, allocate, shaped
from policy_broker.protocol.sensors import BadSensorError, Sensor, read_sensor
from policy_broker_client.stubs.communicator_objects import unity_pb2
from policy_broker_client.stubs.communicator_objects.views_pb2 import AgentRecord, Observation, ObservationColumns
from policy_broker_client.wire.handshake import Version
from policy_broker_client.wire.limits import (
    MAX_DECODED_FLOATS_PER_STEP,
    MAX_LAYOUTS_PER_BEHAVIOR,
    MAX_OBSERVATIONS_PER_STEP,
    MAX_SENSORS_PER_AGENT,
    enforce,
)
from policy_broker_client.wire.png import MOST_PLANES_PER_CHANNEL, BadImageError, Frames, decode_pngs

# Bounds on the frames that one decoder keeps. Each float stands for a byte there.
_REMEMBERED_STACKS = 256
_REMEMBERED_FLOATS = 2**23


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


# The observations of each row, by layout: parsed, but not yet decoded.
Groups = dict[Layout, dict[int, list[Observation]]]


@dataclass(slots=True)
class StepLoad:
    """What the behaviors of one step ask to have decoded. It is added up first, so that a refusal costs little."""

    observations: int = 0
    floats: int = 0

    def add(self, observations: int, floats: int = 0) -> None:
        self.observations += observations
        self.floats += floats
        enforce("observations in a step", self.observations, MAX_OBSERVATIONS_PER_STEP)
        enforce("decoded floats in a step", self.floats, MAX_DECODED_FLOATS_PER_STEP)


class ObservationDecoder:
    """Reads one behavior of one player, and remembers its layouts from step to step."""

    def __init__(self, package: Version | None, true_images: bool = False) -> None:
        self._package = package
        self._true_images = true_images
        self._layouts: dict[object, Layout] = {}
        # Set while every record has had the same sensors, so that columns can serve.
        self.uniform_layout: Layout | None = None
        # The last frames of stacked cameras, by agent id and sensor. The oldest entry comes first.
        self._stacks: dict[tuple[int, Sensor], Frames] = {}

    def decode(self, records: Sequence[AgentRecord], columns: ObservationColumns | None = None) -> list[Observed]:
        """A whole step of one behavior. With several, prepare them all before decoding any."""
        return self.prepare(records, columns, StepLoad())()

    def prepare(
        self, records: Sequence[AgentRecord], columns: ObservationColumns | None, load: StepLoad
    ) -> Callable[[], list[Observed]]:
        """Adds to `load`, and returns what decodes. Columns serve if every record has the sensors of the last step."""
        layout = self.uniform_layout
        if layout and columns and (floats := layout.match_columns(records, columns)) is not None:
            load.add((len(layout.sensors) + layout.further_pngs) * len(records), layout.width * len(records))
            return partial(self._read_columns, records, layout, floats, columns)
        return partial(self._read_groups, records, self._group(records, load))

    def _read_columns(
        self, records: Sequence[AgentRecord], layout: Layout, floats: Floats, columns: ObservationColumns
    ) -> list[Observed]:
        try:
            return [Observed(layout, range(len(records)), *layout.read_columns(floats, columns), {})]
        except BadImageError:
            pass  # record by record, only its own agent fails. Out here, the arrays above are free again.
        return self.decode(records)

    def _read_groups(self, records: Sequence[AgentRecord], groups: Groups) -> list[Observed]:
        observed = [self._read_records(layout, members, records) for layout, members in groups.items()]
        (layout, members), *others = groups.items()
        is_mapped = any(each.compression_type and each.channel_mapping for each in next(iter(members.values())))
        self.uniform_layout = (
            layout if layout.suits_columns and not (others or is_mapped or observed[0].errors) else None
        )
        return observed

    def _group(self, records: Sequence[AgentRecord], load: StepLoad) -> Groups:
        sensor_counts = [len(record.observations) for record in records]
        enforce("sensors on an agent", max(sensor_counts), MAX_SENSORS_PER_AGENT)
        load.add(sum(sensor_counts))
        if len(self._layouts) >= MAX_LAYOUTS_PER_BEHAVIOR:
            self._layouts.clear()
        groups: Groups = {}
        for row, record in enumerate(records):
            observations = [Observation.FromString(observation) for observation in record.observations]
            key = tuple([(*observation.shape[:4], observation.compression_type) for observation in observations])
            layout = self._layouts.get(key)
            if layout is None:
                enforce("sensor layouts in one behavior", len(groups) + 1, MAX_LAYOUTS_PER_BEHAVIOR)
                layout = self._layouts[key] = self._read_layout(observations)
            groups.setdefault(layout, {})[row] = observations
        for layout, members in groups.items():
            load.add(layout.further_pngs * len(members), layout.width * len(members))
        return groups

    def _read_layout(self, observations: list[Observation]) -> Layout:
        try:
            return Layout([read_sensor(observation, self._package, self._true_images) for observation in observations])
        except BadSensorError as error:
            return Layout((), str(error))

    def _read_records(
        self, layout: Layout, members: dict[int, list[Observation]], records: Sequence[AgentRecord]
    ) -> Observed:
        arrays = [allocate(sensor, len(members)) for sensor in layout.sensors]
        errors = {}
        for index, (row, observations) in enumerate(members.items()):
            try:
                if layout.problem:
                    raise BadSensorError(layout.problem)
                for sensor, array, observation in zip(layout.sensors, arrays, observations, strict=True):
                    self._read_observation(observation, sensor, records[row], array[index])
            except BadSensorError as error:
                errors[index] = str(error)
        if len(errors) == len(members):  # zeros that nothing writes to take no memory, whatever size was declared
            zeros = [np.broadcast_to(np.float32(0), array.shape) for array in arrays if array.ndim > 2]
            width = sum(array.shape[1] for array in arrays if array.ndim == 2)
            return Observed(layout, list(members), np.broadcast_to(np.float32(0), (len(members), width)), zeros, errors)
        for array in arrays if errors else ():
            array[list(errors)] = 0
        vectors = np.concatenate([np.empty((len(members), 0), FLOAT), *(a for a in arrays if a.ndim == 2)], axis=1)
        return Observed(layout, list(members), vectors, [array for array in arrays if array.ndim > 2], errors)

    def _read_observation(self, observation: Observation, sensor: Sensor, record: AgentRecord, out: Floats) -> None:
        try:
            if observation.compression_type == unity_pb2.NONE:
                block = observation.floats.block
                if len(block) != out.nbytes:
                    raise BadSensorError(f"{len(block) / 4:g} floats came")
                out[...] = shaped(np.frombuffer(block, FLOAT)[None], sensor)[0]
            elif not (sensor.compressed and out.ndim == 3 and out.size):
                raise BadSensorError(f"compression type {observation.compression_type} does not apply to it")
            elif mapping := observation.channel_mapping[: MOST_PLANES_PER_CHANNEL * len(out) + 1]:
                self._read_stack(observation.pngs, mapping, (record.id, sensor), out)
            else:
                decode_pngs(observation.pngs, (), out)
        except (BadImageError, BadSensorError) as error:
            declared = f"sensor {sensor.name!r} declares {list(sensor.declared_shape)}"
            raise BadSensorError(f"{declared}, but {error}") from error

    def _read_stack(self, pngs: bytes, mapping: list[int], key: tuple[int, Sensor], out: Floats) -> None:
        frames = decode_pngs(pngs, mapping, out, self._stacks.pop(key, {}))
        if sum(map(len, frames)) <= out.nbytes:  # a file can be padded to any length
            self._stacks[key] = frames
        while len(self._stacks) > min(_REMEMBERED_FLOATS // out.size, _REMEMBERED_STACKS):
            del self._stacks[next(iter(self._stacks))]
