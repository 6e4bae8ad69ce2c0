"""One behavior's share of one step, from its records to its actions, and the recorder that may watch it.

A *row* counts the behavior's records. A *place* counts only those that are not done, and so their actions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from policy_broker.inference.batch import Floats
from policy_broker.protocol.decoding import Observed
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects.views_pb2 import AgentRecord


@dataclass(slots=True)
class Acted:
    """The places that one model was run for. Those that are also in `Answer.idle` got nothing from it."""

    model: str
    places: Sequence[int]
    # The outputs named in `Recorder.extras` that the model has, with one row for each place.
    extras: dict[str, NDArray[np.generic]]


@dataclass(slots=True)
class Answer:
    """Nothing in it changes once it is handed over, so a recorder may read it later, on another thread."""

    records: Sequence[AgentRecord]
    observed: list[Observed]
    # The row of each place.
    live: Sequence[int]
    # None for an adopted player that no model has fitted yet. The two arrays then have no columns.
    actions: ActionSpec | None
    # What was sent, by place.
    continuous: Floats
    discrete: NDArray[np.int64]
    acted: list[Acted]
    # The places that got the idle action.
    idle: set[int]


class Track(Protocol):
    """Receives the steps of one policy session, in order. No method may block or raise."""

    def append(self, answer: Answer) -> None: ...

    def skip(self, records: Sequence[AgentRecord]) -> None:
        """A step went by with no Answer, so what stands on either side of it must not be joined."""

    def close(self) -> None:
        """The player is gone, and its open episodes are cut short."""


class Recorder(Protocol):
    @property
    def extras(self) -> frozenset[str]:
        """The further outputs worth keeping, where a model declares them."""

    def open(self, player: int, behavior: str, team: int, *, mid_run: bool) -> Track:
        """With `mid_run`, the first episodes began before the broker saw the player."""

    def close(self) -> None:
        """Writes out what is left."""
