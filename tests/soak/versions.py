"""Replaces the recurrent model again and again, and knows what each version should do."""

from collections import deque

import numpy as np

from support.behaviors import episode, point, write_memory

EPISODES = [[point(10 * number + step) for step in range(2 + number)] for number in range(6)]
# More than can be in play at once.
REMEMBERED_VERSIONS = 6


class Versions:
    def __init__(self, served, scratch):
        self.published = 0
        self._target, self._staged = served / "Memory.onnx", scratch / "staged.onnx"
        self._expected = deque(maxlen=REMEMBERED_VERSIONS)
        self.publish()

    def publish(self):
        """Writes in place, as the trainer does."""
        write_memory(self._staged, seed=self.published)
        self._expected.append(
            [[episode(self._staged, *points[start:]) for start in range(len(points))] for points in EPISODES]
        )
        self._target.write_bytes(self._staged.read_bytes())
        self.published += 1

    def spoil(self):
        self._target.write_bytes(self._staged.read_bytes()[:500])

    def explains(self, number, start, actions):
        """Whether one version gives all these actions, with fresh memory at step `start` of that episode."""
        runs = [each[number][start][: len(actions)] for each in self._expected.copy()]
        return any(np.allclose(run, actions, atol=1e-4) for run in runs)
