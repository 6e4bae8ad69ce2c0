import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from policy_broker.compiler.graph_limits import Cost


def size_of_inputs(*inputs: Any, **_: Any) -> Cost:
    return Cost(sum(tensor.numel() for tensor in inputs if isinstance(tensor, Tensor)))


def size_of_broadcast(*inputs: Any, **_: Any) -> Cost:
    return Cost(math.prod(np.broadcast_shapes(*(tensor.shape for tensor in inputs if isinstance(tensor, Tensor)))))


def free(*_: Any, **__: Any) -> Cost:
    return Cost(0)


@dataclass(frozen=True, slots=True)
class Operator:
    # Takes a node's inputs by position and its attributes by their ONNX names. Never changes an input.
    run: Callable[..., Any]
    # Takes the same, and bounds what `run` would cost.
    cost: Callable[..., Cost] = size_of_inputs
    # The inputs that set the result's shape. They arrive as Python lists or numbers, and may not depend on data.
    sizing: tuple[int, ...] = ()
    # Whether `run` takes a Noise before the inputs.
    is_random: bool = False
    # Like `run`, for when nothing else needs the first input and the result has its shape and type.
    in_place: Callable[..., Any] | None = None
