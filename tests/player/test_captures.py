"""The communicator says what Unity's own said in a captured run, given the same records and replies."""

import struct

import pytest

from policy_broker_client.player.communicator import Communicator
from policy_broker_client.player.observations import vector
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire import side_channels as wire

SPECS = {"Ball?team=0": ActionSpec(continuous=2), "Grid?team=1": ActionSpec(branches=(3, 2))}


def read_capture(path):
    with path.open("rb") as file:
        while length := file.read(4):
            yield unity.UnityMessageProto.FromString(file.read(*struct.unpack("<i", length)))


def rebuilt(record):
    """The record with observations of our own making."""
    copy = unity.AgentInfoProto()
    copy.CopyFrom(record)
    copy.ClearField("observations")
    copy.observations.extend(vector(sensor.float_data.data, sensor.name) for sensor in record.observations)
    return copy


@pytest.mark.parametrize("version", ["2.0.1", "4.0.0"])
def test_every_request_equals_unitys(corpus, server, version):
    messages = list(read_capture(corpus / "captures" / f"package-{version}.bin"))
    requests, server.script = messages[::2], messages[1::2]
    with Communicator(server.address, package_version=version) as player:
        for key, spec in SPECS.items():
            player.subscribe(key, spec)
        for request in requests[2:-1]:
            output = request.unity_output.rl_output
            for key, records in output.agentInfos.items():
                for record in records.value:
                    player.put_observations(key, rebuilt(record))
            for _, payload in wire.read_frames(output.side_channel):
                statistic = wire.read_statistic(payload)
                player.report_statistic(statistic.key, statistic.value)
            player.decide_batch()
    assert len(requests) == 371
    assert server.requests == requests
    assert (player.tally.steps, player.tally.faults) == (368, 0)
