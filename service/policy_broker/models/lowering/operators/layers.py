"""Matrix products, convolutions, pooling, normalisation and attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from policy_broker.models.lowering.limits import Cost
from policy_broker.models.lowering.operators.operator import Operator, size_of_broadcast

# At a stride of some thousands, Torch's transposed convolution crashes the process.
_LONGEST_TRANSPOSED_STRIDE = 64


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


@dataclass(frozen=True, slots=True)
class Window:
    """How a kernel slides over the spatial axes."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @classmethod
    def over(
        cls,
        x: Tensor,
        kernel_shape: Sequence[int],
        *,
        auto_pad: str = "NOTSET",
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
    ) -> "Window":
        count = len(kernel_shape)
        strides, dilations, pads = strides or [1] * count, dilations or [1] * count, pads or [0] * 2 * count
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            totals = [
                max(0, (math.ceil(length / stride) - 1) * stride + (size - 1) * dilation + 1 - length)
                for length, size, stride, dilation in zip(x.shape[2:], kernel_shape, strides, dilations, strict=True)
            ]
            less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
            pads = less + more if auto_pad == "SAME_UPPER" else more + less
        lengths = {count, x.dim() - 2, len(strides), len(dilations), len(pads) / 2}
        if len(lengths) > 1 or count not in (1, 2, 3) or min(*kernel_shape, *strides, *dilations) < 1 or min(pads) < 0:
            raise ValueError("its kernel, strides, dilations and pads do not describe a window over its input")
        return cls(tuple(kernel_shape), tuple(strides), tuple(dilations), tuple(pads[:count]), tuple(pads[count:]))

    def padded(self, x: Tensor, value: float = 0) -> Tensor:
        amounts = [amount for pair in zip(self.before[::-1], self.after[::-1], strict=True) for amount in pair]
        return functional.pad(x, amounts, value=value) if any(amounts) else x

    def cost(self, x: Tensor, channels: int, depth: int) -> Cost:
        lengths = [sum(parts) for parts in zip(x.shape[2:], self.before, self.after, strict=True)]
        places = math.prod(math.ceil(length / stride) for length, stride in zip(lengths, self.strides, strict=True))
        results = len(x) * channels * places
        padded = len(x) * x.shape[1] * math.prod(lengths) if any(self.before + self.after) else 0
        return Cost(results + padded, results * depth * math.prod(self.sizes))


def convolution_window(
    x: Tensor, weight: Tensor, *, kernel_shape: Any = None, group: int = 1, **sliding: Any
) -> Window:
    return Window.over(x, weight.shape[2:], **sliding)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    window = convolution_window(x, weight, **attributes)
    none = [0] * len(window.sizes)
    x, padding = (x, list(window.before)) if window.before == window.after else (window.padded(x), none)
    return torch.convolution(
        x, weight, bias, window.strides, padding, window.dilations, False, none, attributes.get("group", 1)
    )


def _convolution_cost(x: Tensor, weight: Tensor, _bias: Tensor | None = None, **attributes: Any) -> Cost:
    return convolution_window(x, weight, **attributes).cost(x, len(weight), weight.shape[1])


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    **attributes: Any,
) -> Tensor:
    window = convolution_window(x, weight, **attributes)
    if output_shape or attributes.get("auto_pad", "").startswith("SAME"):
        raise ValueError("output_shape and auto_pad are not supported; give pads")
    if max(window.strides) > _LONGEST_TRANSPOSED_STRIDE:
        raise ValueError(f"strides above {_LONGEST_TRANSPOSED_STRIDE} are not supported")
    none = [0] * len(window.sizes)
    whole = torch.convolution(
        x,
        weight,
        bias,
        window.strides,
        none,
        window.dilations,
        True,
        output_padding or none,
        attributes.get("group", 1),
    )
    for axis, (before, after) in enumerate(zip(window.before, window.after, strict=True), 2):
        whole = whole.narrow(axis, before, whole.shape[axis] - before - after)
    return whole


def _transposed_cost(
    x: Tensor, weight: Tensor, *_: Any, output_padding: Any = None, output_shape: Any = None, **attributes: Any
) -> Cost:
    window = convolution_window(x, weight, **attributes)
    # Torch takes only an output_padding below the stride or the dilation, so this leaves room for it.
    spans = zip(x.shape[2:], window.strides, window.sizes, window.dilations, strict=True)
    places = math.prod(length * stride + size * dilation for length, stride, size, dilation in spans)
    channels = weight.shape[1] * attributes.get("group", 1)
    # Each input place first gives a whole kernel of results.
    spread = x.shape[2:].numel() * math.prod(window.sizes)
    return product_cost(max(1, len(x)) * channels * (places + spread), len(weight))


def _pooling_cost(
    x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, storage_order: int = 0, **sliding: Any
) -> Cost:
    # Pooling is far slower for each element than a matrix product.
    return Window.over(x, **sliding).cost(x, x.shape[1], depth=64)


def max_pool(x: Tensor, *, ceil_mode: int = 0, storage_order: int = 0, **sliding: Any) -> Tensor:
    window = Window.over(x, **sliding)
    pool = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)[len(window.sizes) - 1]
    if ceil_mode and window.before == window.after:
        return pool(x, window.sizes, window.strides, window.before, window.dilations, True)
    return pool(window.padded(x, -math.inf), window.sizes, window.strides, 0, window.dilations, bool(ceil_mode))


def average_pool(x: Tensor, *, ceil_mode: int = 0, count_include_pad: int = 0, **sliding: Any) -> Tensor:
    window = Window.over(x, **sliding)
    if max(window.dilations) > 1:
        raise ValueError("dilations are not supported")
    pool = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[len(window.sizes) - 1]
    if window.before == window.after:
        return pool(x, window.sizes, window.strides, window.before, bool(ceil_mode), bool(count_include_pad))
    means = pool(window.padded(x), window.sizes, window.strides, 0, bool(ceil_mode))
    if count_include_pad:
        return means
    return means / pool(window.padded(torch.ones_like(x[:1, :1])), window.sizes, window.strides, 0, bool(ceil_mode))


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
    "AveragePool": Operator(average_pool, _pooling_cost),
    "BatchNormalization": Operator(batch_norm),
    "Conv": Operator(convolve, _convolution_cost),
    "ConvTranspose": Operator(convolve_transposed, _transposed_cost),
    "Einsum": Operator(lambda *operands, equation: torch.einsum(equation, *operands), _einsum_cost),
    "Gemm": Operator(gemm, _gemm_cost),
    "GlobalAveragePool": Operator(lambda x: x.mean(list(range(2, x.dim())), keepdim=True)),
    "GlobalMaxPool": Operator(lambda x: x.amax(list(range(2, x.dim())), keepdim=True)),
    "GroupNormalization": Operator(group_norm),
    "InstanceNormalization": Operator(instance_norm),
    "LayerNormalization": Operator(layer_norm),
    "MatMul": Operator(torch.matmul, _matmul_cost),
    "MaxPool": Operator(max_pool, _pooling_cost),
    "RMSNormalization": Operator(rms_norm, size_of_broadcast),
}
