"""Layers with their weights laid out in advance for the library that runs them fastest on a CPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from policy_broker.models.lowering.operators.layers import Window, convolution_window
from policy_broker.models.lowering.values import VARIES, Value

Kernel = Callable[[Tensor], Tensor]

# oneDNN multiplies about twice as fast as the BLAS behind addmm, but a call costs 10 us more. BLAS repacks the weights
# in every call, which takes as long as multiplying a few more rows. Both figures are from measured crossovers.
_ONEDNN_MULTIPLICATIONS = 900_000
_REPACKING_ROWS = 8
# BLAS reads a narrow layer's weights faster by rows, and a wide one's by columns.
_NARROW_LAYER = 32
_TYPICAL_BATCH = 16


def prepared_kernel(value: Value, device: torch.device) -> Kernel | None:
    """A function of the value's first input alone, for the layers that have one."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available() or value.dtype != torch.float32:
        return None
    match value:
        case Value("linear", (x, weight, bias)) if VARIES not in x.shape[1:] and weight.tensor.numel():
            return _linear(weight.tensor.contiguous(), bias.tensor.contiguous(), x.shape[1:-1])
        case Value("Conv", (x, weight, *bias), attributes) if x.rank == 4 and VARIES not in x.shape[1:]:
            window = convolution_window(x.tensor, weight.tensor, **attributes)
            is_plain = window.before == window.after and attributes.get("group", 1) == 1
            if is_plain and weight.tensor.numel() and all(source.is_constant for source in (weight, *bias)):
                return _convolution(weight.tensor, bias[0].tensor.contiguous() if bias else None, window, x.shape[1:])
    return None


def _linear(weight: Tensor, bias: Tensor, inner_axes: tuple[int, ...]) -> Kernel:
    rows_an_agent = max(1, math.prod(inner_axes))
    crossover = max(2, _ONEDNN_MULTIPLICATIONS // weight.numel() - _REPACKING_ROWS) / rows_an_agent
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH * rows_an_agent)
    onednn = torch.ops.mkldnn._linear_pointwise.default
    addmm, linear = torch.addmm, torch.nn.functional.linear
    columns = weight.t() if len(weight) <= _NARROW_LAYER or crossover <= 2 else weight.t().contiguous()
    weight = columns.t()

    def run(x: Tensor) -> Tensor:
        if x.shape[0] >= crossover:
            result: Tensor = onednn(x, packed, bias, "none", [], "")
            return result
        return linear(x, weight, bias) if inner_axes else addmm(bias, x, columns)

    return run


def _convolution(weight: Tensor, bias: Tensor | None, window: Window, image: tuple[int, ...]) -> Kernel:
    sliding = (list(window.before), list(window.strides), list(window.dilations), 1)
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight.contiguous(), *sliding, [_TYPICAL_BATCH, *image])
    onednn = torch.ops.mkldnn._convolution_pointwise.default

    def run(x: Tensor) -> Tensor:
        result: Tensor = onednn(x.contiguous(memory_format=torch.channels_last), packed, bias, *sliding, "none", [], "")
        return result

    return run
