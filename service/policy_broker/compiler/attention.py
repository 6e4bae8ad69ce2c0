"""Recognises ML-Agents' residual self-attention, from the embedded entities to their masked mean."""

import torch

from policy_broker.compiler.operators.entities import ABSENT_SCORE
from policy_broker.compiler.tracing import Tracer
from policy_broker.compiler.values import VARIES, Value

# ML-Agents adds 1e-7 to the number of entities, so that the mean of none is 0.
_LARGEST_GUARD = 1e-6
_BY_HEAD, _BY_HEAD_TRANSPOSED = [0, 2, 1, 3], [0, 2, 3, 1]


def fuse_attention(tracer: Tracer, value: Value) -> Value | None:
    match _masked_mean(value):
        case Value(
            "LayerNormalization", (Value("Add", (Value("linear", (joined, *mix)) as mixed, x)),), norm
        ), mask if (
            x.op == "LayerNormalization"
            and len(x.inputs) == 1
            and x.attributes == norm
            and norm.keys() == {"epsilon"}
            and mixed.shape == joined.shape == x.shape == (*mask.shape, value.shape[1])
            and (found := _heads(joined, x, mask))
        ):
            weight, bias, heads = found
            absent = tracer.add("convert", mask.inputs[0] if mask.op == "convert" else mask, dtype=torch.bool)
            return tracer.add("entity_attention", x.inputs[0], absent, weight, bias, *mix, heads=heads, **norm)
    return None


def _masked_mean(value: Value) -> tuple[Value, Value] | None:
    """The entities of which the value is the mean, and the mask that is 1 for those left out and 0 for the others."""
    match value:
        case Value(
            "divide",
            (
                Value("sum", (Value("Mul", (entities, Value("view", (kept, _)) as shares)), Value(number=1))),
                Value("Add", (Value("sum", (Value("Sub", (Value(number=1), mask)) as same, Value(number=1))), guard)),
            ) as operands,
        ) if (
            kept is same
            and 0 < (guard.number or 0) <= _LARGEST_GUARD
            and value.rank == mask.rank == 2
            and operands[1].shape == (mask.shape[0], 1)
            and shares.shape == (*mask.shape, 1)
            and VARIES not in shares.shape[1:]
        ):
            parts = mask.inputs if mask.op == "Concat" else (mask,)
            if all(part.op == "convert" and part.inputs[0].dtype == torch.bool for part in parts):
                return entities, mask
    return None


def _heads(joined: Value, x: Value, mask: Value) -> tuple[torch.Tensor, torch.Tensor, int] | None:
    """The weight and bias that give every head its query, key and value from `x`, and the number of heads."""
    match joined:
        case Value(
            "view", (Value("permute", (Value("MatMul", (Value("softmax", (scores, _)), values)), order)), _)
        ) if order.tensor.tolist() == _BY_HEAD and (found := _masked_scores(scores, mask)):
            (queries, keys, scale), heads = found, scores.shape[1]
            parts = ((queries, _BY_HEAD, scale), (keys, _BY_HEAD_TRANSPOSED, 1), (values, _BY_HEAD, 1))
            layers = [
                [source.tensor.unflatten(0, (heads, -1)) / divisor for source in _projection(part, axes, x, heads)]
                for part, axes, divisor in parts
            ]
            if all(layers):
                weight, bias = (torch.cat(three, 1).flatten(0, 1) for three in zip(*layers, strict=True))
                return weight, bias, heads
    return None


def _masked_scores(scores: Value, mask: Value) -> tuple[Value, Value, float] | None:
    """The queries, keys and scale of `mask * ABSENT_SCORE + (1 - mask) / scale * (queries @ keys)`."""
    match scores:
        case Value(
            "multiply_add",
            (
                Value("Mul", (Value("view", (source, _)) as by_key, penalty)),
                Value("divide", (Value("Sub", (Value(number=1), same)), Value(number=float(scale)))),
                Value("MatMul", (queries, keys)),
            ),
        ) if (
            source is mask
            and by_key is same
            and by_key.shape == (mask.shape[0], 1, 1, mask.shape[1])
            and penalty.number == ABSENT_SCORE
            and scale >= 1
        ):
            return queries, keys, scale
    return None


def _projection(value: Value, axes: list[int], x: Value, heads: int) -> list[Value]:
    """The weight and bias of the layer on `x` whose result was split among the heads. Empty for any other value."""
    match value:
        case Value("permute", (Value("view", (Value("linear", (source, *layer)) as whole, _)) as split, order)) if (
            source is x
            and whole.shape == x.shape
            and split.shape[:3] == (*x.shape[:2], heads)
            and order.tensor.tolist() == axes
        ):
            return layer
    return []
