"""Rules that remove the moving about of elements, and put what is left into a few plain forms.

After these, every change of shape is a `view`, and every cut of one fixed axis a `narrow`.
"""

from itertools import pairwise

import torch

from policy_broker.compiler.tracing import Rule, Tracer
from policy_broker.compiler.values import VARIES, Value

_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def view_as(tracer: Tracer, source: Value, target: Value) -> Value | None:
    """`source` in the shape of `target`, if one constant shape says that for every batch size."""
    if target.shape.count(VARIES) > 1 or 0 in target.shape:
        return None
    return tracer.add("view", source, target.shape)


def span(value: Value) -> tuple[Value, int, int]:
    """The value as a range of the last axis of another, or as the whole of itself."""
    match value:
        case Value("narrow", (whole, axis, start, length)) if axis.number == whole.rank - 1:
            return whole, int(start.tensor), int(start.tensor + length.tensor)
    return value, 0, value.shape[-1]


def last_axis_parts(value: Value) -> tuple[Value, ...]:
    """The parts of a Concat along a last axis of fixed length, and none for any other value."""
    is_joined = value.op == "Concat" and value.is_last_axis(value.attributes["axis"]) and value.shape[-1] != VARIES
    return value.inputs if is_joined else ()


def _drop_identities(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value("Identity" | "Dropout", (x, *_)) | Value("Concat" | "Sum" | "Max" | "Min" | "Clip", (x,)):
            return x
        case Value("Cast" | "CastLike" | "convert", (x, *_)) if x.dtype == value.dtype:
            return x
        case Value("Cast" | "CastLike", (x, *_)):
            return tracer.add("convert", x, dtype=value.dtype)
        case Value("view" | "narrow" | "Expand" | "Tile", (x, *_)) if x.has_shape_of(value):
            return x
        case Value("Concat", parts) if any(0 in part.shape for part in parts) and 0 not in value.shape:
            return tracer.add("Concat", *(part for part in parts if 0 not in part.shape), **value.attributes)
    return None


def _to_views(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value(op, (x, *_)) if op in _RESHAPING:
            return view_as(tracer, x, value)
        case Value("view", (Value("view", (x, _)), shape)):
            return tracer.add("view", x, shape)
        case Value("Transpose", (x,)):
            return tracer.add(
                "permute", x, [axis % x.rank for axis in value.attributes.get("perm", range(x.rank)[::-1])]
            )
        case Value("permute", (Value("permute", (x, first)), second)):
            return tracer.add("permute", x, first.tensor[second.tensor])
        case Value("permute", (x, order)):
            moved = [axis for axis in order.tensor.tolist() if x.shape[axis] != 1]
            return view_as(tracer, x, value) if moved == sorted(moved) else None
        case Value("Concat", (x, *others)) if set(others) == {x} and x.shape[value.attributes["axis"]] == 1:
            return tracer.add("stretch", x, value.shape)
    return None


def _to_narrows(tracer: Tracer, value: Value) -> Value | None:
    match value:
        case Value("Slice", (x, *bounds)) if all(bound.is_constant for bound in bounds):
            starts, ends, *rest = (bound.tensor.tolist() for bound in bounds)
            if len(rest) > 1 and set(rest[1]) != {1}:
                return None
            for start, end, axis in zip(starts, ends, rest[0] if rest else range(len(starts)), strict=True):
                if x.shape[axis] != VARIES:
                    kept = range(x.shape[axis])[start:end]
                    x = tracer.add("narrow", x, axis % x.rank, kept.start, len(kept))
                elif start != 0 or end < 2**31 - 1:
                    return None
            return x
        case Value("pick", (Value("Split", (x, *_)) as split, index)):
            axis = split.attributes.get("axis", 0) % x.rank
            lengths = [part.shape[axis] for part in split.samples[0]]
            is_fixed = all([part.shape[axis] for part in parts] == lengths for parts in split.samples)
            return (
                tracer.add("narrow", x, axis, sum(lengths[: index.tensor]), lengths[index.tensor]) if is_fixed else None
            )
        case Value("Gather", (x, index)) if index.number is not None:
            axis = value.attributes.get("axis", 0) % x.rank
            if x.shape[axis] != VARIES:
                return view_as(tracer, tracer.add("narrow", x, axis, int(index.number) % x.shape[axis], 1), value)
    return None


def _cut_before_reshaping(tracer: Tracer, value: Value) -> Value | None:
    """Moves views after the cuts and joins of a last axis that they keep, where they meet other views and cancel."""
    match value:
        case Value("narrow", (Value("view", (x, _)) as viewed, axis, start, length)) if (
            axis.number == viewed.rank - 1 and x.shape[-1:] == viewed.shape[-1:]
        ):
            return view_as(tracer, tracer.add("narrow", x, x.rank - 1, start, length), value)
        case Value("narrow", (Value("narrow", (x, first_axis, offset, _)), axis, start, length)) if first_axis is axis:
            return tracer.add("narrow", x, axis, offset.tensor + start.tensor, length)
    parts = last_axis_parts(value)
    if parts and all(part.op == "view" and part.inputs[0].shape[-1:] == part.shape[-1:] for part in parts):
        sources = [part.inputs[0] for part in parts]
        if len({source.shape[:-1] for source in sources}) == 1 and sources[0].shape.count(VARIES) <= 1:
            return view_as(tracer, tracer.add("Concat", *sources, axis=-1), value)
    return None


def _rejoin_neighbours(tracer: Tracer, value: Value) -> Value | None:
    spans = [span(part) for part in last_axis_parts(value)]
    if spans and all(left[0] is right[0] and left[2] == right[1] for left, right in pairwise(spans)):
        whole, start, _ = spans[0]
        return tracer.add("narrow", whole, whole.rank - 1, start, value.shape[-1])
    return None


def _join_before_arithmetic(tracer: Tracer, value: Value) -> Value | None:
    """Makes one normaliser of those of several sensors, and one layer of the heads of several branches."""
    parts = last_axis_parts(value)
    if not parts or any(part.op != parts[0].op for part in parts):
        return None
    op = parts[0].op
    if op == "linear" and len({part.inputs[0] for part in parts}) == 1:
        weight, bias = (torch.cat([part.inputs[index].tensor for part in parts]) for index in (1, 2))
        return tracer.add("linear", parts[0].inputs[0], weight, bias)
    if op == "clamp" and len({part.inputs[1:] for part in parts}) == 1:
        return tracer.add(op, tracer.add("Concat", *(part.inputs[0] for part in parts), axis=-1), *parts[0].inputs[1:])
    if op in ("Add", "Sub", "Mul", "divide") and all(map(has_one_constant_a_column, parts)):
        constants = torch.cat([part.inputs[1].tensor.reshape(-1).expand(part.shape[-1]) for part in parts])
        return tracer.add(op, tracer.add("Concat", *(part.inputs[0] for part in parts), axis=-1), constants)
    return None


def has_one_constant_a_column(arithmetic: Value) -> bool:
    x, constant = arithmetic.inputs
    is_a_row = constant.is_constant and set(constant.shape[:-1]) <= {1}
    return is_a_row and x.has_shape_of(arithmetic) and constant.dtype == x.dtype


RULES: tuple[Rule, ...] = (
    _drop_identities,
    _to_views,
    _to_narrows,
    _cut_before_reshaping,
    _rejoin_neighbours,
    _join_before_arithmetic,
)
