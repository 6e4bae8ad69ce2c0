"""Matrix products, normalisation and attention."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from policy_broker.compiler.graph_limits import Cost
from policy_broker.compiler.operators.operator import Operator, size_of_broadcast


def product_cost(elements: int, depth: int) -> Cost:
    return Cost(elements, elements * depth)


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.t() if transA else a, b.t() if transB else b
    return torch.mm(a, b) * alpha if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


def _gemm_cost(a: Tensor, b: Tensor, *_: Any, transA: int = 0, transB: int = 0, **__: Any) -> Cost:
    return _matmul_cost(a.t() if transA else a, b.t() if transB else b)


def _matmul_cost(a: Tensor, b: Tensor) -> Cost:
    matrices = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    rows, depth, columns = math.prod(a.shape[-2:-1]), a.shape[-1], b.shape[-1] if b.dim() > 1 else 1
    # Torch copies out an operand that it has to broadcast.
    copied = sum(matrices * math.prod(x.shape[-2:]) for x in (a, b) if x.dim() > 2 and x.shape[:-2].numel() < matrices)
    return Cost(matrices * rows * columns + copied, matrices * rows * columns * depth)


def _einsum_cost(*operands: Tensor, equation: str) -> Cost:
    terms, _, result = equation.replace(" ", "").partition("->")
    lengths: dict[str, int] = {}
    elided = []
    for term, operand in zip(terms.split(","), operands, strict=True):
        first, _, last = term.partition("...")
        stop = operand.dim() - len(last)
        elided.append(operand.shape[len(first) : stop])
        for letter, length in zip(first + last, operand.shape[: len(first)] + operand.shape[stop:], strict=True):
            lengths[letter] = max(length, lengths.get(letter, 1))
    repeats = math.prod(np.broadcast_shapes(*elided))
    # With more operands, or with the result left implicit, any of the axes may be kept at some point.
    kept = result.replace("...", "") if len(operands) <= 2 and "->" in equation else lengths
    return Cost(repeats * math.prod(lengths[letter] for letter in kept), repeats * math.prod(lengths.values()))


def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode:
        raise ValueError("it was exported in training mode")
    return functional.batch_norm(x, mean, variance, scale, bias, False, 0, epsilon)


def layer_norm(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    shape = x.shape[axis:]
    scale, bias = (part if part is None or part.shape == shape else part.expand(shape) for part in (scale, bias))
    return torch.layer_norm(x, shape, scale, bias, epsilon)


def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    return functional.rms_norm(x, list(x.shape[axis:]), None, epsilon) * scale


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
) -> Tensor:
    if softcap:
        raise ValueError("softcap is not supported")
    has_joined_heads = query.dim() == 3
    if has_joined_heads:
        query = query.unflatten(2, (q_num_heads, -1)).transpose(1, 2)
        key, value = (x.unflatten(2, (kv_num_heads, -1)).transpose(1, 2) for x in (key, value))
    result = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return result.transpose(1, 2).flatten(2) if has_joined_heads else result


def _attention_cost(query: Tensor, key: Tensor, value: Tensor, *_: Any, q_num_heads: int = 1, **__: Any) -> Cost:
    queries = math.prod(query.shape[:-1]) * max(1, q_num_heads)
    return product_cost(queries * (key.shape[-2] + value.shape[-1]), query.shape[-1] + value.shape[-1])


OPERATORS = {
    "Attention": Operator(attention, _attention_cost),
    "BatchNormalization": Operator(batch_norm),
    "Einsum": Operator(lambda *operands, equation: torch.einsum(equation, *operands), _einsum_cost),
    "Gemm": Operator(gemm, _gemm_cost),
    "GroupNormalization": Operator(group_norm),
    "InstanceNormalization": Operator(instance_norm),
    "LayerNormalization": Operator(layer_norm),
    "MatMul": Operator(torch.matmul, _matmul_cost),
    "RMSNormalization": Operator(rms_norm, size_of_broadcast),
}
