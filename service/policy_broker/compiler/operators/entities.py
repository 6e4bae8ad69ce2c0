"""ML-Agents' residual self-attention: from embedded entities, [agents, slots, width], to their mean, [agents, width].

`absent` is [agents, slots], true for a slot that is padding. One layer gives each head's query, key and value, side by
side, with the queries already scaled. Another mixes the heads' results.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.nn import functional

from policy_broker.compiler.graph_limits import Cost
from policy_broker.compiler.operators.layers import product_cost

# What ML-Agents adds to the score of an absent entity.
ABSENT_SCORE = -1e6
# bmm has a slow path for matrices this small. For larger ones it is quicker than Torch's fused attention.
_FEW_SLOTS = 3


def entity_attention(embedded: Tensor, absent: Tensor, *weights: Tensor, heads: int, epsilon: float) -> Tensor:
    x = functional.layer_norm(embedded, embedded.shape[2:], eps=epsilon)
    queries, keys, values = functional.linear(x, *weights[:2]).unflatten(2, (heads, 3, -1)).transpose(1, 2).unbind(3)
    penalties = absent[:, None, None] * ABSENT_SCORE
    attended = functional.scaled_dot_product_attention(queries, keys, values, penalties, scale=1)
    mixed = functional.linear(attended.transpose(1, 2).flatten(2), *weights[2:])
    present = absent.logical_not()[..., None]
    return (functional.layer_norm(mixed + x, x.shape[2:], eps=epsilon) * present).sum(1) / present.sum(1).clamp(min=1)


def attention_cost(embedded: Tensor, *_: Tensor, heads: int, **__: Any) -> Cost:
    agents, slots, width = embedded.shape
    return product_cost(agents * slots * (4 * width + heads * slots), width)


def packed_attention(
    project: Callable[[Tensor], Tensor], mix: Callable[[Tensor], Tensor], width: int, *, heads: int, epsilon: float
) -> Callable[[Tensor, Tensor], Tensor]:
    """For a CPU. The layers run only on entities that are present, which NumPy picks at less cost a call than Torch."""
    norm = ((width,), torch.ones(width), torch.zeros(width), epsilon)
    size, penalty = width // heads, np.float32(ABSENT_SCORE)

    def run(embedded: Tensor, absent: Tensor) -> Tensor:
        is_absent = absent.numpy()
        agents, slots = is_absent.shape
        owners, places = np.logical_not(is_absent).nonzero()
        if not len(owners):
            return torch.zeros(agents, width)
        x = torch.layer_norm(from_numpy(embedded.numpy()[owners, places]), *norm)

        padded = np.zeros((agents, heads, slots, 3, size), np.float32)
        padded[owners, :, places] = project(x).numpy().reshape(-1, heads, 3, size)
        penalties = (is_absent * penalty)[:, None, None]
        if slots <= _FEW_SLOTS:
            queries, keys, values = map(from_numpy, padded.transpose(3, 0, 1, 2, 4))
            attended = functional.scaled_dot_product_attention(queries, keys, values, from_numpy(penalties), scale=1)
        else:
            parts = padded.reshape(-1, slots, 3, size)
            scores = torch.bmm(from_numpy(parts[:, :, 0]), from_numpy(parts[:, :, 1].swapaxes(1, 2).copy()))
            scores.view(agents, heads, slots, slots).add_(from_numpy(penalties))
            attended = torch.bmm(scores.softmax(2), from_numpy(parts[:, :, 2]))
        joined = attended.numpy().reshape(agents, heads, slots, size)[owners, :, places].reshape(-1, width)

        x = torch.layer_norm(mix(from_numpy(joined)).add_(x), *norm)
        rows, starts = from_numpy(np.arange(len(owners))), from_numpy(owners.searchsorted(np.arange(agents)))
        shares = from_numpy(np.reciprocal(np.bincount(owners)[owners], dtype=np.float32))
        return torch.embedding_bag(x, rows, starts, per_sample_weights=shares)[0]

    return run
