"""One behavior's agents as Unity holds them: who waits for an action, and how the actions of a reply reach them."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from policy_broker_client.player.link import BadReply
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity


class Actions(NamedTuple):
    continuous: list[float]
    discrete: list[int]


@dataclass(slots=True)
class Tally:
    FAULTS: ClassVar = ("masked", "invalid", "unanswered", "surplus")

    steps: int = 0
    decisions: int = 0
    resets: int = 0
    # Actions that the agent's mask forbade.
    masked: int = 0
    # Actions that held NaN, infinity or an index outside its branch.
    invalid: int = 0
    # Decisions that a reply left out, wholly or in part. They get zeros.
    unanswered: int = 0
    # Actions beyond the waiting agents. They suggest that `done` records were answered, which shifts the rest.
    surplus: int = 0

    @property
    def faults(self) -> int:
        return sum(getattr(self, kind) for kind in self.FAULTS)


class RemotePolicy:
    """Without `has_action_spec`, as before communication 1.3, both kinds of action come in one deprecated field."""

    def __init__(self, key: str, spec: ActionSpec, tally: Tally, *, has_action_spec: bool) -> None:
        self.spec = spec
        self.has_sent_spec = self.has_records = False
        # Whether any step got only idle actions, and whether any got others.
        self.idled = self.served = False
        # The id and mask of each agent that waits for an action, in the order sent.
        self.waiting: list[tuple[int, list[bool]]] = []
        self._key = key
        self._tally = tally
        self._has_action_spec = has_action_spec
        self._actions: dict[int, Actions] = {}

    def note(self, record: unity.AgentInfoProto) -> None:
        self.has_records = True
        self._actions.pop(record.id, None)
        if not record.done:
            self.waiting.append((record.id, record.action_mask[:]))

    def actions_of(self, agent_id: int) -> Actions:
        return self._actions.get(agent_id) or self._zeros()

    def distribute(self, entries: list[unity.AgentActionProto]) -> None:
        waiting = self.waiting
        if 0 < len(entries) < len(waiting):
            raise BadReply(f"Unity would throw: {len(waiting)} agents of {self._key!r} got only {len(entries)} actions")
        self._tally.decisions += len(waiting)
        self._tally.surplus += max(len(entries) - len(waiting), 0)
        entries = entries or [unity.AgentActionProto()] * len(waiting)
        for (agent_id, mask), entry in zip(waiting, entries, strict=False):
            self._actions[agent_id] = actions = self._read(entry)
            self._inspect(actions, mask)

    def _read(self, entry: unity.AgentActionProto) -> Actions:
        spec = self.spec
        if self._has_action_spec:
            continuous, discrete = entry.continuous_actions[:], entry.discrete_actions[:]
        elif spec.continuous:
            continuous, discrete = entry.vector_actions_deprecated[:], []
        else:
            indices = entry.vector_actions_deprecated
            continuous, discrete = [], [int(index) if math.isfinite(index) else -1 for index in indices]
        if len(continuous) == spec.continuous and len(discrete) == len(spec.branches):
            return Actions(continuous, discrete)
        if len(continuous) not in (0, spec.continuous) or len(discrete) not in (0, len(spec.branches)):
            raise BadReply(
                f"Unity would throw: {self._key!r} has {spec}, "
                f"but got {len(continuous)} continuous and {len(discrete)} discrete actions"
            )
        self._tally.unanswered += 1
        zeros = self._zeros()
        return Actions(continuous or zeros.continuous, discrete or zeros.discrete)

    def _inspect(self, actions: Actions, mask: list[bool]) -> None:
        valid, masked, start = all(map(math.isfinite, actions.continuous)), False, 0
        for index, size in zip(actions.discrete, self.spec.branches, strict=True):
            if not 0 <= index < size:
                valid = False
            elif start + index < len(mask) and mask[start + index]:
                masked = True
            start += size
        self._tally.invalid += not valid
        self._tally.masked += masked

    def _zeros(self) -> Actions:
        return Actions([0.0] * self.spec.continuous, [0] * len(self.spec.branches))
