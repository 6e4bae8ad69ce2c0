"""One player after its hello. Every step that parses and is within the limits is answered, whatever it holds."""

import threading
from collections.abc import Sequence
from time import monotonic
from typing import Any

from policy_broker.analytics.statistics import export_statistics
from policy_broker.errors import MalformedRequestError
from policy_broker.sessions.context import Context
from policy_broker.sessions.greeting import Greeting
from policy_broker.sessions.policy_session import PolicySession, Turn
from policy_broker_client import logs
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects.unity_pb2 import UnityRLInitializationOutputProto
from policy_broker_client.stubs.communicator_objects.views_pb2 import AgentRecord, Columns, Rows
from policy_broker_client.wire import limits
from policy_broker_client.wire.actions import step_reply
from policy_broker_client.wire.handshake import read_action_spec
from policy_broker_client.wire.limits import enforce
from policy_broker_client.wire.observations import Observed

# A turn is None where beginning it failed.
Step = list[tuple[PolicySession, Sequence[AgentRecord], Turn | None]]


class Player:
    def __init__(self, context: Context, number: int, greeting: Greeting, peer: str) -> None:
        self.number = number
        self.greeting = greeting
        self.peer = peer
        self.last_heard = monotonic()
        self.connected = True
        # Held from the start of a call to its reply. Unity makes one call at a time, but a relay's retry can overlap.
        self.lock = threading.Lock()
        # A relay's last call, kept so that a retry is not applied twice.
        self.sequence = 0
        self.last_reply = b""
        self.sessions: dict[str, PolicySession] = {}
        self._context = context
        self._actions: dict[str, ActionSpec] = {}
        self._steps = 0
        self._has_failed = False

    def begin(self, output: Rows.Output, request: bytes) -> Step:
        """Raises only before any state has changed."""
        if output.initialization:
            self._read_brains(output.initialization)
        step = output.step
        decoded = self._decode(step, request)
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
        entries = []
        for session, records, turn in step:
            try:
                entries.append(session.finish(turn) if turn else session.give_up(records))
            except Exception:
                self._log_failure()
                entries.append(session.give_up(records))
        return step_reply(entries)

    def close(self) -> None:
        for session in self.sessions.values():
            session.close()

    def status(self) -> dict[str, Any]:
        return {
            "player": self.number,
            "peer": self.peer,
            "connected": self.connected,
            "arrival": self.greeting.arrival,
            "package_version": self.greeting.package_text or None,
            "communication_version": self.greeting.communication_text or None,
            "steps": self._steps,
            "silent_seconds": round(monotonic() - self.last_heard, 1),
            "behaviors": [session.status() for session in self.sessions.copy().values()],
        }

    def _read_brains(self, initialization: bytes) -> None:
        for brain in UnityRLInitializationOutputProto.FromString(initialization).brain_parameters:
            self._admit(brain.brain_name, self._actions)
            try:
                self._actions[brain.brain_name] = read_action_spec(brain)
            except ValueError as error:
                raise MalformedRequestError(str(error)) from error

    def _decode(self, step: Rows.Step, request: bytes) -> list[tuple[PolicySession, list[AgentRecord], list[Observed]]]:
        behaviors = step.behaviors
        enforce("behaviors in a player", len(behaviors), limits.MAX_BEHAVIORS_PER_PLAYER)
        decoded = {}
        columns = None
        agents = floats = reply_bytes = 0
        for index, behavior in enumerate(behaviors):
            listed = behavior.agents.records
            if not listed:
                continue
            agents += len(listed)
            enforce("agent records in a step", agents, limits.MAX_AGENTS_PER_STEP)
            records, key = listed[:], behavior.key
            if key in decoded:
                raise MalformedRequestError(f"the behavior {key!r} is listed twice in one step")
            session = self.sessions.get(key) or self._open(key)
            if session.decoder.expects_floats:
                columns = columns or Columns.FromString(request).output.step.behaviors
                observed = session.decoder.decode(records, columns[index].agents.records.observations)
            else:
                observed = session.decoder.decode(records)
            for group in observed:
                floats += group.layout.width * len(group.rows)
            enforce("decoded floats in a step", floats, limits.MAX_DECODED_FLOATS_PER_STEP)
            reply_bytes += session.reply_size(len(records))
            decoded[key] = session, records, observed
        if reply_bytes > limits.MAX_REPLY_BYTES:  # so far, records that are done were counted too
            sizes = [s.reply_size(sum(not record.done for record in records)) for s, records, _ in decoded.values()]
            enforce("bytes of actions in a reply", sum(sizes), limits.MAX_REPLY_BYTES)
        return list(decoded.values())

    def _open(self, key: str) -> PolicySession:
        self._admit(key, self.sessions)
        self.sessions[key] = PolicySession(self._context, self.number, self.greeting, key, self._actions.get(key))
        return self.sessions[key]

    @staticmethod
    def _admit(key: str, known: dict[str, Any]) -> None:
        enforce("characters in a behavior name", len(key), limits.MAX_BEHAVIOR_NAME_LENGTH)
        enforce("behaviors in a player", len(known) + (key not in known), limits.MAX_BEHAVIORS_PER_PLAYER)

    def _log_failure(self) -> None:
        if not self._has_failed:
            self._has_failed = True
            logs.exception("step_failed", player=self.number)
