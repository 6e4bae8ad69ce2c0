"""Short ways to say what a player sends."""

from pathlib import Path

import grpc
import numpy as np

from policy_broker_client.player.communicator import Communicator
from policy_broker_client.player.observations import buffer, float_image, vector
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity

EXCHANGE = "/communicator_objects.UnityToExternalProto/Exchange"
GOODBYE = unity.UnityMessageProto(header=unity.HeaderProto(status=400)).SerializeToString()


def observation(values):
    """Images go planar, as from the newest package."""
    if isinstance(values, unity.ObservationProto):
        return values
    values = np.asarray(values, np.float32)
    return {1: vector, 2: buffer, 3: lambda image: float_image(image, "4.1.0")}[values.ndim](values)


def record(agent, *sensors, forbidden=(), **fields):
    mask = list(map(bool, forbidden))
    return unity.AgentInfoProto(id=agent, observations=list(map(observation, sensors)), action_mask=mask, **fields)


def connect(broker, behaviors, **options):
    """A player that has subscribed `behaviors`, a dict of keys and action specs."""
    player = Communicator(broker.address, timeout=60, **{"package_version": "4.1.0"} | options).connect()
    for key, actions in behaviors.items():
        player.subscribe(key, actions)
    return player


def decide(player, key, *records):
    """One step. Returns the action of each record that is not done, as one flat list each."""
    for each in records:
        player.put_observations(key, each)
    player.decide_batch()
    actions = [player.get_actions(key, each.id) for each in records if not each.done]
    return [[*action.continuous, *action.discrete] for action in actions]


def hello_bytes(communication="1.5.0", package="4.1.0"):
    message = unity.UnityMessageProto(header=unity.HeaderProto(status=200))
    hello = message.unity_output.rl_initialization_output
    hello.communication_version, hello.package_version = communication, package
    return message.SerializeToString()


def step_bytes(records_by_key, actions_by_key=None, side_channel=b""):
    message = unity.UnityMessageProto(header=unity.HeaderProto(status=200))
    message.unity_output.rl_output.side_channel = side_channel
    for key, records in records_by_key.items():
        message.unity_output.rl_output.agentInfos[key].value.extend(records)
    for key, actions in (actions_by_key or {}).items():
        spec = unity.ActionSpecProto(num_continuous_actions=actions.continuous, discrete_branch_sizes=actions.branches)
        message.unity_output.rl_initialization_output.brain_parameters.add(brain_name=key, action_spec=spec)
    return message.SerializeToString()


def actions_in(reply, key):
    entries = unity.UnityMessageProto.FromString(reply).unity_input.rl_input.agent_actions[key].value
    return [[*entry.continuous_actions, *entry.discrete_actions] for entry in entries]


def raw_channel(address):
    return grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)])


def read_capture(path: Path):
    """The requests of a file that holds requests and replies in turn, each after its length."""
    data, messages = path.read_bytes(), []
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        messages.append(data[4:end])
        data = data[end:]
    return messages[::2]
