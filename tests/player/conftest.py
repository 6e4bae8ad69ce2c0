from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.stubs.communicator_objects import unity_pb2_grpc


class ScriptedServer(unity_pb2_grpc.UnityToExternalProtoServicer):
    """Gives the replies in `script` in turn, then empty ones. A function in the script is called with the context."""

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

    def Exchange(self, request, context):
        self.requests.append(request)
        self.peers.append(context.peer())
        self.metadata.append(dict(context.invocation_metadata()))
        if self.script:
            answer = self.script.pop(0)
            return answer(context) if callable(answer) else answer
        is_hello = request.unity_output.rl_initialization_output.name
        return self.welcome() if is_hello else self.reply()


@pytest.fixture
def server():
    scripted = ScriptedServer()
    scripted.server.start()
    yield scripted
    scripted.server.stop(0).wait()
