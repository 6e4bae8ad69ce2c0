"""What a player says of itself: versions in the handshake, then each behavior's key and actions."""

import re

from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2
from policy_broker_client.wire.limits import MAX_ACTIONS, MAX_BRANCHES, enforce

Version = tuple[int, ...]

COMMUNICATION_VERSION = "1.5.0"
STATUS_OK = 200
STATUS_GOODBYE = 400

_VERSION = re.compile(r"\d{1,9}(\.\d{1,9}){1,3}", re.ASCII)
_BEHAVIOR_KEY = re.compile(r"(.*)\?team=(-?\d{1,10})", re.ASCII | re.DOTALL)


def parse_version(text: str) -> Version | None:
    """Ignores a suffix such as `-exp.1`."""
    match = _VERSION.match(text)
    return tuple(map(int, match[0].split("."))) if match else None


def split_behavior_key(key: str) -> tuple[str, int]:
    """`Ball?team=1` gives the bare name and the team."""
    match = _BEHAVIOR_KEY.fullmatch(key)
    return (match[1], int(match[2])) if match else (key, 0)


def read_action_spec(brain: unity_pb2.BrainParametersProto) -> ActionSpec:
    """Raises ValueError for sizes that no action can satisfy."""
    continuous, branches = brain.action_spec.num_continuous_actions, brain.action_spec.discrete_branch_sizes
    if not continuous and not branches:
        sizes = brain.vector_action_size_deprecated
        if brain.vector_action_space_type_deprecated == unity_pb2.continuous:
            continuous = sizes[0] if sizes else 0
        else:
            branches = sizes
    enforce("action branches", len(branches), MAX_BRANCHES)
    enforce("actions of one agent", max(continuous, sum(branches)), MAX_ACTIONS)
    actions = ActionSpec(continuous, tuple(branches))
    if continuous < 0 or min(branches, default=0) < 0:
        raise ValueError(f"the behavior {brain.brain_name!r} declares {actions}")
    return actions
