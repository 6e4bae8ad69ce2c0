"""A game of ragged episodes that keeps its own account of what it sent and received."""

import itertools
from dataclasses import dataclass, field

import numpy as np

from policy_broker.recording.recorder import FolderRecorder
from policy_broker.telemetry.metrics import Metrics
from support.broker import eventually
from support.core import Core
from support.playing import record

_serials = itertools.count(1)


@dataclass
class Moment:
    """One record. The first float of `values` is its serial number."""

    values: np.ndarray
    allowed: list
    fields: dict
    action: list | None = None


@dataclass
class Game:
    decide: object
    branches: tuple = ()
    seed: int = 0
    agents: int = 4
    episodes: list = field(default_factory=list)

    def __post_init__(self):
        self.random = np.random.default_rng(self.seed)
        self._open = {}

    def play(self, steps, size=lambda agent: 4):
        """Agents skip steps, end and begin an episode in one list, and sometimes end one that never began."""
        for _ in range(steps):
            moments = []
            for agent in self.random.permutation(self.agents).tolist():
                if self.random.random() < 0.15:
                    moments.append(self._moment(agent, size(agent), done=True))
                if self.random.random() < 0.8:
                    moments.append(self._moment(agent, size(agent), done=False))
            if moments:
                records = [
                    record(m.fields["id"], m.values, forbidden=forbidden, **{k: m.fields[k] for k in FIELDS})
                    for m, forbidden in moments
                ]
                live = [moment for moment, _ in moments if not moment.fields["done"]]
                for moment, action in zip(live, self.decide(*records), strict=True):
                    moment.action = action
        return self

    def whole_episodes(self):
        return [episode for episode in self.episodes if len(episode) > 1]

    def _moment(self, agent, size, done):
        random = self.random
        values = np.float32([next(_serials), *random.normal(size=size - 1)])
        masked = not done and random.random() < 0.7
        allowed = []
        for width in self.branches:
            draws = random.random(width)
            allowed += ((draws > 0.4) | (draws == draws.max()) | (not masked)).tolist()
        reward, group_reward = np.float32(random.normal(size=2)).tolist()
        fields = {"id": agent, "done": done, "max_step_reached": done and random.random() < 0.5}
        fields |= {"reward": reward, "group_id": agent // 2, "group_reward": group_reward}
        if agent not in self._open:
            self.episodes.append(self._open.setdefault(agent, []))
        moment = Moment(values, allowed, fields)
        (self._open.pop(agent) if done else self._open[agent]).append(moment)
        return moment, [not each for each in allowed] if masked else []


FIELDS = ("done", "max_step_reached", "reward", "group_id", "group_reward")


def expected(moments):
    last = moments[-1].fields
    return {
        "observations": [moment.values.tolist() for moment in moments],
        "masks": [moment.allowed for moment in moments],
        "group_ids": [moment.fields["group_id"] for moment in moments],
        "actions": [moment.action for moment in moments[:-1]],
        "rewards": [moment.fields["reward"] for moment in moments[1:]],
        "group_rewards": [moment.fields["group_reward"] for moment in moments[1:]],
        "terminated": last["done"] and not last["max_step_reached"],
        "agent": last["id"],
    }


def found(episode):
    return {
        "observations": episode.observations["obs_0"].tolist(),
        "masks": episode.action_masks.tolist(),
        "group_ids": episode.group_ids.tolist(),
        "actions": np.hstack([episode.continuous_actions, episode.discrete_actions]).tolist(),
        "rewards": episode.rewards.tolist(),
        "group_rewards": episode.group_rewards.tolist(),
        "terminated": episode.terminated,
        "agent": episode.agent,
    }


def in_order(accounts):
    return sorted(accounts, key=lambda account: account["observations"][0][0])


def played(*games):
    return in_order(expected(episode) for game in games for episode in game.whole_episodes())


def assert_only_true_stretches(episodes, *games):
    """Each is an unbroken part of an episode that was played, and claims its start only if it has it."""
    where = {m.values[0]: (each, t) for game in games for each in game.episodes for t, m in enumerate(each)}
    for episode in episodes:
        moments, start = where[episode.observations["obs_0"][0, 0]]
        assert found(episode) == expected(moments[start : start + len(episode) + 1])
        assert start == 0 or not episode.from_start


class RecordingCore(Core):
    def __init__(self, models, folder, **settings):
        metrics = Metrics()
        self.recorder = FolderRecorder(folder, metrics)
        super().__init__(models, metrics, self.recorder, **{"deterministic": False} | settings)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.broker.registry.close()
        self.recorder.close()

    def flush(self):
        backlog = self.recorder._backlog
        backlog.urgent.set()
        eventually(lambda: backlog._released_size == backlog._added_size)

    def dropped(self, reason):
        return self.metric("recording_dropped_records_total", reason=reason)
