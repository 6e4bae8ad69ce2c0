"""The part of recording that runs on the serving thread: each step is copied into bytes and queued.

A reader joins two records of an agent only if their track's `step` skips no number between them and the second is
not marked `after_gap`. So whatever loses a step, here or later, can never cause a wrong transition.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from time import time_ns

import numpy as np
from numpy.typing import NDArray

from policy_broker.protocol.decoding import Observed
from policy_broker.protocol.layouts import Layout
from policy_broker.recording.backlog import Backlog, Drop, Ledger
from policy_broker.recording.chunks import Chunk, pack_head, pack_record
from policy_broker.sessions.agents import MAX_REMEMBERED_AGENTS
from policy_broker.sessions.behavior_step import BehaviorStep
from policy_broker_client.recordings.format import Kind
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects.views_pb2 import AgentRecord
from policy_broker_client.wire.limits import MAX_LAYOUTS_PER_BEHAVIOR

# What Python spends on a bytes object, and on each row beside its arrays.
_MESSAGE_BYTES, _ROW_BYTES = 48, 36
_NAN = np.float32("nan").tobytes()


class _Track:
    """The records of one policy session that are of one kind, which is nearly always all of them."""

    def __init__(self, backlog: Backlog, kind: Kind, number: int, player: int, team: int, step: int) -> None:
        self.step = step
        self._backlog = backlog
        self._kind = kind
        self._number, self._player, self._team = number, player, team
        self._mask_width = sum(kind.branches)
        self._extras = [(name, math.prod(shape)) for name, shape in kind.extras.items()]
        self._widths = tuple(width for _, width in self._extras)
        self._tensors = [(index, kind.png[index]) for index, shape in enumerate(kind.sensors) if len(shape) > 1]
        # Leaves out compressed images, which are measured one by one.
        floats = sum(math.prod(shape) for shape, png in zip(kind.sensors, kind.png, strict=True) if not png)
        self._row_bytes = _ROW_BYTES + 4 * floats + self._mask_width + 8 * kind.continuous + 8 * len(kind.branches)

    def add(self, step: BehaviorStep, observed: Observed, after_gap: bytes = b"") -> None:
        """`observed` has the rows of the step that belong to this track, and no errors."""
        records, continuous, discrete = step.records, step.continuous, step.discrete
        models, extras = self._by_action(step)
        if len(observed.rows) < len(records):
            records, rows = [records[row] for row in observed.rows], set(observed.rows)
            kept = [index for index, row in enumerate(step.live) if row in rows]
            models, continuous, discrete = [models[index] for index in kept], continuous[kept], discrete[kept]
            extras = [
                np.ndarray((len(step.live), width), np.float32, values)[kept].tobytes()
                for values, width in zip(extras, self._widths, strict=True)
            ]
        count = len(records)
        size = count * self._row_bytes
        tensors: tuple[bytes | list[bytes], ...] = ()
        for position, (index, png) in enumerate(self._tensors):
            if png:
                messages = [record.observations[index] for record in records]
                tensors += (messages,)
                size += sum(map(len, messages)) + _MESSAGE_BYTES * count
            else:
                tensors += (observed.tensors[position].tobytes(),)
        chunk = Chunk(
            pack_head(self._number, self.step, time_ns() // 1000, self._player, self._team, count),
            b"".join(
                [pack_record(r.id, r.reward, r.group_id, r.group_reward, r.done, r.max_step_reached) for r in records]
            ),
            after_gap or bytes(count),
            self._masks(records) if self._mask_width else b"",
            observed.vectors.tobytes(),
            tensors,
            models,
            continuous.tobytes(),
            discrete.tobytes(),
            extras,
        )
        self.step += 1
        self._backlog.add(self._kind, chunk, count, size)

    def close(self) -> None:
        self._backlog.close_track(self._kind, self._number)

    def _masks(self, records: Sequence[AgentRecord]) -> bytes:
        """An empty mask allows everything. So does one of a wrong length, whose action is an idle one."""
        width = self._mask_width
        nothing = bytes(width)
        return b"".join([mask if len(mask := record.action_mask) == width else nothing for record in records])

    def _by_action(self, step: BehaviorStep) -> tuple[Sequence[str], Sequence[bytes]]:
        count = len(step.live)
        runs = [
            (run.binding.model_name or "", run.action_indices, run.result.extras) for run in step.runs if run.result
        ]
        if len(runs) == 1 and not step.idle:
            model, _, extras = runs[0]
            if not extras:
                return _without_extras(model, count, self._widths)
            return (model,) * count, tuple([_extra(extras, name, count, width) for name, width in self._extras])
        models = np.full(count, "", np.object_)
        tables = [np.full((count, width), np.nan, np.float32) for width in self._widths]
        for model, action_indices, extras in runs:
            indices = np.asarray(action_indices, np.intp)
            models[indices] = model
            for (name, width), table in zip(self._extras, tables, strict=True) if extras else ():
                table[indices] = np.ndarray(
                    (len(indices), width), np.float32, _extra(extras, name, len(indices), width)
                )
        if idle := list(step.idle):
            models[idle] = ""
            for table in tables:
                table[idle] = np.nan
        return models.tolist(), [table.tobytes() for table in tables]


@lru_cache(maxsize=64)
def _without_extras(model: str, count: int, widths: tuple[int, ...]) -> tuple[Sequence[str], Sequence[bytes]]:
    """The common case, shared between steps."""
    return (model,) * count, tuple(_NAN * (count * width) for width in widths)


def _extra(extras: Mapping[str, NDArray[np.generic]], name: str, count: int, width: int) -> bytes:
    """An output of this name but of another size is something else, and counts as absent."""
    values = extras.get(name)
    if values is None or values.size != count * width:
        return _NAN * (count * width)
    return values.astype(np.float32, copy=False).tobytes()


class SessionTracks:
    def __init__(
        self,
        backlog: Backlog,
        ledger: Ledger,
        numbers: Iterator[int],
        session: tuple[int, str, int],
        *,
        mid_run: bool,
    ) -> None:
        self._backlog, self._ledger, self._numbers = backlog, ledger, numbers
        self._player, self._behavior, self._team = session
        # A track that begins at 1 lacks its start.
        self._first_step = int(mid_run)
        self._tracks: dict[Kind, _Track] = {}
        # While every record has gone to one track: that track, and the layout and actions that lead to it.
        self._only: _Track | None = None
        self._layout: Layout | None = None
        self._actions: ActionSpec | None = None
        # From then on: where each agent's latest record went. Agents that are not listed were last in `_only`.
        self._homes: dict[int, _Track | None] = {}

    def append(self, step: BehaviorStep) -> None:
        try:
            first = step.observed[0]
            is_usual = first.layout is self._layout and step.actions is self._actions
            if self._only and is_usual and len(step.observed) == 1 and not first.errors:
                self._only.add(step, first)
            elif step.actions is None:
                self._ledger.dropped(Drop.UNKNOWN_ACTIONS, len(step.records), f"no model fits {self._behavior}")
            else:
                self._divide(step, step.actions)
        except Exception:
            self.skip(step.records)

    def skip(self, records: Sequence[AgentRecord]) -> None:
        """In place of `append`, for a step that failed."""
        self._break_off()
        self._ledger.dropped(Drop.INTERNAL_ERROR, len(records), "the broker failed")

    def close(self) -> None:
        for track in self._tracks.values():
            track.close()

    def _break_off(self) -> None:
        self._first_step = 1
        for track in self._tracks.values():
            track.step += 1

    def _divide(self, step: BehaviorStep, actions: ActionSpec) -> None:
        """For the first step, and for a session with several kinds of agent or with unreadable observations."""
        is_first = not self._tracks and not self._homes
        destinations: list[_Track | None] = [None] * len(step.records)
        shares: list[tuple[_Track, Observed]] = []
        for observed in step.observed:
            if observed.errors:
                self._ledger.dropped(Drop.UNREADABLE_OBSERVATION, len(observed.errors), min(observed.errors.values()))
            if (readable := _readable(observed)).rows:
                track = self._track_for(observed.layout, actions)
                shares.append((track, readable))
                for row in readable.rows:
                    destinations[row] = track
        if is_first and len(shares) == 1 and all(destinations):
            (self._only, observed), self._actions = shares[0], actions
            self._layout = observed.layout
            self._only.add(step, observed)
            return
        self._layout = None
        after_gap = []
        for record, destination in zip(step.records, destinations, strict=True):
            after_gap.append(self._homes.get(record.id, self._only or destination) is not destination)
            self._homes[record.id] = destination
        for track, observed in shares:
            track.add(step, observed, bytes([after_gap[row] for row in observed.rows]))
        if len(self._homes) > MAX_REMEMBERED_AGENTS:
            self._homes = {}
            self._break_off()

    def _track_for(self, layout: Layout, actions: ActionSpec) -> _Track:
        png = tuple(sensor.compressed for sensor in layout.sensors)
        kind = Kind(self._behavior, layout.shapes, png, actions.continuous, actions.branches)
        track = self._tracks.pop(kind, None)
        if track is None:
            if len(self._tracks) >= MAX_LAYOUTS_PER_BEHAVIOR:
                self._tracks.pop(next(iter(self._tracks))).close()
            track = _Track(self._backlog, kind, next(self._numbers), self._player, self._team, self._first_step)
        self._tracks[kind] = track
        return track


def _readable(observed: Observed) -> Observed:
    if not observed.errors:
        return observed
    kept = [position for position in range(len(observed.rows)) if position not in observed.errors]
    rows = [observed.rows[position] for position in kept]
    return Observed(observed.layout, rows, observed.vectors[kept], [tensor[kept] for tensor in observed.tensors], {})
