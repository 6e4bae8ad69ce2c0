"""One behavior of one player. Every agent that asks gets an action: its model's, or the counted idle one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from policy_broker.inference.batch import Batch, Decisions, Fault
from policy_broker.inference.batcher import Job
from policy_broker.protocol.decoding import ObservationDecoder, Observed
from policy_broker.protocol.handshake import Handshake
from policy_broker.sessions.agents import Agent, Agents
from policy_broker.sessions.context import Context
from policy_broker.sessions.lanes import Engine, Lane, Route, Router
from policy_broker.sessions.turn import Acted, Answer
from policy_broker.telemetry.session_report import Fallback, SessionReport
from policy_broker_client import logs
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects.views_pb2 import AgentRecord
from policy_broker_client.wire.actions import ActionEncoder, idle_actions, read_masks
from policy_broker_client.wire.handshake import split_behavior_key

_FAULTS = {fault: Fallback[fault.name] for fault in Fault}


@dataclass(slots=True)
class _Run:
    """The agents of one turn that one model acts for."""

    engine: Engine
    places: Sequence[int]
    agents: list[Agent]
    job: Job


@dataclass(slots=True)
class Turn:
    records: Sequence[AgentRecord]
    observed: list[Observed]
    live: Sequence[int]
    agents: list[Agent]
    runs: list[_Run] = field(default_factory=list)
    idle: set[int] = field(default_factory=set)

    def masks(self, places: Sequence[int]) -> list[bytes]:
        if len(places) == len(self.records):
            return [record.action_mask for record in self.records]
        return [self.records[self.live[place]].action_mask for place in places]


class PolicySession:
    def __init__(
        self, context: Context, player: int, handshake: Handshake, key: str, actions: ActionSpec | None
    ) -> None:
        self.behavior, team = split_behavior_key(key)
        true_images = context.settings.behavior(self.behavior).uncompressed_images == "true_image"
        self.decoder = ObservationDecoder(handshake.package, true_images)
        self._player = player
        self.key = key
        self._handshake = handshake
        self._report = SessionReport(context.analytics, player, self.behavior, team)
        self._router = Router(context, self.behavior, team, actions, self._report)
        self._agents = Agents(self._report, mid_run=handshake.mid_run)
        self._encoder: ActionEncoder | None = None
        self._observe_queue = context.analytics.metrics.stage("queue")
        self._has_decided = False
        recorder = context.recorder
        self._track = recorder.open(player, self.behavior, team, mid_run=handshake.mid_run) if recorder else None

    @property
    def agent_count(self) -> int:
        return len(self._agents)

    def reply_size(self, agents: int) -> int:
        encoder = self._encoder or self._make_encoder()
        return encoder.size(agents) if encoder else 0

    def begin(self, records: Sequence[AgentRecord], observed: list[Observed]) -> Turn:
        """Queues the work for each model. Nothing runs before `finish`."""
        first = observed[0]
        route = self._router.route(first.layout.shapes)
        only_lane = route.lanes[0] if len(route.lanes) == 1 else None
        turn = Turn(records, observed, *self._agents.follow(records, only_lane))
        if not turn.agents:
            return turn
        if only_lane and len(observed) == 1 and not first.errors and {a.lane for a in turn.agents} == {only_lane}:
            self._submit(turn, only_lane, first, turn.live, range(len(turn.agents)), turn.agents)
        else:
            self._divide(turn)
        if not self._has_decided:
            self._has_decided = True
            self._report.first_decision(first.layout.sensors, self._router.actions)
        return turn

    def finish(self, turn: Turn) -> bytes:
        """Returns this behavior's entry of the reply. It is empty if there is nobody, or no known way, to answer."""
        results = [(run, decisions) for run in turn.runs if (decisions := self._collect(turn, run))]
        if len(results) == 1 and not turn.idle:
            continuous, discrete = results[0][1].continuous, results[0][1].discrete
        else:
            continuous, discrete = idle_actions(self._router.actions or ActionSpec(), turn.masks(range(len(turn.live))))
            for run, decisions in results:
                sound = ~np.isin(run.places, list(turn.idle))
                places = np.asarray(run.places)[sound]
                continuous[places], discrete[places] = decisions.continuous[sound], decisions.discrete[sound]
        if self._track:
            acted = [Acted(run.engine.model.name, run.places, decisions.extras) for run, decisions in results]
            actions = self._router.actions
            self._track.append(
                Answer(turn.records, turn.observed, turn.live, actions, continuous, discrete, acted, turn.idle)
            )
        encoder = self._encoder or self._make_encoder()
        return encoder.encode(continuous, discrete) if encoder and turn.agents else b""

    def give_up(self, records: Sequence[AgentRecord]) -> bytes:
        """The entry of the reply after a fault of our own: idle actions for everyone."""
        if self._track:
            self._track.skip(records)
        masks = [record.action_mask for record in records if not record.done]
        self._report.idled(Fallback.INTERNAL_ERROR, "the broker failed; its log has the traceback", len(masks))
        encoder, actions = self._encoder or self._make_encoder(), self._router.actions
        return encoder.encode(*idle_actions(actions, masks)) if encoder and actions and masks else b""

    def tidy(self) -> None:
        self._router.tidy(self._agents.lanes)

    def close(self) -> None:
        if self._track:
            self._track.close()

    def status(self) -> dict[str, Any]:
        return self._report.status() | {"agents": len(self._agents), "models": self._router.model_names()}

    def _make_encoder(self) -> ActionEncoder | None:
        if self._router.actions is not None:
            self._encoder = ActionEncoder(self.key, self._router.actions, self._handshake.communication)
        return self._encoder

    def _divide(self, turn: Turn) -> None:
        place_of = {row: place for place, row in enumerate(turn.live)}
        for observed in turn.observed:
            route = self._router.route(observed.layout.shapes)
            members: dict[Lane, list[tuple[int, int]]] = {}
            for index, row in enumerate(observed.rows):
                if (place := place_of.get(row)) is None:
                    continue
                if index in observed.errors:
                    self._idle(turn, [place], Fallback.UNREADABLE_OBSERVATION, observed.errors[index])
                else:
                    members.setdefault(self._lane_for(turn.agents[place], route), []).append((index, place))
            for lane, pairs in members.items():
                indices, places = zip(*pairs, strict=True)
                self._submit(turn, lane, observed, indices, places, [turn.agents[place] for place in places])

    def _lane_for(self, agent: Agent, route: Route) -> Lane:
        """An episode stays on its lane, so that memory never crosses models, unless that lane cannot serve it."""
        old = agent.lane
        if old and (old in route.lanes or (old.engine and old.shapes == route.lanes[0].shapes)):
            return old
        lane = agent.lane = self._router.choose(route)
        if agent.memory:
            self._report.memory_reset("model_changed")
        elif old is None and not agent.whole and lane.engine and lane.engine.fresh_memory:
            self._report.memory_reset(self._handshake.arrival)
        agent.memory = b""
        agent.whole = agent.whole and agent.length == 1
        return lane

    def _submit(
        self,
        turn: Turn,
        lane: Lane,
        observed: Observed,
        indices: Sequence[int],
        places: Sequence[int],
        agents: list[Agent],
    ) -> None:
        engine = lane.engine
        if engine is None:
            self._idle(turn, places, lane.idle_reason, lane.idle_detail)
            return
        batch = Batch(observed.vectors, observed.tensors)
        if len(indices) < len(observed.rows):
            batch = batch.take(list(indices))
        if engine.mask_width:
            masks = turn.masks(places)
            batch.allowed, wrong = read_masks(masks, engine.mask_width)
            if wrong:
                detail = f"a mask of {len(masks[wrong[0]])} actions came, where {engine.mask_width} were expected"
                self._idle(turn, [places[index] for index in wrong], Fallback.INVALID_MASK, detail)
        if fresh := engine.fresh_memory:
            memories = bytearray().join([agent.memory or fresh for agent in agents])
            batch.memory = np.ndarray((len(agents), len(fresh) // 4), np.float32, memories)
        turn.runs.append(_Run(engine, places, agents, engine.batcher.submit(batch, self._player)))

    def _collect(self, turn: Turn, run: _Run) -> Decisions | None:
        try:
            decisions = run.engine.batcher.wait(run.job)
        except Exception as error:
            if not self._report.has_idled(Fallback.INTERNAL_ERROR):
                logs.exception("inference_failed", model=run.engine.model.name)
            self._idle(turn, run.places, Fallback.INTERNAL_ERROR, f"the model failed with {type(error).__name__}")
            return None
        self._observe_queue(run.job.started - run.job.submitted)
        if decisions.faults is not None:
            for fault, reason in _FAULTS.items():
                if rows := np.flatnonzero(decisions.faults == fault).tolist():
                    places = [run.places[row] for row in rows]
                    agent_id = turn.records[turn.live[places[0]]].id
                    self._idle(turn, places, reason, f"agent {agent_id}: {decisions.explain(rows[0])}")
        idle = turn.idle.intersection(run.places) if turn.idle else ()
        if decisions.memory is not None:
            memories = decisions.memory.view(f"V{len(run.engine.fresh_memory)}").ravel().tolist()
            for place, agent, memory in zip(run.places, run.agents, memories, strict=True):
                if place not in idle:
                    agent.memory = memory
        decided = len(run.places) - len(idle)
        run.engine.count_decisions(decided)
        self._report.decisions += decided
        return decisions

    def _idle(self, turn: Turn, places: Sequence[int], reason: Fallback, detail: str) -> None:
        if added := set(places) - turn.idle:
            turn.idle |= added
            for place in added:
                turn.agents[place].idled = True
            self._report.idled(reason, detail, len(added))
