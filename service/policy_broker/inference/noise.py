"""Where a policy's randomness comes from. Deterministic mode is the same program, given Silence."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from policy_broker.inference.batch import Floats

_CPU = torch.device("cpu")
_GUMBEL_POOL = 2**13
_SMALLEST_UNIFORM = np.float32(2**-25)


class Noise(Protocol):
    def normal(self, shape: Sequence[int]) -> torch.Tensor: ...

    def uniform(self, shape: Sequence[int]) -> torch.Tensor: ...

    def gumbel(self, shape: Sequence[int]) -> Floats:
        """Added to log-probabilities, it makes their arg-max a draw from them. Always finite."""


class Silence:
    def __init__(self, device: torch.device = _CPU) -> None:
        self._device = device

    def normal(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.zeros(shape, device=self._device)

    def uniform(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.full(shape, 0.5, device=self._device)

    def gumbel(self, shape: Sequence[int]) -> Floats:
        return np.zeros(shape, np.float32)


class RandomNoise:
    def __init__(self, seed: np.random.SeedSequence, device: torch.device = _CPU) -> None:
        self._device = device
        self._numpy = np.random.default_rng(seed)
        self._torch = torch.Generator(device).manual_seed(int(self._numpy.integers(2**63)))
        self._unused_gumbel = np.empty(0, np.float32)

    def normal(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.randn(shape, generator=self._torch, device=self._device)

    def uniform(self, shape: Sequence[int]) -> torch.Tensor:
        return torch.rand(shape, generator=self._torch, device=self._device)

    def gumbel(self, shape: Sequence[int]) -> Floats:
        # Drawn in advance, since a draw of a few numbers is nearly all overhead. None is used twice.
        count = math.prod(shape)
        pool = self._unused_gumbel
        if count > len(pool):
            uniform = self._numpy.random(max(count, _GUMBEL_POOL), np.float32)
            pool = -np.log(-np.log(np.maximum(uniform, _SMALLEST_UNIFORM)))
        self._unused_gumbel = pool[count:]
        return pool[:count].reshape(shape)
