"""One player's conversation with whichever broker will have it. wire/relayed.py describes the protocol.

- A call goes to the broker that answered the last one. If that fails, the call is held and tried again.
- Past the wait there is an outage: steps get idle actions at once, while a thread looks for a broker.
- Only an answered step ends an outage. Until then a step is tried once, and only after a broker has taken the hello.
"""

import itertools
import secrets
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from time import monotonic

import grpc

from policy_broker_client import logs
from policy_broker_client.connection import Metadata
from policy_broker_client.relay.brokers import BrokerFailure, Brokers, Connection
from policy_broker_client.relay.specs import Specs
from policy_broker_client.stubs.communicator_objects.unity_pb2 import HeaderProto, UnityMessageProto
from policy_broker_client.wire.handshake import STATUS_GOODBYE
from policy_broker_client.wire.relayed import SEQUENCE_METADATA, SESSION_METADATA

# However little is left of the wait, a try gets this long.
SHORTEST_TRY_SECONDS = 1.0
# A broker that is starting holds a hello until its models are loaded.
SHORTEST_HELLO_SECONDS = 10.0
GOODBYE_SECONDS = 1.0
REMINDER_SECONDS = 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5

_GOODBYE = UnityMessageProto(header=HeaderProto(status=STATUS_GOODBYE)).SerializeToString()


class Uplink:
    """Takes one call at a time, as Unity makes them. Only `stop_holding` and `close` may come from another thread."""

    def __init__(self, number: int, specs: Specs, brokers: Brokers, wait: float) -> None:
        self.number = number
        self.specs = specs
        self.last_heard = monotonic()
        self._brokers = brokers
        self._wait = wait
        self._addresses = deque(brokers.order())
        self._connection: Connection | None = None
        self._secret = secrets.token_urlsafe(24)
        # As after a handshake, for a player that arrives with none.
        self._sequence = 1
        self._owes_brains = False
        self._problem = ""
        # While this thread lives, the connection and the sequence are its own.
        self._search: threading.Thread | None = None
        self._idle_steps = 0
        self._next_reminder = 0.0
        self._closed = threading.Event()
        self._connecting = threading.Lock()

    def greet(self, hello: bytes) -> bytes:
        """Tries each broker once, since a refused game still plays, with its own model. Raises BrokerFailure."""
        self._sequence = 0
        failures = []
        for _ in range(len(self._addresses)):
            try:
                return self._call(hello, 0, max(self._wait, SHORTEST_HELLO_SECONDS))
            except BrokerFailure as failure:
                failures.append(failure)
                self._move_on()
        failures.sort(key=lambda failure: failure.code is grpc.StatusCode.UNAVAILABLE)
        raise BrokerFailure("; ".join(map(str, failures)), failures[0].code)

    def set_up(self, request: bytes) -> bytes:
        """Unity's second call, which can still be refused. Raises BrokerFailure."""
        self._sequence += 1
        return self._hold(request)

    def step(self, request: bytes) -> bytes:
        """Raises BrokerFailure only for a step that no broker would take."""
        self.last_heard = monotonic()
        if self._search and self._search.is_alive():
            return self._idle(request)
        self._sequence += 1
        try:
            reply = self._hold(request)
        except BrokerFailure as failure:
            if failure.code is grpc.StatusCode.INVALID_ARGUMENT:
                raise
            # A broker that takes hellos and sits on steps would otherwise keep the game frozen.
            rest = 4 * (monotonic() - self.last_heard) if self._search else 0
            self._search = threading.Thread(target=self._find_broker, args=(rest,), name="search", daemon=True)
            self._search.start()
            return self._idle(request)
        self._owes_brains = False
        if self._search:
            logs.warning("broker_back", player=self.number, broker=self.address, idle_steps=self._idle_steps)
            self._search, self._idle_steps, self._next_reminder = None, 0, 0.0
        return reply

    def stop_holding(self) -> None:
        """No new connection is made, so a held call gets idle actions."""
        self._closed.set()

    def close(self) -> None:
        """Says goodbye, so that the broker need not wait for the player to return."""
        with self._connecting:
            self._closed.set()
            connection, self._connection = self._connection, None
        if connection:
            with suppress(BrokerFailure):
                connection.call(_GOODBYE, self._metadata(self._sequence + 1), GOODBYE_SECONDS)
            connection.close()

    @property
    def address(self) -> str:
        return self._addresses[0]

    def _hold(self, request: bytes) -> bytes:
        started = monotonic()
        pauses = self._pauses()
        for tries in itertools.count():
            # At most half the wait, so that a broker that is alive and stuck leaves time for another.
            timeout = max(min(self._wait / 2, started + self._wait - monotonic()), SHORTEST_TRY_SECONDS)
            try:
                reply = self._deliver(request, timeout)
                break
            except BrokerFailure as failure:
                if failure.code is grpc.StatusCode.INVALID_ARGUMENT:
                    raise
                self._problem = str(failure)
                if not tries and not self._search:
                    logs.warning("broker_lost", player=self.number, cause=self._problem)
                if tries or failure.code is grpc.StatusCode.DEADLINE_EXCEEDED:
                    self._move_on()
                else:  # the same broker once more, since it has the agents' memory
                    self._hang_up()
                pause = next(pauses)
                if self._search or monotonic() + pause >= started + self._wait or self._closed.wait(pause):
                    raise
        if tries:
            logs.info("reconnected", player=self.number, broker=self.address, held=round(monotonic() - started, 3))
        return reply

    def _deliver(self, request: bytes, timeout: float) -> bytes:
        deadline = monotonic() + timeout
        try:
            return self._call(self._complete(request), self._sequence, timeout)
        except BrokerFailure as failure:
            if failure.code is not grpc.StatusCode.FAILED_PRECONDITION:
                raise
        self._resume(self._sequence - 1, deadline - monotonic())
        return self._call(self._complete(request), self._sequence, deadline - monotonic())

    def _complete(self, request: bytes) -> bytes:
        return self.specs.with_brains(request) if self._owes_brains else request

    def _resume(self, sequence: int, timeout: float) -> None:
        self._owes_brains = True
        self._call(self.specs.hello, sequence, timeout)
        logs.info("resumed", player=self.number, broker=self.address)

    def _find_broker(self, rest: float) -> None:
        # The jump keeps a broker that still knows the player from going on with memory that has missed steps.
        self._sequence += 1
        self._closed.wait(rest)
        while not self._closed.wait(_LONGEST_PAUSE_SECONDS / len(self._addresses)):
            try:
                self._resume(self._sequence, SHORTEST_HELLO_SECONDS)
                return
            except BrokerFailure as failure:
                self._problem = str(failure)
                self._move_on()

    def _idle(self, request: bytes) -> bytes:
        self._idle_steps += 1
        if monotonic() >= self._next_reminder:
            self._next_reminder = monotonic() + REMINDER_SECONDS
            logs.warning("idle_actions", player=self.number, idle_steps=self._idle_steps, cause=self._problem)
        return self.specs.idle_reply(request)

    def _pauses(self) -> Iterator[float]:
        """None until every broker has been tried, and then longer after each round."""
        yield 0
        pause = _FIRST_PAUSE_SECONDS
        while True:
            yield from [0] * (len(self._addresses) - 1)
            yield pause
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _call(self, request: bytes, sequence: int, timeout: float) -> bytes:
        return (self._connection or self._connect()).call(request, self._metadata(sequence), timeout)

    def _metadata(self, sequence: int) -> Metadata:
        return (SESSION_METADATA, self._secret), (SEQUENCE_METADATA, str(sequence))

    def _connect(self) -> Connection:
        """Always a new channel: it has no back-off to sit out, and looks the name up again."""
        with self._connecting:
            if self._closed.is_set():
                raise BrokerFailure("the relay is letting this player go")
            self._connection = self._brokers.connect(self.address)
            return self._connection

    def _hang_up(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _move_on(self) -> None:
        self._hang_up()
        self._addresses.rotate(-1)
