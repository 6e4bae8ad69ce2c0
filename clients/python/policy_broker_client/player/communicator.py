"""Unity's side of the conversation, as its RpcCommunicator holds it.

Where Unity would quit, throw or be corrupted, this raises a PlayerError. What Unity lets pass in silence is
counted in `tally`, so that a test can insist on none of it.
"""

import contextlib
import re
from typing import Self

from policy_broker_client.connection import Metadata
from policy_broker_client.player.link import BadReply, CallFailed, Link, Refused, ToldToQuit
from policy_broker_client.player.observations import PACKAGE_VERSION
from policy_broker_client.player.remote_policy import Actions, RemotePolicy, Tally
from policy_broker_client.player.side_channel_manager import SideChannelManager
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire.actions import idle_behaviors
from policy_broker_client.wire.handshake import STATUS_GOODBYE, STATUS_OK, parse_version
from policy_broker_client.wire.side_channels import (
    Aggregation,
    EngineSetting,
    SeededSampler,
    Statistic,
    statistic_frame,
)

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
        package_version: str = PACKAGE_VERSION,
        communication_version: str = "1.5.0",
        metadata: Metadata = (),
        timeout: float | None = None,
    ) -> None:
        self.package_version = package_version
        self.communication_version = communication_version
        self.connected = False
        self.tally = Tally()
        self.side_channels = SideChannelManager()
        # The reply to the handshake, and the latest reply to a step.
        self.server = unity.UnityRLInitializationInputProto()
        self.last_reply = unity.UnityMessageProto()
        self._version = parse_version(communication_version) or ()
        self._has_action_spec = self._version >= CAPABILITIES["hybridActions"]
        self._behaviors: dict[str, RemotePolicy] = {}
        self._step: unity.UnityMessageProto | None = None
        self._statistics = bytearray()
        self._link = Link(address, metadata, timeout)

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
    def environment_parameters(self) -> dict[str, float | SeededSampler]:
        return self.side_channels.environment_parameters

    def unserved(self) -> list[str]:
        """The keys of the behaviors for which the broker has reported nothing but idle actions."""
        return [key for key, behavior in self._behaviors.items() if behavior.idled and not behavior.served]

    def report_statistic(self, name: str, value: float, aggregation: Aggregation = Aggregation.AVERAGE) -> None:
        """Travels with the next step."""
        self._statistics += statistic_frame(Statistic(name, value, aggregation))

    def connect(self, wait: float = 0) -> Self:
        """The handshake's two calls. Unity tries once; `wait` gives a starting server that many seconds."""
        request = _message(STATUS_OK)
        handshake = request.unity_output.rl_initialization_output
        handshake.name = "AcademySingleton"
        handshake.communication_version = self.communication_version
        handshake.package_version = self.package_version
        for capability, since in CAPABILITIES.items():
            setattr(handshake.capabilities, capability, self._version >= since)
        try:
            first = self._link.handshake(request, wait)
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
        self._behaviors.setdefault(key, RemotePolicy(key, spec, self.tally, has_action_spec=self._has_action_spec))

    def put_observations(self, key: str, record: unity.AgentInfoProto) -> None:
        """Queues a request for a decision or, if the record is `done`, the end of an episode."""
        self._behaviors[key].note(record)
        if self._step is None:
            self._step = _message(STATUS_OK)
        self._step.unity_output.rl_output.agentInfos[key].value.append(record)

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
        return self._behaviors[key].actions_of(agent_id)

    def reconnect(self) -> None:
        """Carries on from a new port with no handshake, as Unity does when its connection drops between calls."""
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
        server = first.unity_input.rl_initialization_input
        needs = {
            "status 200 in both replies": first.header.status == second.header.status == STATUS_OK,
            "rl_initialization_input": first.unity_input.HasField("rl_initialization_input"),
            "a numeric communication_version": re.fullmatch(r"[0-9]+(\.[0-9]+){1,3}", server.communication_version),
            "capabilities": server.HasField("capabilities"),
            "rl_input in the second reply": second.unity_input.HasField("rl_input"),
        }
        for need, met in needs.items():
            if not met:
                raise Refused(f"Unity could not play with {self._link.address}: the handshake lacks {need}")

    def _complete(self, step: unity.UnityMessageProto) -> None:
        output = step.unity_output
        output.rl_output.side_channel = bytes(self._statistics)
        self._statistics.clear()
        for key, behavior in self._behaviors.items():
            output.rl_output.agentInfos.get_or_create(key)
            if behavior.has_records and not behavior.has_sent_spec:
                output.rl_initialization_output.brain_parameters.append(self._brain_parameters(key, behavior.spec))
                behavior.has_sent_spec = True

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
        idle = idle_behaviors(reply.header.message)
        for key, behavior in self._behaviors.items():
            if key in idle:
                behavior.idled = True
            elif behavior.waiting:
                behavior.served = True
            if not reset:
                behavior.distribute(answer.agent_actions[key].value[:] if key in answer.agent_actions else [])
            behavior.waiting.clear()
        return reset


def _message(status: int) -> unity.UnityMessageProto:
    return unity.UnityMessageProto(header=unity.HeaderProto(status=status))
