"""The agents of one policy session, each with the state of its current episode."""

from collections.abc import Sequence

from policy_broker.sessions.lanes import Lane
from policy_broker.telemetry.session_report import SessionReport
from policy_broker_client.stubs.communicator_objects.views_pb2 import AgentRecord

# An agent can leave with no `done` record. Past this many, the longest unheard are forgotten.
MAX_REMEMBERED_AGENTS = 100_000
# DecisionRequester's longest period: by then every agent of an adopted player has shown itself.
_STEPS_TO_MEET_EVERYONE = 20


class Agent:
    __slots__ = ("episode_return", "group_return", "idled", "lane", "last_step", "length", "memory", "whole")

    def __init__(self, lane: Lane | None, *, whole: bool) -> None:
        self.lane = lane
        # Empty until a model with memory has acted.
        self.memory = b""
        self.episode_return = 0.0
        self.group_return = 0.0
        self.idled = False
        self.length = 0
        self.last_step = 0
        # Whether the episode has been seen from its start, on one lane.
        self.whole = whole


class Agents:
    def __init__(self, report: SessionReport, *, mid_run: bool) -> None:
        self._report = report
        self._by_id: dict[int, Agent] = {}
        self._step = 0
        # While it is a set, an id that is not in it belongs to an episode that began before we met the player.
        self._met: set[int] | None = set() if mid_run else None

    def __len__(self) -> int:
        return len(self._by_id)

    def lanes(self) -> set[Lane | None]:
        return {agent.lane for agent in self._by_id.values()}

    def follow(self, records: Sequence[AgentRecord], lane: Lane | None) -> tuple[Sequence[int], list[Agent]]:
        """Returns the rows that need an action, and their agents. New episodes start on `lane`.

        Order matters: one id can end an episode and start the next in the same list.
        """
        step = self._step = self._step + 1
        by_id = self._by_id
        live = []
        for record in records:
            agent = by_id.get(record.id) or self._start(record.id, lane)
            agent.episode_return += record.reward
            agent.group_return += record.group_reward
            if record.done:
                self._end(by_id.pop(record.id), record)
            else:
                agent.length += 1
                agent.last_step = step
                live.append(agent)
        if step == _STEPS_TO_MEET_EVERYONE:
            self._met = None
        if len(by_id) > MAX_REMEMBERED_AGENTS:
            self._forget_longest_unheard()
        if len(live) == len(records):
            return range(len(live)), live
        return [row for row, record in enumerate(records) if not record.done], live

    def _start(self, agent_id: int, lane: Lane | None) -> Agent:
        if self._met is None or agent_id in self._met:
            agent = Agent(lane, whole=True)
        else:
            self._met.add(agent_id)
            agent = Agent(None, whole=False)
        self._by_id[agent_id] = agent
        return agent

    def _end(self, agent: Agent, record: AgentRecord) -> None:
        # A return tells of a model only if that model chose every action.
        model = agent.lane.model_name if agent.lane and agent.whole and agent.length and not agent.idled else None
        group_return = agent.group_return if record.group_id else None
        interrupted = record.max_step_reached
        self._report.episode_ended(model, agent.episode_return, group_return, agent.length, interrupted=interrupted)

    def _forget_longest_unheard(self) -> None:
        by_recency = sorted(self._by_id.items(), key=lambda entry: entry[1].last_step, reverse=True)
        kept = MAX_REMEMBERED_AGENTS * 3 // 4
        self._by_id = dict(by_recency[:kept])
        for _, agent in by_recency[kept:]:
            if agent.memory:
                self._report.memory_reset("forgotten")
