"""Where a policy's randomness comes from. Deterministic mode is the same program, given Silence."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

from policy_broker.inference.batch import Floats

_CPU = torch.device("cpu")
_POOL_SIZE = 2**13
_SMALLEST_UNIFORM = 2**-25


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
        generator = torch.Generator().manual_seed(int(seed.generate_state(1, np.uint64)[0]))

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
        self._unused: Floats = np.empty(0, np.float32)

    def take(self, shape: Sequence[int]) -> Floats:
        count, unused = math.prod(shape), self._unused
        if count > len(unused):
            unused = self._draw(max(count, _POOL_SIZE)).numpy()
        self._unused = unused[count:]
        return unused[:count].reshape(shape)
