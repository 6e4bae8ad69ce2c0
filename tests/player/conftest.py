import io
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf import proto

from policy_broker_client.player.observations import vector
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.stubs.communicator_objects import unity_pb2_grpc


class ScriptedServer(unity_pb2_grpc.UnityToExternalProtoServicer):
    """Gives the replies in `script` in turn, then zeros. A function in the script is called with the context."""

    def __init__(self):
        self.script, self.requests, self.peers, self.metadata = [], [], [], []
        self.server = grpc.server(ThreadPoolExecutor(4))
        unity_pb2_grpc.add_UnityToExternalProtoServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"

    @staticmethod
    def welcome(**changes):
        fields = {"seed": 7, "communication_version": "1.5.0", "capabilities": {"hybridActions": True}} | changes
        return unity.UnityMessageProto(header={"status": 200}, unity_input={"rl_initialization_input": fields})

    @staticmethod
    def reply(actions=None, **fields):
        lists = {key: {"value": entries} for key, entries in (actions or {}).items()}
        rl_input = unity.UnityRLInputProto(agent_actions=lists, **fields)
        return unity.UnityMessageProto(header={"status": 200}, unity_input={"rl_input": rl_input})

    def answer(self, request):
        entries = {}
        for key, records in request.unity_output.rl_output.agentInfos.items():
            entry = {"continuous_actions": [0, 0]} if key.startswith("Balance") else {"discrete_actions": [0]}
            entries[key] = [entry for record in records.value if not record.done]
        return self.reply(entries)

    def Exchange(self, request, context):
        self.requests.append(request)
        self.peers.append(context.peer())
        self.metadata.append(dict(context.invocation_metadata()))
        if self.script:
            answer = self.script.pop(0)
            return answer(context) if callable(answer) else answer
        is_handshake = request.unity_output.rl_initialization_output.name
        return self.welcome() if is_handshake else self.answer(request)


@pytest.fixture
def server():
    scripted = ScriptedServer()
    scripted.server.start()
    yield scripted
    scripted.server.stop(0).wait()


@pytest.fixture(scope="session")
def demo_bytes():
    """Builds a recording of one agent in the masked grid, laid out as Unity's DemonstrationWriter leaves it."""

    def delimited(message):
        output = io.BytesIO()
        proto.serialize_length_prefixed(message, output)
        return output.getvalue()

    def build(dones=(False, False, True, False), key="MaskedGrid?team=3", steps=None):
        count = len(dones) if steps is None else steps
        meta = unity.DemonstrationMetaProto(api_version=1, demonstration_name="Walk", number_steps=count)
        brain = unity.BrainParametersProto(brain_name=key, action_spec={"discrete_branch_sizes": [4]})
        infos = [{"id": 9, "done": done, "observations": [vector([1, 0, at, 0])]} for at, done in enumerate(dones)]
        pairs = [unity.AgentInfoActionPairProto(agent_info=info) for info in infos]
        return delimited(meta).ljust(33, b"\0") + b"".join(map(delimited, [brain, *pairs])) + meta.SerializeToString()

    return build
