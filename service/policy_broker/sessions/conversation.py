"""Unity's conversation, free of any network: hello, a second call, steps, goodbye.

- A player is refused only at its hello, or for a step that does not parse or is past a limit.
- A hello always starts afresh. A step from a stranger is served too: the player has reconnected.
- A relay's repeated call gets the same reply and changes nothing.
"""

from collections.abc import Hashable, Sequence
from time import monotonic, perf_counter
from typing import NamedTuple

from google.protobuf.message import DecodeError

from policy_broker.config.environment_parameters import EnvironmentParameters
from policy_broker.errors import MalformedRequestError, RefusalError, UnknownSessionError
from policy_broker.protocol.handshake import Handshake, handshake_reply, read_handshake, setup_reply
from policy_broker.sessions.context import Context
from policy_broker.sessions.player import Player, Step
from policy_broker.sessions.roster import Roster
from policy_broker.telemetry.training_events import environment_event
from policy_broker_client.stubs.communicator_objects.unity_pb2 import UnityRLInitializationOutputProto
from policy_broker_client.stubs.communicator_objects.views_pb2 import Rows
from policy_broker_client.wire.actions import step_reply
from policy_broker_client.wire.field_count import count_fields
from policy_broker_client.wire.handshake import STATUS_GOODBYE, STATUS_OK
from policy_broker_client.wire.limits import LimitError

# Keeps the seeds of one worker's players apart from another's.
_SEEDS_PER_WORKER = 1_000_003


class Call(NamedTuple):
    request: bytes
    # The caller's address and port.
    peer: str
    # From a relay: what names its player, and the number of this call.
    session: Hashable | None = None
    sequence: int = 0


class _Pending(NamedTuple):
    call: Call
    player: Player
    step: Step


class Conversations:
    def __init__(self, context: Context, roster: Roster, parameters: EnvironmentParameters, worker: int) -> None:
        self.torch_version = ""
        self._context = context
        self._roster = roster
        seed = context.settings.seed
        self._seed = context.random.getrandbits(31) if seed is None else seed
        self._first_player = worker * _SEEDS_PER_WORKER
        self._parameters = parameters
        self._observe_decode = context.analytics.metrics.stage("decode")
        self._observe_total = context.analytics.metrics.stage("total")

    def exchange(self, calls: Sequence[Call]) -> list[bytes | Exception]:
        """Answers calls from different players, batching their agents. A call that fails leaves the others alone."""
        started = perf_counter()
        begun: list[bytes | Exception | _Pending] = []
        for call in calls:
            try:
                begun.append(self._begin(call))
            except DecodeError:
                begun.append(MalformedRequestError("the request is not a UnityMessageProto"))
            except (LimitError, RefusalError) as refusal:
                # A traceback would tie the request into a cycle, and the collector does not run for bytes.
                refusal.__traceback__ = refusal.__cause__ = refusal.__context__ = None
                begun.append(refusal)
            except Exception as error:
                begun.append(error)
        return [self._finish(each, started) if isinstance(each, _Pending) else each for each in begun]

    def _begin(self, call: Call) -> bytes | _Pending:
        started = perf_counter()
        count_fields(call.request)
        message = Rows.FromString(call.request)
        status, output, key = message.header.status, message.output, call.session or call.peer
        if status == STATUS_GOODBYE:
            self._roster.leave(key, "goodbye")
            return step_reply()
        if status != STATUS_OK:
            raise MalformedRequestError(f"the header's status is {status}, where Unity sends 200 or 400")
        is_step = output.HasField("step")
        if not is_step and output.HasField("initialization"):
            return self._handshake(call, key, output.initialization)

        player = self._roster.get(key) or self._adopt(call)
        player.lock.acquire()
        pending = None
        try:
            player.last_heard, player.peer, player.connected = monotonic(), call.peer, True
            if call.session and call.sequence != player.sequence + 1:
                return self._repeat(call, player)
            if not is_step:
                frames = self._parameters.frames(self._seed, self._first_player + player.number)
                player.sequence, player.last_reply = call.sequence, setup_reply(self._context.settings, frames)
                return player.last_reply
            pending = _Pending(call, player, player.begin(output, call.request))
            self._observe_decode(perf_counter() - started)
            return pending
        finally:
            if pending is None:
                player.lock.release()

    def _finish(self, pending: _Pending, started: float) -> bytes:
        call, player, step = pending
        try:
            reply = player.finish(step)
            if call.session:
                player.sequence, player.last_reply = call.sequence, reply
        finally:
            player.lock.release()
        self._observe_total(perf_counter() - started)
        return reply

    def _handshake(self, call: Call, key: Hashable, request: bytes) -> bytes:
        handshake = read_handshake(UnityRLInitializationOutputProto.FromString(request), resumed=call.sequence > 0)
        player = self._roster.join(key, handshake, call.peer)
        settings = self._context.settings
        if not handshake.mid_run:
            event = environment_event(
                settings, self._parameters.values(), self.torch_version, len(self._roster.present())
            )
            versions = handshake.package_text, handshake.communication_text
            self._context.analytics.environment_initialized(event, "broker", *versions)
        player.sequence = call.sequence
        player.last_reply = handshake_reply(settings, (self._seed + self._first_player + player.number - 1) % 2**31)
        return player.last_reply

    def _adopt(self, call: Call) -> Player:
        if call.session:
            raise UnknownSessionError("unknown session: repeat the hello")
        return self._roster.join(call.peer, Handshake("reconnect"), call.peer)

    def _repeat(self, call: Call, player: Player) -> bytes:
        if call.sequence != player.sequence:
            raise UnknownSessionError(f"call {call.sequence} does not follow call {player.sequence}: repeat the hello")
        self._context.analytics.metrics.retries.inc()
        return player.last_reply
