"""Layers with their weights laid out in advance for the library that runs them fastest on a CPU.

The thresholds are measured crossovers. Either side of one gives the same result, to within rounding.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from policy_broker.compiler import onednn
from policy_broker.compiler.onednn import Kernel
from policy_broker.compiler.operators import ALL_OPERATORS
from policy_broker.compiler.operators.entities import packed_attention
from policy_broker.compiler.operators.windows import Window, convolution_window, convolve
from policy_broker.compiler.values import VARIES, Value

# On Intel's processors with AVX-512, the BLAS behind addmm matches oneDNN and is cheaper to call, for all but the
# largest layers. It also gives equal rows equal bits at any width above 1.
_HAS_TUNED_BLAS = (
    torch.backends.mkl.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
)
_LARGE_LAYER = 2**21
# Elsewhere oneDNN multiplies about twice as fast, but a call costs 30 us more inside a server. BLAS repacks the weights
# in every call, which takes as long as multiplying a few more rows.
_ONEDNN_MULTIPLICATIONS = 3_000_000
_REPACKING_ROWS = 8
# BLAS reads a narrow layer's weights faster by rows, and a wide one's by columns.
_NARROW_LAYER = 32
# In floats. BLAS rounds equal rows differently if their widths put them at different alignments, so an odd layer is
# widened with zeros.
_CACHE_LINE = 16
_SHORT_VECTOR = 4
# Up to this many weights, a convolution written out as a matrix beats the cost of a call to oneDNN.
_SMALL_MATRIX = 2**14
_SMALL_IMAGE = 2**10
_LARGE_POOLED_IMAGE = 64
_SMALL_WINDOWS = (2, 3)
# Torch runs these 32 elements at a time, and any that are left over through other code, which rounds differently.
_WITH_SCALAR_TAIL = ("Celu", "Elu", "Gelu", "Mish", "Selu", "Sigmoid", "Softplus", "silu")
_VECTOR_STEP = 32


def prepared_kernel(value: Value, device: torch.device) -> Callable[..., Tensor] | None:
    """A function of the value's inputs that are not constant, for the layers that have one."""
    if device.type != "cpu" or value.dtype != torch.float32:
        return None
    if not value.inputs or value.inputs[0].is_constant:
        return None
    if VARIES in value.inputs[0].shape[1:] or 0 in value.inputs[0].shape + value.shape:
        return None
    match value:
        case Value("linear", (x, weight, bias)):
            layer, shape = _linear(weight.tensor, bias.tensor), value.shape[1:]
            return layer if x.rank == 2 else lambda x: layer(x.flatten(0, -2)).view(-1, *shape)
        case Value("entity_attention", (_, absent, *weights), attributes) if not absent.is_constant:
            project, mix = (_linear(weight.tensor, bias.tensor) for weight, bias in (weights[:2], weights[2:]))
            return packed_attention(project, mix, value.shape[1], **attributes)
        case Value("Conv", (x, *parameters)) if x.rank == 4 and all(source.is_constant for source in parameters):
            return _convolution(value)
        case Value("MaxPool", (x,)) if x.rank == 4 and math.prod(x.shape[2:]) >= _LARGE_POOLED_IMAGE:
            return _max_pool(value)
        case Value("LayerNormalization", (x,), {"epsilon": epsilon}):
            # Torch's kernel is quicker with a scale and a bias than without.
            shape, ones, zeros = x.shape[-1:], torch.ones(x.shape[-1]), torch.zeros(x.shape[-1])
            return lambda x: torch.layer_norm(x, shape, ones, zeros, epsilon)
        case Value(op, (x,), attributes) if op in _WITH_SCALAR_TAIL and math.prod(x.shape[1:]) % _VECTOR_STEP:
            kernel = _in_whole_vectors(partial(ALL_OPERATORS[op].run, **attributes))
            return (lambda x: kernel(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)) if x.rank == 4 else kernel
    return None


def _in_whole_vectors(function: Kernel) -> Kernel:
    """Leaves no elements over for the scalar code, so that equal rows give equal bits wherever they are in a batch."""

    def run(x: Tensor) -> Tensor:
        count = x.numel()
        if count % _VECTOR_STEP == 0:
            return function(x)
        return function(torch.constant_pad_nd(x.reshape(-1), (0, -count % _VECTOR_STEP)))[:count].view(x.shape)

    return run


def _linear(weight: Tensor, bias: Tensor) -> Kernel:
    """For a matrix of rows."""
    outputs, inputs = weight.shape
    if _HAS_TUNED_BLAS and outputs > 1 and weight.numel() < _LARGE_LAYER:
        return _blas(weight.t().contiguous(), bias)
    is_by_rows = inputs % _CACHE_LINE == 0 and outputs > 1 and (outputs <= _NARROW_LAYER or outputs % _SHORT_VECTOR)
    if not is_by_rows and (spare := max(_CACHE_LINE - outputs, -outputs % _SHORT_VECTOR)):
        wider = _linear(functional.pad(weight, (0, 0, 0, spare)), functional.pad(bias, (0, spare)))
        return lambda x: wider(x).narrow(1, 0, outputs)

    crossover = max(2, _ONEDNN_MULTIPLICATIONS // weight.numel() - _REPACKING_ROWS)
    blas = _blas(weight.contiguous().t() if is_by_rows or crossover <= 2 else weight.t().contiguous(), bias)
    packed = onednn.linear(weight, bias.contiguous(), blas)
    return lambda x: blas(x) if x.shape[0] < crossover else packed(x)


def _blas(columns: Tensor, bias: Tensor) -> Kernel:
    addmm = torch.addmm
    return lambda x: addmm(bias, x, columns)


def _convolution(value: Value) -> Kernel | None:
    x, weight, *bias = (source.tensor.contiguous() for source in value.inputs)
    image, result = x.shape[1:], value.shape[1:]
    if math.prod(image) * math.prod(result) <= _SMALL_MATRIX and math.prod(image) <= _SMALL_IMAGE:
        return _convolution_as_matrix(value, weight, bias[0] if bias else torch.zeros(len(weight)))
    window = convolution_window(x, weight, **value.attributes)
    if window.before != window.after or value.attributes.get("group", 1) != 1:
        return None
    offsets, attributes = bias[0] if bias else None, value.attributes
    return onednn.convolution(weight, offsets, window, image, lambda x: convolve(x, weight, offsets, **attributes))


def _convolution_as_matrix(value: Value, weight: Tensor, bias: Tensor) -> Kernel:
    (channels, height, width), (filters, rows, columns) = value.inputs[0].shape[1:], value.shape[1:]
    size = channels * height * width
    impulses = torch.eye(size).view(size, height, width, channels).permute(0, 3, 1, 2)
    responses = convolve(impulses, weight, **value.attributes).permute(0, 2, 3, 1).reshape(size, -1)
    layer = _linear(responses.t(), bias.repeat(rows * columns))
    channels_last = (1, columns * filters, filters)

    def run(x: Tensor) -> Tensor:
        flat = layer(x.permute(0, 2, 3, 1).reshape(-1, size))
        return flat.as_strided((flat.shape[0], filters, rows, columns), (flat.stride(0), *channels_last))

    return run


def _max_pool(value: Value) -> Kernel | None:
    """Torch's pooling also works out where each maximum was. Maxima of rows, then of columns, take half the time."""
    sliding = {name: setting for name, setting in value.attributes.items() if name != "storage_order"}
    if sliding.pop("ceil_mode", 0):
        return None
    window = Window.over(value.inputs[0].tensor, **sliding)
    if any(window.before + window.after) or max(window.dilations) > 1 or not set(window.sizes) <= set(_SMALL_WINDOWS):
        return None
    axes = list(zip((2, 3), window.sizes, window.strides, strict=True))

    def run(x: Tensor) -> Tensor:
        for axis, size, stride in axes:
            first, second, *others = x.unfold(axis, size, stride).unbind(-1)
            x = torch.maximum(first, second)
            for other in others:
                torch.maximum(x, other, out=x)
        return x

    return run
