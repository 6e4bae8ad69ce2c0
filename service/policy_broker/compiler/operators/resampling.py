"""Operators that change an image's resolution, or read it between its pixels."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from policy_broker.compiler.graph_limits import Cost
from policy_broker.compiler.operators.operator import Operator

# Interpolating one element takes about as long as this many multiplications in a matrix product.
_EFFORT = 64
_LINEAR_BY_RANK = {3: "linear", 4: "bilinear", 5: "trilinear"}


def resize(
    x: Tensor,
    _roi: list[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    axes: Sequence[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    extrapolation_value: float = 0,
) -> Tensor:
    """The forms that Torch has, through Torch, so that a policy meets the very pixels that it was trained on."""
    coordinates = coordinate_transformation_mode
    _require("mode", mode, "nearest", "linear", "cubic")
    _require("keep_aspect_ratio_policy", keep_aspect_ratio_policy, "stretch")
    lengths, factors = _target(x, scales, sizes, axes)
    size = None if factors else lengths
    if mode == "nearest":
        _require("coordinate_transformation_mode", coordinates, "asymmetric")
        _require("nearest_mode", nearest_mode, "floor")
        return functional.interpolate(x, size, factors)
    if coordinates == "pytorch_half_pixel" and 1 not in lengths:
        coordinates = "half_pixel"
    _require("coordinate_transformation_mode", coordinates, "half_pixel", *([] if antialias else ["align_corners"]))
    if mode == "cubic" or antialias:
        _require("exclude_outside", exclude_outside, antialias)
    if mode == "cubic":
        _require("cubic_coeff_a", cubic_coeff_a, -0.5 if antialias else -0.75)
    torch_mode = "bicubic" if mode == "cubic" else _LINEAR_BY_RANK[x.dim()]
    return functional.interpolate(
        x, size, factors, torch_mode, coordinates == "align_corners", antialias=bool(antialias)
    )


def _require(attribute: str, given: object, *supported: object) -> None:
    if given not in supported:
        raise ValueError(f"{attribute} {given!r} is not supported here, only {' or '.join(map(repr, supported))}")


def _target(
    x: Tensor, scales: Sequence[float] | None, sizes: Sequence[int] | None, axes: Sequence[int] | None
) -> tuple[list[int], list[float] | None]:
    """For the axes after batch and channels: the new lengths, and the scales if the node gives those."""
    if not (sizes or scales):
        raise ValueError("it has neither scales nor sizes; export it with opset 11 or later")
    unchanged: list[Any] = list(x.shape) if sizes else [1] * x.dim()
    wanted = unchanged.copy()
    for axis, amount in zip(axes or range(x.dim()), sizes or scales or (), strict=True):
        wanted[axis] = amount
    if not 3 <= x.dim() <= 5 or wanted[:2] != unchanged[:2]:
        raise ValueError("only the one to three axes after batch and channels can be resized")
    if sizes:
        return wanted[2:], None
    factors = list(map(_before_rounding, wanted[2:]))
    return [math.floor(length * factor) for length, factor in zip(x.shape[2:], factors, strict=True)], factors


def _before_rounding(scale: float) -> float:
    """The file holds 0.7 as a float32 just below it, which would make 6 pixels of 10 where Torch made 7."""
    simple = float(Fraction(scale).limit_denominator(1000))
    return simple if float(np.float32(simple)) == scale else scale


def _resize_cost(
    x: Tensor, _roi: Any = None, scales: Any = None, sizes: Any = None, *, axes: Any = None, **_: Any
) -> Cost:
    lengths, _factors = _target(x, scales, sizes, axes)
    # Torch may resize one axis at a time, and makes its tables for an empty batch too.
    elements = max(1, x.shape[:2].numel()) * math.prod(map(max, x.shape[2:], lengths))
    return Cost(elements, elements * _EFFORT)


def upsample(x: Tensor, scales: Sequence[float], *, mode: str = "nearest") -> Tensor:
    """What opset 9, which ML-Agents exports, has in place of Resize."""
    _require("mode", mode, "nearest")
    return resize(x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Tensor:
    torch_mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(x, grid, torch_mode, padding_mode, bool(align_corners))


def _grid_sample_cost(x: Tensor, grid: Tensor, **_: Any) -> Cost:
    elements = x.shape[1] * grid.shape[:-1].numel()
    return Cost(elements, elements * _EFFORT)


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    _require("mode", mode, "DCR", "CRD")
    if mode == "DCR":
        x = x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    by_channel = torch.unflatten(functional.pixel_unshuffle(x, blocksize), 1, (-1, blocksize**2))
    return by_channel.transpose(1, 2).flatten(1, 2)


OPERATORS = {
    "DepthToSpace": Operator(depth_to_space),
    "GridSample": Operator(grid_sample, _grid_sample_cost),
    "Resize": Operator(resize, _resize_cost, sizing=(1, 2, 3)),
    "SpaceToDepth": Operator(space_to_depth),
    "Upsample": Operator(upsample, lambda x, scales, **_: _resize_cost(x, None, scales), sizing=(1,)),
}
