"""Where a policy's randomness comes from. Deterministic mode is the same program, given Silence."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from policy_broker.inference.batch import Floats

_CPU = torch.device("cpu")
_POOL_SIZE = 2**13
_SMALLEST_UNIFORM = 2**-25
# SplitMix64's step from one state to the next.
_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class Noise(Protocol):
    device: torch.device

    def normal(self, shape: Sequence[int]) -> torch.Tensor: ...

    def uniform(self, shape: Sequence[int]) -> torch.Tensor: ...

    def gumbel(self, shape: Sequence[int]) -> Floats:
        """Added to log-probabilities, it makes their arg-max a draw from them. Always finite."""


class Silence:
    def __init__(self, device: torch.device = _CPU) -> None:
        self.device = device

    def normal(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.zeros(shape, device=self.device)

    def uniform(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.full(shape, 0.5, device=self.device)

    def gumbel(self, shape: Sequence[int]) -> Floats:
        return np.zeros(shape, np.float32)


class KeyedNoise:
    """For one run. Each key seeds a SplitMix64 stream, and each draw takes the next numbers of every row's stream."""

    def __init__(self, keys: NDArray[np.uint64], device: torch.device = _CPU) -> None:
        # Unmixed, keys that differ by a multiple of the step would give the same stream, shifted.
        self._seeds = _mix(keys + _GAMMA)[:, None]
        self.device = device
        self._drawn = 0

    def normal(self, shape: Sequence[int]) -> torch.Tensor:
        normal: torch.Tensor = torch.special.ndtri(self.uniform(shape))
        return normal

    def uniform(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.from_numpy(self._next(shape)).to(self.device)

    def gumbel(self, shape: Sequence[int]) -> Floats:
        return -np.log(-np.log(self._next(shape)))

    def _next(self, shape: Sequence[int]) -> Floats:
        """Uniform, and never 0 or 1. Raises ValueError for a shape that does not divide among the rows."""
        start = self._drawn
        self._drawn += math.prod(shape) // len(self._seeds)
        bits = _mix(self._seeds + np.arange(start + 1, self._drawn + 1, dtype=np.uint64) * _GAMMA)
        return ((bits >> 40 | 1).astype(np.float32) * np.float32(2**-24)).reshape(shape)


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


class RandomNoise:
    def __init__(self, device: torch.device = _CPU) -> None:
        self.device = device
        generator = torch.Generator()
        generator.seed()

        def uniform(count: int) -> torch.Tensor:
            return torch.rand(count, generator=generator)

        self._normal = _Pool(lambda count: torch.randn(count, generator=generator))
        self._uniform = _Pool(uniform)
        self._gumbel = _Pool(lambda count: uniform(count).clamp_(min=_SMALLEST_UNIFORM).log_().neg_().log_().neg_())
        self._to_tensor: Callable[[Floats], torch.Tensor] = (
            torch.from_numpy if device.type == "cpu" else lambda array: torch.from_numpy(array).to(device)
        )

    def normal(self, shape: Sequence[int]) -> torch.Tensor:
        return self._to_tensor(self._normal.take(shape))

    def uniform(self, shape: Sequence[int]) -> torch.Tensor:
        return self._to_tensor(self._uniform.take(shape))

    def gumbel(self, shape: Sequence[int]) -> Floats:
        return self._gumbel.take(shape)


class _Pool:
    """Numbers drawn in advance, since a draw of a few is nearly all overhead. None is handed out twice."""

    def __init__(self, draw: Callable[[int], torch.Tensor]) -> None:
        self._draw = draw
        # A thread pops the array that it takes from, so no other can take the same numbers.
        self._unused: list[Floats] = []

    def take(self, shape: Sequence[int]) -> Floats:
        count = math.prod(shape)
        try:
            unused = self._unused.pop()
        except IndexError:
            unused = np.empty(0, np.float32)
        if count > len(unused):
            unused = self._draw(max(count, _POOL_SIZE)).numpy()
        self._unused.append(unused[count:])
        return unused[:count].reshape(shape)
