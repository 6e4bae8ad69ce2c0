"""Operators that work along axes."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from policy_broker.compiler.graph_limits import Cost
from policy_broker.compiler.operators.operator import Operator

Reducer = Callable[[Tensor, list[int], bool], Tensor]


def _size_without_empty_axes(x: Tensor, *_: Any, **__: Any) -> Cost:
    """Reducing an empty axis makes something of nothing."""
    return Cost(math.prod(max(1, size) for size in x.shape))


def _reduction(reducer: Reducer) -> Operator:
    def run(
        x: Tensor, axes: list[int] | int | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        axes = [axes] if isinstance(axes, int) else axes
        if not axes and noop_with_empty_axes:
            return reducer(x.unsqueeze(0), [0], False).to(x.dtype)
        return reducer(x, axes or list(range(x.dim())), bool(keepdims)).to(x.dtype)

    return Operator(run, _size_without_empty_axes, sizing=(1,))


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keep else x.squeeze(axes)


def _index_of(extreme: Callable[[Tensor, int, bool], Tensor]) -> Operator:
    def run(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - extreme(x.flip(axis), axis, bool(keepdims))
        return extreme(x, axis, bool(keepdims))

    return Operator(run)


def _normalising(normalise: Callable[[Tensor, int], Tensor]) -> Operator:
    # Before opset 13 these work on all axes from `axis` on, which the reader marks with `to_last_axis`.
    def run(x: Tensor, *, axis: int = -1, to_last_axis: bool = False) -> Tensor:
        return normalise(x.flatten(axis), -1).reshape(x.shape) if to_last_axis else normalise(x, axis)

    return Operator(run)


def cumulative_sum(x: Tensor, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis[0] if isinstance(axis, list) else axis
    sums = (x.flip(axis) if reverse else x).cumsum(axis, dtype=x.dtype)
    if exclusive:
        sums = sums.roll(1, axis)
        sums.narrow(axis, 0, 1).zero_()
    return sums.flip(axis) if reverse else sums


def top_k(
    x: Tensor, count: list[int] | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    # ONNX breaks ties by the lower index, which torch.topk does not promise.
    values, indices = x.sort(dim=axis, descending=bool(largest), stable=True)
    count = count[0] if isinstance(count, list) else count
    return values.narrow(axis, 0, count), indices.narrow(axis, 0, count)


OPERATORS = {
    "ArgMax": _index_of(torch.argmax),
    "ArgMin": _index_of(torch.argmin),
    "CumSum": Operator(cumulative_sum, sizing=(1,)),
    "LogSoftmax": _normalising(torch.log_softmax),
    "ReduceL1": _reduction(lambda x, axes, keep: x.abs().sum(axes, keep)),
    "ReduceL2": _reduction(lambda x, axes, keep: x.square().sum(axes, keep).sqrt()),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, axes, keep: x.square().sum(axes, keep)),
    "Softmax": _normalising(torch.softmax),
    "TopK": Operator(top_k, sizing=(1,)),
}
