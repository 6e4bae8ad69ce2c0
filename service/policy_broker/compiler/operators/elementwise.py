"""Operators that work element by element, with broadcasting."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from policy_broker.compiler.graph_limits import Cost
from policy_broker.compiler.operators.dtypes import torch_dtype
from policy_broker.compiler.operators.operator import Operator, size_of_broadcast


def div(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.div(a, b)
    # The lowest integer over -1 traps in the processor, and would end the process.
    negates = b == -1
    return torch.where(negates, -a, torch.div(a, torch.where(negates, 1, b), rounding_mode="trunc")).to(a.dtype)


def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if not b.is_floating_point():
        b = torch.where(b == -1, 1, b)
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


def power(base: Tensor, exponent: Tensor) -> Tensor:
    return torch.pow(base, exponent).to(base.dtype)


def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x if low is None and high is None else torch.clamp(x, low, high)


def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


def leaky_relu_in_place(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu_(x, alpha)


def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return functional.elu(x, alpha) * gamma


def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp_(0, 1)


def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def cast(x: Tensor, *, to: int, **_for_float8: Any) -> Tensor:
    return x.to(torch_dtype(to))


def cast_like(x: Tensor, like: Tensor, **_for_float8: Any) -> Tensor:
    return x.to(like.dtype)


def dropout(x: Tensor, _ratio: Tensor | None = None, training: bool = False, **_: Any) -> Tensor:
    if training:
        raise ValueError("it was exported in training mode")
    return x


def _size_of_pair(a: Tensor, b: Tensor) -> Cost:
    """Fails for a third operand, which Torch's add and sub would take for a factor."""
    return size_of_broadcast(a, b)


def _broadcasting(run: Callable[..., Tensor], in_place: Callable[..., Tensor] | None = None) -> Operator:
    return Operator(run, size_of_broadcast, in_place=in_place)


OPERATORS = {
    "Abs": Operator(torch.abs),
    "Acos": Operator(torch.acos),
    "Acosh": Operator(torch.acosh),
    "Add": Operator(torch.add, _size_of_pair, in_place=Tensor.add_),
    "And": _broadcasting(torch.logical_and),
    "Asin": Operator(torch.asin),
    "Asinh": Operator(torch.asinh),
    "Atan": Operator(torch.atan),
    "Atanh": Operator(torch.atanh),
    "BitwiseAnd": _broadcasting(torch.bitwise_and),
    "BitwiseNot": Operator(torch.bitwise_not),
    "BitwiseOr": _broadcasting(torch.bitwise_or),
    "BitwiseXor": _broadcasting(torch.bitwise_xor),
    "Cast": Operator(cast),
    "CastLike": Operator(cast_like),
    "Ceil": Operator(torch.ceil),
    "Celu": Operator(lambda x, *, alpha=1.0: functional.celu(x, alpha)),
    "Clip": _broadcasting(clip),
    "Cos": Operator(torch.cos),
    "Cosh": Operator(torch.cosh),
    "Div": _broadcasting(div),
    "Dropout": Operator(dropout, sizing=(2,)),
    "Elu": Operator(lambda x, *, alpha=1.0: functional.elu(x, alpha)),
    "Equal": _broadcasting(torch.eq),
    "Erf": Operator(torch.erf),
    "Exp": Operator(torch.exp, in_place=torch.exp_),
    "Floor": Operator(torch.floor),
    "Gelu": Operator(functional.gelu),
    "Greater": _broadcasting(torch.gt),
    "GreaterOrEqual": _broadcasting(torch.ge),
    "HardSigmoid": Operator(hard_sigmoid),
    "HardSwish": Operator(lambda x: functional.hardswish(x)),
    "Identity": Operator(lambda x: x),
    "IsInf": Operator(is_inf),
    "IsNaN": Operator(torch.isnan),
    "LeakyRelu": Operator(leaky_relu, in_place=leaky_relu_in_place),
    "Less": _broadcasting(torch.lt),
    "LessOrEqual": _broadcasting(torch.le),
    "Log": Operator(torch.log),
    "Max": _broadcasting(lambda *inputs: reduce(torch.maximum, inputs)),
    "Mean": _broadcasting(lambda *inputs: reduce(torch.add, inputs) / len(inputs)),
    "Min": _broadcasting(lambda *inputs: reduce(torch.minimum, inputs)),
    "Mish": Operator(lambda x: functional.mish(x)),
    "Mod": _broadcasting(mod),
    "Mul": _broadcasting(torch.mul, Tensor.mul_),
    "Neg": Operator(torch.neg),
    "Not": Operator(torch.logical_not),
    "Or": _broadcasting(torch.logical_or),
    "PRelu": _broadcasting(lambda x, slope: torch.where(x < 0, x * slope, x)),
    "Pow": _broadcasting(power),
    "Reciprocal": Operator(torch.reciprocal),
    "Relu": Operator(torch.relu, in_place=torch.relu_),
    "Round": Operator(torch.round),
    "Selu": Operator(selu),
    "Sigmoid": Operator(torch.sigmoid, in_place=torch.sigmoid_),
    "Sign": Operator(torch.sign),
    "Sin": Operator(torch.sin),
    "Sinh": Operator(torch.sinh),
    "Softplus": Operator(functional.softplus),
    "Softsign": Operator(functional.softsign),
    "Sqrt": Operator(torch.sqrt),
    "Sub": Operator(torch.sub, _size_of_pair, in_place=Tensor.sub_),
    "Sum": _broadcasting(lambda *inputs: reduce(torch.add, inputs)),
    "Swish": Operator(lambda x, *, alpha=1.0: x * torch.sigmoid(x * alpha)),
    "Tan": Operator(torch.tan),
    "Tanh": Operator(torch.tanh, in_place=torch.tanh_),
    "Where": _broadcasting(lambda condition, a, b: torch.where(condition, a, b)),
    "Xor": _broadcasting(torch.logical_xor),
}
