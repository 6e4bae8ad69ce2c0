"""The gRPC port: Unity's Exchange, the broker's own API, health and reflection."""

from time import monotonic

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from policy_broker.broker import Broker
from policy_broker.errors import MalformedRequestError
from policy_broker.sessions.conversation import Call
from policy_broker.transport.access import Tokens, server_credentials
from policy_broker.transport.api import API_SERVICE, add_api
from policy_broker.transport.gate import Gate
from policy_broker.transport.guard import Guard
from policy_broker_client.listener import UNITY_SERVICE, bind, unity_server
from policy_broker_client.wire.relayed import SEQUENCE_METADATA, SESSION_METADATA

# Beyond one for each player: for Act, health checks and hellos that will be refused.
_SPARE_THREADS = 256
# How long a stopping server waits for the next call of each player that has been calling.
_GATHER_SECONDS = 1.5
# gRPC closes its listener and sends GOAWAY on other threads, and does not say when. A reply must not overtake them.
_GOAWAY_SECONDS = 0.25
_FINISH_SECONDS = 10


class GrpcServer:
    """Listens from the start, and holds every call until `open`, so that a restart finds no player unanswered."""

    def __init__(self, broker: Broker, hosts: list[str], port: int) -> None:
        settings = broker.settings
        self._broker = broker
        self._gate = Gate()
        self._guard = Guard(Tokens(settings), self._gate, broker.metrics)
        self._health = health.HealthServicer()
        threads = settings.max_players + _SPARE_THREADS
        self._server = unity_server(self._exchange, threads, share_port=settings.workers > 1)
        add_api(self._server, broker, self._guard)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        services = [UNITY_SERVICE, API_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, self._server)
        self.set_healthy(False)
        bind(self._server, hosts, port, server_credentials(settings))
        self._server.start()

    def open(self) -> None:
        self._gate.open()

    def set_healthy(self, healthy: bool) -> None:
        status = health_pb2.HealthCheckResponse.SERVING if healthy else health_pb2.HealthCheckResponse.NOT_SERVING
        for service in ("", UNITY_SERVICE, API_SERVICE):
            self._health.set(service, status)

    def stop(self) -> None:
        """gRPC fails a call that crosses its GOAWAY, and Unity then quits. So each player is first caught in a call:
        it then reads the GOAWAY before its reply, and makes its next call on a new connection."""
        self._gate.close()
        earliest = monotonic() - _GATHER_SECONDS
        roster = self._broker.roster
        self._gate.wait_until_holding(
            lambda: (player.peer for player in roster.present() if player.last_heard > earliest), _GATHER_SECONDS
        )
        stopped = self._server.stop(_FINISH_SECONDS)
        stopped.wait(_GOAWAY_SECONDS)
        self._gate.open()
        stopped.wait()

    def _exchange(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        identity, metadata = self._guard(context)
        if secret := metadata.get(SESSION_METADATA):
            sequence = metadata.get(SEQUENCE_METADATA, "")
            if not (sequence.isdecimal() and len(sequence) < 20):
                self._guard.refuse(context, MalformedRequestError(f"{SEQUENCE_METADATA} must be a whole number"))
            call = Call(request, context.peer(), (identity, secret), int(sequence))
        else:
            call = Call(request, context.peer())
        (reply,) = self._broker.exchange((call,))
        if isinstance(reply, Exception):
            self._guard.refuse(context, reply)
        return reply
