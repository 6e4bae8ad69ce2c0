"""What a relay must know of a player: enough to introduce it to another broker, and to idle its agents."""

import re

from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2
from policy_broker_client.stubs.communicator_objects.views_pb2 import Rows
from policy_broker_client.wire import limits
from policy_broker_client.wire.actions import ActionEncoder, idle_actions, step_reply
from policy_broker_client.wire.field_count import count_fields
from policy_broker_client.wire.handshake import STATUS_OK, parse_version, read_action_spec
from policy_broker_client.wire.limits import enforce

MAX_HELLO_BYTES = 2**16
_BLANK_HELLO = unity_pb2.UnityMessageProto(
    header=unity_pb2.HeaderProto(status=STATUS_OK),
    unity_output=unity_pb2.UnityOutputProto(rl_initialization_output=unity_pb2.UnityRLInitializationOutputProto()),
).SerializeToString()
# Status 200, the start of `unity_output`, and the start of its `rl_output`, whose length is captured.
_STEP_START = re.compile(rb"\x0a\x03\x08\xc8\x01\x12[\x80-\xff]{0,4}[\0-\x7f]\x0a([\x80-\xff]{0,4}[\0-\x7f])")


def is_plain_step(request: bytes) -> bool:
    """True if the request holds `rl_output` and nothing more, as nearly all do. Reads only its first bytes."""
    start = _STEP_START.match(request)
    if not start:
        return False
    length = 0
    for byte in reversed(start[1]):
        length = length << 7 | byte & 0x7F
    return start.end() + length == len(request)


class Specs:
    def __init__(self, hello: bytes | None) -> None:
        """A player that reconnected in mid-run has no hello."""
        self.hello = hello or _BLANK_HELLO
        self._actions: dict[str, ActionSpec] = {}
        self._communication = None
        if hello:
            enforce("bytes in a hello", len(hello), MAX_HELLO_BYTES)
            introduction = unity_pb2.UnityMessageProto.FromString(hello).unity_output.rl_initialization_output
            self._communication = parse_version(introduction.communication_version)

    def learn(self, initialization: bytes) -> None:
        for brain in unity_pb2.UnityRLInitializationOutputProto.FromString(initialization).brain_parameters:
            key = brain.brain_name
            enforce("characters in a behavior name", len(key), limits.MAX_BEHAVIOR_NAME_LENGTH)
            known = len(self._actions) + (key not in self._actions)
            enforce("behaviors in a player", known, limits.MAX_BEHAVIORS_PER_PLAYER)
            self._actions[key] = read_action_spec(brain)

    def with_brains(self, request: bytes) -> bytes:
        """Protobuf merges two messages that stand end to end, so the step itself is not parsed."""
        addition = unity_pb2.UnityMessageProto()
        for key, actions in self._actions.items():
            spec = addition.unity_output.rl_initialization_output.brain_parameters.add(brain_name=key).action_spec
            spec.num_continuous_actions, spec.num_discrete_actions = actions.continuous, len(actions.branches)
            spec.discrete_branch_sizes.extend(actions.branches)
        return request + addition.SerializeToString()

    def idle_reply(self, request: bytes) -> bytes:
        """A behavior of unknown actions is left out, and Unity gives its agents zeros."""
        count_fields(request)
        entries = []
        size = 0
        for behavior in Rows.FromString(request).output.step.behaviors:
            masks = [record.action_mask for record in behavior.agents.records if not record.done]
            if masks and (actions := self._actions.get(behavior.key)):
                encoder = ActionEncoder(behavior.key, actions, self._communication)
                size += encoder.size(len(masks))
                enforce("bytes of actions in a reply", size, limits.MAX_REPLY_BYTES)
                entries.append(encoder.encode(*idle_actions(actions, masks)))
        return step_reply(entries)
