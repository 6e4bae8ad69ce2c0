"""Layers with weights prepacked for oneDNN. The only file that calls Torch's private operators for that.

They may be missing from a build of Torch, change between versions, or fail on a processor. So each layer is tried
against its plain form, which serves in its place from the first failure on.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from policy_broker.compiler.operators.windows import Window

Kernel = Callable[[Tensor], Tensor]

_TYPICAL_BATCH = 16
_TOLERANCE = 1e-3
# oneDNN reads planar images of few channels directly, which is cheaper than reordering a large batch of them.
_FEW_CHANNELS = 16
_LARGE_PLANAR_BATCH = 50_000


def linear(weight: Tensor, bias: Tensor, plain: Kernel) -> Kernel:
    """For a matrix of rows."""

    def prepare() -> Kernel:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_BATCH)
        multiply = torch.ops.mkldnn._linear_pointwise.default

        def run(x: Tensor) -> Tensor:
            rows = x.shape[0]
            if padding := _rounded_up(rows) - rows:
                x = torch.constant_pad_nd(x, (0, 0, 0, padding))
            result: Tensor = multiply(x, packed, bias, "none", [], "")
            return result[:rows] if padding else result

        return run

    return _with_fallback(prepare, plain, weight.shape[1:])


def convolution(weight: Tensor, bias: Tensor, window: Window, image: tuple[int, ...], plain: Kernel) -> Kernel:
    def prepare() -> Kernel:
        sliding = (list(window.before), list(window.strides), list(window.dilations), 1)
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *sliding, [_TYPICAL_BATCH, *image])
        convolve = torch.ops.mkldnn._convolution_pointwise.default

        def run(x: Tensor) -> Tensor:
            is_planar = image[0] < _FEW_CHANNELS and x.numel() >= _LARGE_PLANAR_BATCH and x.is_contiguous()
            # Given packed weights, oneDNN takes the channels last, and copies an input that is not so.
            result: Tensor = convolve(x, weight if is_planar else packed, bias, *sliding, "none", [], "")
            return result

        return run

    return _with_fallback(prepare, plain, image)


def _rounded_up(rows: int) -> int:
    """oneDNN spends 0.3 ms and 0.5 MB on code for each batch size that a layer meets, so it is shown only a few."""
    step = max(8, 2 ** (rows.bit_length() - 3)) if rows > _TYPICAL_BATCH else 1
    return -(-rows // step) * step


def _with_fallback(prepare: Callable[[], Kernel], plain: Kernel, row_shape: tuple[int, ...]) -> Kernel:
    sample = torch.rand((2, *row_shape), generator=torch.Generator().manual_seed(0))
    try:
        kernel = prepare()
        expected = plain(sample)
        if not (kernel(sample) - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            return plain
    except Exception:
        return plain

    def run(x: Tensor) -> Tensor:
        nonlocal kernel
        try:
            return kernel(x)
        except RuntimeError:
            kernel = plain
            return plain(x)

    return run
