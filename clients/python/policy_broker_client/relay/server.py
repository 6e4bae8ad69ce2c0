"""The relay's own port, and its table of local players. A connection is a player here too."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import monotonic
from typing import NoReturn

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2_grpc

from policy_broker_client import logs
from policy_broker_client.addresses import free_port, join_address, listening_hosts, open_peers
from policy_broker_client.connection import is_local
from policy_broker_client.errors import UserError
from policy_broker_client.listener import MAX_DETAIL_LENGTH, bind, unity_server
from policy_broker_client.relay.brokers import BrokerFailure, Brokers
from policy_broker_client.relay.specs import Specs, is_plain_step
from policy_broker_client.relay.uplink import Uplink
from policy_broker_client.stubs.communicator_objects.views_pb2 import Rows
from policy_broker_client.wire.actions import step_reply
from policy_broker_client.wire.field_count import count_fields
from policy_broker_client.wire.handshake import STATUS_GOODBYE, STATUS_OK
from policy_broker_client.wire.limits import LimitError, enforce

MAX_PLAYERS = 1024
# Unity has no heartbeat. After this much silence, see whether its connection is still open.
SWEEP_SECONDS = 1.0
_SPARE_THREADS = 32
_FINISH_SECONDS = 2


class Relay:
    def __init__(self, brokers: Brokers, wait: float, max_players: int = MAX_PLAYERS) -> None:
        self._brokers = brokers
        self._wait = wait
        self._max_players = max_players
        self._players: dict[str, Uplink] = {}
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    @contextmanager
    def serving(self, port: int) -> Iterator[int]:
        """Yields the port. Only loopback is served, since whoever calls is lent the token."""
        hosts = listening_hosts("localhost")
        port = free_port(hosts, port, "--port")
        for address in self._brokers.addresses:
            if is_local(address) and int(address.rpartition(":")[2]) == port:
                raise UserError(f"--to {address} is the relay itself. Give the broker's address, or another --port")
        server = unity_server(self._exchange, self._max_players + _SPARE_THREADS)
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
        bind(server, hosts, port)
        server.start()
        sweeper = threading.Thread(target=self._sweep, name="sweep")
        sweeper.start()
        logs.info("ready", address=join_address(hosts[0], port), brokers=",".join(self._brokers.addresses))
        try:
            yield port
        finally:
            self._stopping.set()
            for player in self._players.copy().values():
                player.stop_holding()
            server.stop(_FINISH_SECONDS).wait()
            sweeper.join()
            self._release(self._players.copy(), "shutdown")
        logs.info("stopped")

    def _exchange(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        peer = context.peer()
        try:
            if (player := self._players.get(peer)) and is_plain_step(request):
                return player.step(request)
            return self._converse(request, peer)
        except BrokerFailure as error:
            self._refuse(context, error.code, str(error))
        except LimitError as error:
            self._refuse(context, grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except (DecodeError, ValueError) as error:
            self._refuse(context, grpc.StatusCode.INVALID_ARGUMENT, f"the request is not one that Unity sends: {error}")

    def _refuse(self, context: grpc.ServicerContext, code: grpc.StatusCode, detail: str) -> NoReturn:
        """Unity never calls again after a refusal."""
        self._leave(context.peer(), "refused")
        logs.warning("call_refused", peer=context.peer(), detail=detail[:MAX_DETAIL_LENGTH])
        context.abort(code, f"policy-broker relay: {detail[:MAX_DETAIL_LENGTH]}")

    def _converse(self, request: bytes, peer: str) -> bytes:
        count_fields(request)
        message = Rows.FromString(request)
        status, output = message.header.status, message.output
        if status == STATUS_GOODBYE:
            self._leave(peer, "goodbye")
            return step_reply()
        if status != STATUS_OK:
            raise ValueError(f"its status is {status}")
        if output.HasField("initialization") and not output.HasField("step"):
            return self._join(peer, request).greet(request)
        player = self._players.get(peer) or self._join(peer, None)
        if not output.HasField("step"):
            return player.set_up(request)
        player.specs.learn(output.initialization)
        return player.step(request)

    def _join(self, peer: str, hello: bytes | None) -> Uplink:
        self._leave(peer, "replaced")
        with self._lock:
            enforce("players on one relay", len(self._players) + 1, self._max_players)
            player = self._players[peer] = Uplink(next(self._numbers), Specs(hello), self._brokers, self._wait)
        logs.info("player_joined", player=player.number, peer=peer, arrival="hello" if hello else "reconnect")
        return player

    def _leave(self, peer: str, reason: str) -> None:
        if player := self._players.pop(peer, None):
            player.close()
            logs.info("player_left", player=player.number, reason=reason)

    def _release(self, peers: Iterable[str], reason: str) -> None:
        with ThreadPoolExecutor(self._max_players, "goodbye") as pool:  # each may wait on a dead broker
            for peer in peers:
                pool.submit(self._leave, peer, reason)

    def _sweep(self) -> None:
        while not self._stopping.wait(SWEEP_SECONDS):
            earliest = monotonic() - SWEEP_SECONDS
            silent = {peer for peer, player in self._players.copy().items() if player.last_heard < earliest}
            try:
                self._release(silent and silent - open_peers(), "vanished")
            except Exception:
                logs.exception("chore_failed", chore="players")
