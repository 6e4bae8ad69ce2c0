"""Unity's side of the conversation, as its RemotePolicy and RpcCommunicator hold it.

Where Unity would quit, throw or be corrupted, this raises a PlayerError. What Unity lets pass in silence is
counted in `tally`, so that a test can insist on none of it.
"""

import contextlib
import math
import re
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import grpc

from policy_broker_client.connection import Metadata
from policy_broker_client.player.link import BadReply, CallFailed, Link, Refused, ToldToQuit
from policy_broker_client.player.side_channels import SideChannels
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire.handshake import STATUS_GOODBYE, STATUS_OK, parse_version
from policy_broker_client.wire.side_channels import Aggregation, EngineSetting, Statistic, statistic_frame

GOODBYE_SECONDS = 5.0
# The communication version that brought each capability.
CAPABILITIES = {
    "baseRLCapabilities": (1, 0),
    "concatenatedPngObservations": (1, 1),
    "compressedChannelMapping": (1, 2),
    "hybridActions": (1, 3),
    "trainingAnalytics": (1, 4),
    "variableLengthObservation": (1, 5),
    "multiAgentGroups": (1, 5),
}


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


@dataclass(slots=True)
class _Behavior:
    spec: ActionSpec
    introduced: bool = False
    has_records: bool = False
    # The id and mask of each agent that waits for an action, in the order sent.
    waiting: list[tuple[int, list[bool]]] = field(default_factory=list)
    actions: dict[int, Actions] = field(default_factory=dict)


class Communicator:
    """One player, on a connection of its own. Like Unity, it waits for a step's reply for ever, unless given `timeout`.

    with Communicator("localhost:5004") as player:
        player.subscribe("Ball?team=0", ActionSpec(continuous=2))
        player.put_observations("Ball?team=0", AgentInfoProto(id=0, observations=[vector([0.5, 1.0])]))
        player.decide_batch()
        player.get_actions("Ball?team=0", 0).continuous
    """

    def __init__(
        self,
        address: str,
        *,
        package_version: str = "4.0.0",
        communication_version: str = "1.5.0",
        metadata: Metadata = (),
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = None,
    ) -> None:
        self.package_version = package_version
        self.communication_version = communication_version
        self.connected = False
        self.tally = Tally()
        self.side_channels = SideChannels()
        # The reply to the hello, and the latest reply to a step.
        self.server = unity.UnityRLInitializationInputProto()
        self.last_reply = unity.UnityMessageProto()
        self._version = parse_version(communication_version) or ()
        self._has_action_spec = self._version >= CAPABILITIES["hybridActions"]
        self._behaviors: dict[str, _Behavior] = {}
        self._step: unity.UnityMessageProto | None = None
        self._link = Link(address, metadata, credentials, timeout)

    def __enter__(self) -> Self:
        if not self.connected:
            self.connect()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def seed(self) -> int:
        return self.server.seed

    @property
    def engine_settings(self) -> dict[EngineSetting, tuple[float, ...]]:
        return self.side_channels.engine_settings

    @property
    def environment_parameters(self) -> dict[str, float]:
        return self.side_channels.environment_parameters

    def report_statistic(self, name: str, value: float, aggregation: Aggregation = Aggregation.AVERAGE) -> None:
        """Travels with the next step."""
        self.side_channels.send(statistic_frame(Statistic(name, value, aggregation)))

    def connect(self, wait: float = 0) -> Self:
        """The hello and the second call. Unity tries once; `wait` gives a starting server that many seconds."""
        hello = _message(STATUS_OK)
        introduction = hello.unity_output.rl_initialization_output
        introduction.name = "AcademySingleton"
        introduction.communication_version = self.communication_version
        introduction.package_version = self.package_version
        for capability, since in CAPABILITIES.items():
            setattr(introduction.capabilities, capability, self._version >= since)
        try:
            first = self._link.handshake(hello, wait)
            second = self._link.handshake(_message(STATUS_OK))
            self._check_handshake(first, second)
            self.side_channels.receive(second.unity_input.rl_input.side_channel)
        except BaseException:
            self.vanish()
            raise
        self.server = first.unity_input.rl_initialization_input
        self.connected = True
        return self

    def subscribe(self, key: str, spec: ActionSpec) -> None:
        """`key` is "<behavior>?team=<n>". Every later step lists it, if only with no records."""
        if spec.continuous and spec.branches and not self._has_action_spec:
            raise ValueError(f"communication {self.communication_version} cannot describe {spec}")
        self._behaviors.setdefault(key, _Behavior(spec))

    def put_observations(self, key: str, record: unity.AgentInfoProto) -> None:
        """Queues a request for a decision or, if the record is `done`, the end of an episode."""
        behavior = self._behaviors[key]
        if self._step is None:
            self._step = _message(STATUS_OK)
        self._step.unity_output.rl_output.agentInfos[key].value.append(record)
        behavior.has_records = True
        behavior.actions.pop(record.id, None)
        if not record.done:
            behavior.waiting.append((record.id, record.action_mask[:]))

    def decide_batch(self) -> bool:
        """Sends what is queued, if anything, in one call. Returns whether the server reset the game instead."""
        step, self._step = self._step, None
        if step is None:
            return False
        if not self.connected:
            raise CallFailed("the player is not connected")
        try:
            self._complete(step)
            self.last_reply = self._link.call(step)
            return self._apply(self.last_reply)
        except BaseException:
            # Unity says no goodbye after a failure.
            self.vanish()
            raise

    def get_actions(self, key: str, agent_id: int) -> Actions:
        """The action in force: the latest one received since the agent's last record, otherwise zeros."""
        behavior = self._behaviors[key]
        return behavior.actions.get(agent_id) or _zeros(behavior.spec)

    def reconnect(self) -> None:
        """Carries on from a new port with no hello, as Unity does when its connection drops between calls."""
        self._link.reopen()

    def close(self) -> None:
        """Says goodbye. Unity ignores how that goes."""
        if self.connected:
            with contextlib.suppress(CallFailed):
                self._link.call(_message(STATUS_GOODBYE), GOODBYE_SECONDS)
        self.vanish()

    def vanish(self) -> None:
        """Drops the connection with no goodbye, as a crash does. From another thread, this fails a call in flight."""
        self.connected = False
        self._link.close()

    def _check_handshake(self, first: unity.UnityMessageProto, second: unity.UnityMessageProto) -> None:
        welcome = first.unity_input.rl_initialization_input
        needs = {
            "status 200 in both replies": first.header.status == second.header.status == STATUS_OK,
            "rl_initialization_input": first.unity_input.HasField("rl_initialization_input"),
            "a numeric communication_version": re.fullmatch(r"[0-9]+(\.[0-9]+){1,3}", welcome.communication_version),
            "capabilities": welcome.HasField("capabilities"),
            "rl_input in the second reply": second.unity_input.HasField("rl_input"),
        }
        for need, met in needs.items():
            if not met:
                raise Refused(f"Unity could not play with {self._link.address}: the handshake lacks {need}")

    def _complete(self, step: unity.UnityMessageProto) -> None:
        output = step.unity_output
        output.rl_output.side_channel = self.side_channels.take_outgoing()
        for key, behavior in self._behaviors.items():
            output.rl_output.agentInfos.get_or_create(key)
            if behavior.has_records and not behavior.introduced:
                output.rl_initialization_output.brain_parameters.append(self._brain_parameters(key, behavior.spec))
                behavior.introduced = True

    def _brain_parameters(self, key: str, spec: ActionSpec) -> unity.BrainParametersProto:
        brain = unity.BrainParametersProto(brain_name=key, is_training=True)
        if self._has_action_spec:
            brain.action_spec.num_continuous_actions = spec.continuous
            brain.action_spec.num_discrete_actions = len(spec.branches)
            brain.action_spec.discrete_branch_sizes.extend(spec.branches)
        if not (self._has_action_spec and self.server.capabilities.hybridActions):
            if spec.continuous and spec.branches:
                raise BadReply(f"Unity would throw: {key!r} has {spec}, and the server denied hybridActions")
            brain.vector_action_size_deprecated.extend([spec.continuous] if spec.continuous else spec.branches)
            brain.vector_action_space_type_deprecated = unity.continuous if spec.continuous else unity.discrete
        return brain

    def _apply(self, reply: unity.UnityMessageProto) -> bool:
        if reply.header.status != STATUS_OK:
            raise ToldToQuit(f"{self._link.address} ended the game with status {reply.header.status}")
        if not reply.unity_input.HasField("rl_input"):
            raise BadReply(
                "the reply has no rl_input, so Unity would keep its waiting agents and fail every later step"
            )
        answer = reply.unity_input.rl_input
        self.tally.steps += 1
        self.side_channels.receive(answer.side_channel)
        if answer.command == unity.QUIT:
            raise ToldToQuit(f"{self._link.address} ended the game with QUIT")
        reset = answer.command == unity.RESET
        self.tally.resets += reset
        for key in answer.agent_actions:
            if key not in self._behaviors or not self._behaviors[key].has_records:
                raise BadReply(f"Unity would throw: the reply names {key!r}, which has never sent a record")
        for key, behavior in self._behaviors.items():
            if not reset:
                self._hand_out(key, behavior, answer.agent_actions[key].value[:] if key in answer.agent_actions else [])
            behavior.waiting.clear()
        return reset

    def _hand_out(self, key: str, behavior: _Behavior, entries: list[unity.AgentActionProto]) -> None:
        waiting = behavior.waiting
        if 0 < len(entries) < len(waiting):
            raise BadReply(f"Unity would throw: {len(waiting)} agents of {key!r} got only {len(entries)} actions")
        self.tally.decisions += len(waiting)
        self.tally.surplus += max(len(entries) - len(waiting), 0)
        entries = entries or [unity.AgentActionProto()] * len(waiting)
        for (agent_id, mask), entry in zip(waiting, entries, strict=False):
            behavior.actions[agent_id] = actions = self._read(key, behavior.spec, entry)
            self._inspect(behavior.spec, actions, mask)

    def _read(self, key: str, spec: ActionSpec, entry: unity.AgentActionProto) -> Actions:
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
                f"Unity would throw: {key!r} has {spec}, "
                f"but got {len(continuous)} continuous and {len(discrete)} discrete actions"
            )
        self.tally.unanswered += 1
        zeros = _zeros(spec)
        return Actions(continuous or zeros.continuous, discrete or zeros.discrete)

    def _inspect(self, spec: ActionSpec, actions: Actions, mask: list[bool]) -> None:
        valid, masked, start = all(map(math.isfinite, actions.continuous)), False, 0
        for index, size in zip(actions.discrete, spec.branches, strict=True):
            if not 0 <= index < size:
                valid = False
            elif start + index < len(mask) and mask[start + index]:
                masked = True
            start += size
        self.tally.invalid += not valid
        self.tally.masked += masked


def _message(status: int) -> unity.UnityMessageProto:
    return unity.UnityMessageProto(header=unity.HeaderProto(status=status))


def _zeros(spec: ActionSpec) -> Actions:
    return Actions([0.0] * spec.continuous, [0] * len(spec.branches))
