"""A crowd that comes and goes and misbehaves, and reference players that trust nothing."""

import itertools
import random
import time
from collections import Counter

import numpy as np

from policy_broker_client.player.link import PlayerError
from policy_broker_client.spec import ActionSpec
from soak.versions import EPISODES
from support.behaviors import ACTIONS, GRID, MEMORY, point
from support.playing import connect, decide, record

NO_MODEL = "Nobody?team=0"
POINTS = [point(seed) for seed in range(50)]
# A player whose worker is killed loses its call, as Unity would.
EXCUSED_SECONDS = 10
MEMORY_LOST = "memories lost with the killed worker"
# Like an Editor's pause: long enough for a model swap, and for the broker to check that the player is still there.
PAUSE_SECONDS, PAUSE_CHANCE = 4, 0.02


class Field:
    def __init__(self, broker, versions, finished):
        self.killed_at = -np.inf
        self._broker, self._versions, self._finished = broker, versions, finished

    def crowd_member(self, seed):
        return self._rejoin(self._churn, random.Random(seed))

    def reference(self, seed):
        return self._rejoin(self._check, random.Random(seed))

    def _rejoin(self, play, rng):
        tally = Counter()
        while not self._finished.wait(rng.random()):
            try:
                with connect(self._broker, ACTIONS | {NO_MODEL: ActionSpec(1)}) as player:
                    tally["players"] += 1
                    play(player, rng, tally)
                    tally["masked or invalid actions"] += player.tally.masked + player.tally.invalid
            except PlayerError as error:
                excused = time.monotonic() - self.killed_at < EXCUSED_SECONDS
                tally["calls lost with the killed worker" if excused else "failed calls"] += 1
                if not excused:
                    print(f"failed call: {error}")
        return tally

    def _churn(self, player, rng, tally):
        ids = itertools.count()
        agents = [next(ids) for _ in range(4)]
        for _ in range(rng.randrange(20, 150)):
            if self._finished.wait(rng.uniform(0.1, 0.3)):
                return
            for index, agent in enumerate(agents):
                if rng.random() < 0.1:
                    player.put_observations(MEMORY, record(agent, POINTS[0], done=True, reward=rng.random()))
                    agents[index] = agent = rng.choice([agent, next(ids)])
                values = rng.choices([rng.choice(POINTS), [np.nan] * 4, [1.0] * 7], [50, 1, 1])[0]
                player.put_observations(MEMORY, record(agent, values))
            player.put_observations(GRID, record(-1, rng.choice(POINTS), forbidden=[1, 0, rng.random() < 0.5, 0, 1]))
            if rng.random() < 0.05:
                player.put_observations(NO_MODEL, record(-2, [0.0]))
                player.report_statistic(f"Soak/{rng.randrange(10)}", rng.random())
            player.decide_batch()
            tally["steps"] += 1
            if rng.random() < 0.003:
                player.reconnect()
                tally["reconnections"] += 1
        if rng.random() < 0.5:
            player.vanish()
            tally["crashes"] += 1

    def _check(self, player, rng, tally):
        while not self._finished.is_set():
            number, start, actions = rng.randrange(len(EPISODES)), 0, []
            pause_at = rng.randrange(len(EPISODES[number])) if rng.random() < PAUSE_CHANCE else None
            for step, values in enumerate(EPISODES[number]):
                if step == pause_at:
                    time.sleep(PAUSE_SECONDS)
                    tally["pauses"] += 1
                actions += decide(player, MEMORY, record(0, values))
                tally["checked actions"] += 1
                if not self._versions.explains(number, start, actions):
                    since_kill = time.monotonic() - self.killed_at
                    # A player whose worker dies between two calls reconnects, and is adopted with fresh memory.
                    excusable = since_kill < EXCUSED_SECONDS and not tally[MEMORY_LOST]
                    if excusable and self._versions.explains(number, step, actions[-1:]):
                        tally[MEMORY_LOST] += 1
                        start, actions = step, actions[-1:]
                    else:
                        tally["wrong actions"] += 1
                        print(f"wrong action at step {step}, {since_kill:.1f} s after the kill: {actions}")
                time.sleep(0.02)
            decide(player, MEMORY, record(0, POINTS[0], done=True))
