"""Chooses and checks discrete actions. All branches are handled at once, and the masks have the last word."""

from itertools import accumulate
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from policy_broker.inference.batch import Floats

Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]
Scalar = TypeVar("Scalar", bound=np.generic)

_LOWEST = np.array(-np.inf, np.float32)


class Branches:
    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._sizes = np.array(sizes)
        self._starts = np.array([0, *accumulate(sizes[:-1])])
        self._grid = (-1, len(sizes), max(sizes))
        # A short branch is filled up with its last action again, which an arg-max never prefers.
        steps = np.minimum(np.arange(max(sizes)), self._sizes[:, None] - 1)
        self._columns = None if len(set(sizes)) == 1 else self._starts[:, None] + steps

    def best(self, scores: Floats, allowed: Flags | None) -> Indices:
        scores = _masked(scores, allowed)
        grid = scores.reshape(self._grid) if self._columns is None else scores.take(self._columns, 1)
        indices: Indices = grid.argmax(2)
        return indices

    def has_choice(self, allowed: Flags) -> Flags:
        """[N, K]"""
        return np.logical_or.reduceat(allowed, self._starts, 1)

    def has_best(self, scores: Floats, allowed: Flags | None) -> Flags:
        """[N]. Minus infinity is a sound score for an action that must not be taken, as long as another can be."""
        return np.asarray(np.isfinite(self._highest(_masked(scores, allowed))).all(1))

    def are_in_range(self, indices: NDArray[np.int64 | np.float32]) -> Flags:
        """[N]"""
        is_in_range = (indices >= 0) & (indices < self._sizes)
        if indices.dtype.kind == "f":
            is_in_range &= indices == np.floor(indices)
        return np.asarray(is_in_range.all(1))

    def at(self, table: NDArray[Scalar], indices: Indices) -> NDArray[Scalar]:
        """[N, K] from [N, S]"""
        return np.take_along_axis(table, indices + self._starts, 1)

    def log_probabilities(self, scores: Floats, allowed: Flags | None) -> Floats:
        # A row without a sound score gives NaN, and has been marked as faulty.
        with np.errstate(all="ignore"):
            scores = _masked(scores, allowed)
            shifted = scores - self._highest(scores).repeat(self._sizes, 1)
            totals = np.add.reduceat(np.exp(shifted), self._starts, 1)
            return np.asarray(shifted - np.log(totals).repeat(self._sizes, 1))

    def _highest(self, scores: Floats) -> Floats:
        return np.maximum.reduceat(scores, self._starts, 1)


def _masked(scores: Floats, allowed: Flags | None) -> Floats:
    return scores if allowed is None else np.where(allowed, scores, _LOWEST)
