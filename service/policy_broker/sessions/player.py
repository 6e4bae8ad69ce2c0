"""One player after its hello. Every step that parses and is within the limits is answered, whatever it holds."""

import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

from policy_broker.errors import MalformedRequestError
from policy_broker.protocol.decoding import Observed, StepLoad
from policy_broker.protocol.handshake import Handshake
from policy_broker.sessions.context import Context
from policy_broker.sessions.policy_session import PolicySession, Turn
from policy_broker.telemetry.statistics import export_statistics
from policy_broker_client import logs
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects.unity_pb2 import UnityRLInitializationOutputProto
from policy_broker_client.stubs.communicator_objects.views_pb2 import AgentRecord, Columns, Rows
from policy_broker_client.wire import limits
from policy_broker_client.wire.actions import mark_idle, step_reply
from policy_broker_client.wire.handshake import read_action_spec
from policy_broker_client.wire.limits import enforce

# A turn is None where beginning it failed.
Step = list[tuple[PolicySession, Sequence[AgentRecord], Turn | None]]
_Decoded = list[tuple[PolicySession, list[AgentRecord], list[Observed]]]


class Player:
    def __init__(self, context: Context, number: int, handshake: Handshake, peer: str) -> None:
        self.number = number
        self.handshake = handshake
        self.peer = peer
        self.last_heard = monotonic()
        self.connected = True
        # When a sweep last found its connection.
        self.seen_open = self.last_heard
        # Held from the start of a call to its reply. Unity makes one call at a time, but a relay's retry can overlap.
        self.lock = threading.Lock()
        # A relay's last call, kept so that a retry is not applied twice.
        self.sequence = 0
        self.last_reply = b""
        # These two are replaced and never changed, so that a refused step can put them back.
        self.sessions: dict[str, PolicySession] = {}
        self._actions: dict[str, ActionSpec] = {}
        self._context = context
        self._steps = 0
        self._has_failed = False

    def begin(self, output: Rows.Output, request: bytes) -> Step:
        """If it raises, the player is as it was."""
        step, actions, sessions = output.step, self._actions, self.sessions
        try:
            if output.initialization:
                self._read_brains(output.initialization)
            decoded = self._decode(step, request)
        except Exception:
            for key in self.sessions.keys() - sessions.keys():
                self.sessions[key].close()
            self._actions, self.sessions = actions, sessions
            raise
        self._steps += 1
        if step.side_channel:
            export_statistics(step.side_channel, self._context.analytics.metrics)
        turns: Step = []
        for session, records, observed in decoded:
            try:
                turns.append((session, records, session.begin(records, observed)))
            except Exception:
                self._log_failure()
                turns.append((session, records, None))
        return turns

    def finish(self, step: Step) -> bytes:
        entries, idle = [], []
        for session, records, turn in step:
            try:
                entries.append(session.finish(turn) if turn else session.give_up(records))
                if not turn or (turn.idle and len(turn.idle) == len(turn.agents)):
                    idle.append(session.key)
            except Exception:
                self._log_failure()
                entries.append(session.give_up(records))
                idle.append(session.key)
        return mark_idle(step_reply(entries), idle) if idle else step_reply(entries)

    def close(self) -> None:
        for session in self.sessions.values():
            session.close()

    def status(self) -> dict[str, Any]:
        return {
            "player": self.number,
            "peer": logs.plain_peer(self.peer),
            "connected": self.connected,
            "arrival": self.handshake.arrival,
            "package_version": self.handshake.package_text or None,
            "communication_version": self.handshake.communication_text or None,
            "steps": self._steps,
            "silent_seconds": round(monotonic() - self.last_heard, 1),
            "behaviors": [session.status() for session in self.sessions.values()],
        }

    def _read_brains(self, initialization: bytes) -> None:
        brains = UnityRLInitializationOutputProto.FromString(initialization).brain_parameters
        enforce("behaviors in a player", len(brains), limits.MAX_BEHAVIORS_PER_PLAYER)
        for brain in brains:
            self._admit(brain.brain_name, self._actions)
            try:
                self._actions = self._actions | {brain.brain_name: read_action_spec(brain)}
            except ValueError as error:
                raise MalformedRequestError(str(error)) from error

    def _decode(self, step: Rows.Step, request: bytes) -> _Decoded:
        """Nothing is decoded until the whole step is known to be within the limits."""
        behaviors = step.behaviors
        enforce("behaviors in a player", len(behaviors), limits.MAX_BEHAVIORS_PER_PLAYER)
        prepared, load = {}, StepLoad()
        columns = None
        agents = reply_bytes = 0
        for index, behavior in enumerate(behaviors):
            listed = behavior.agents.records
            if not listed:
                continue
            agents += len(listed)
            enforce("agent records in a step", agents, limits.MAX_AGENTS_PER_STEP)
            records, key = listed[:], behavior.key
            if key in prepared:
                raise MalformedRequestError(f"the behavior {key!r} is listed twice in one step")
            session = self.sessions.get(key) or self._open(key)
            own_columns = None
            if session.decoder.wants_columns:
                columns = columns or Columns.FromString(request).output.step.behaviors
                own_columns = columns[index].agents.records.observations
            reply_bytes += session.reply_size(len(records))
            prepared[key] = session, records, session.decoder.prepare(records, own_columns, load)
        if reply_bytes > limits.MAX_REPLY_BYTES:  # so far, records that are done were counted too
            sizes = [s.reply_size(sum(not record.done for record in records)) for s, records, _ in prepared.values()]
            enforce("bytes of actions in a reply", sum(sizes), limits.MAX_REPLY_BYTES)
        return [(session, records, decode()) for session, records, decode in prepared.values()]

    def _open(self, key: str) -> PolicySession:
        self._admit(key, self.sessions)
        session = PolicySession(self._context, self.number, self.handshake, key, self._actions.get(key))
        self.sessions = self.sessions | {key: session}
        return session

    @staticmethod
    def _admit(key: str, known: dict[str, Any]) -> None:
        enforce("characters in a behavior name", len(key), limits.MAX_BEHAVIOR_NAME_LENGTH)
        enforce("behaviors in a player", len(known) + (key not in known), limits.MAX_BEHAVIORS_PER_PLAYER)

    def _log_failure(self) -> None:
        if not self._has_failed:
            self._has_failed = True
            logs.exception("step_failed", player=self.number)
