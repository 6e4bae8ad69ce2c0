"""Rewrites an archive's nodes, so that it draws from the policy's noise and runs safely on any device."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, fx

from policy_broker.compiler.operators.indices import checked_indices
from policy_broker.compiler.operators.random import multinomial
from policy_broker.inference.interface import ModelRefusedError
from policy_broker.inference.noise import Noise

# Not an argument of the module, because its subgraphs need it too.
_NOISE: ContextVar[Noise] = ContextVar("noise")


def _normal(noise: Noise, mean: Tensor | float, std: Tensor | float = 1.0, size: Any = None, **_: Any) -> Tensor:
    shape = size or torch.broadcast_shapes(*(part.shape for part in (mean, std) if isinstance(part, Tensor)))
    return mean + noise.normal(shape) * std


def _fill_normal(noise: Noise, like: Tensor, mean: float = 0, std: float = 1, **_: Any) -> Tensor:
    return noise.normal(like.shape) * std + mean


def _multinomial(noise: Noise, chances: Tensor, count: int, replacement: bool = False, **_: Any) -> Tensor:
    if count > 1 and not replacement:
        raise ValueError("multinomial without replacement is not supported")
    drawn = multinomial(noise, chances.reshape(-1, chances.shape[-1]).log(), sample_size=count)
    return drawn.long().reshape(*chances.shape[:-1], count)


_DRAWS: dict[str, Callable[..., Tensor]] = {
    "randn": lambda noise, shape, **_: noise.normal(shape),
    "randn_like": lambda noise, like, **_: noise.normal(like.shape),
    "rand": lambda noise, shape, **_: noise.uniform(shape),
    "rand_like": lambda noise, like, **_: noise.uniform(like.shape),
    "normal": _normal,
    "normal_": _fill_normal,
    "normal_functional": _fill_normal,
    "multinomial": _multinomial,
}
# Torch tags these as random for the sake of a dropout that is off outside training.
_RANDOM_IN_TRAINING = ("dropout", "lstm", "gru", "rnn_", "scaled_dot_product")
_COUNTING_FROM_END = ("index_fill", "put", "take", "take_along_dim")
# On a GPU these check their data with a device-side assert, each by rules of its own.
_SAFE_ON_CPU = ("_assert_async", "embedding_bag", "_loss", "max_unpool", "repeat_interleave", "segment_reduce")


def adapted(module: fx.GraphModule) -> Callable[..., Any]:
    """The module as a function of a Noise and its inputs. It runs on the device of the Noise."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in list(part.graph.nodes):
                if hasattr(node.target, "overloadpacket"):
                    _adapt(node)
            part.recompile()

    def run(noise: Noise, *inputs: Tensor) -> Any:
        _NOISE.set(noise)
        return module.forward(*inputs)

    return run


def _adapt(node: fx.Node) -> None:
    operator: Any = node.target
    name = operator.overloadpacket.__name__
    types = {argument.name: str(argument.type) for argument in operator._schema.arguments}
    with node.graph.inserting_before(node):
        if "device" in types:
            device = node.graph.call_function(_device)
            if (position := list(types).index("device")) < len(node.args):
                node.update_arg(position, device)
            else:
                node.update_kwarg("device", device)
        if torch.Tag.nondeterministic_seeded in operator.tags:
            if name == "dropout" and all(node.args[1:]):
                raise ModelRefusedError("it was exported in training mode; call eval() first")
            if name in _DRAWS:
                node.target, node.args = _DRAWS[name], (node.graph.call_function(_noise), *node.args)
            elif not any(part in name for part in _RANDOM_IN_TRAINING):
                raise ModelRefusedError(f"it draws with {name}; the draws that are supported are {', '.join(_DRAWS)}")
        elif any(part in name for part in _SAFE_ON_CPU):
            node.target = _on_cpu(operator)
        elif name == "one_hot" or "Tensor" in types.get("index", types.get("indices", "")):
            arguments = dict(zip(types, node.args, strict=False), **node.kwargs)
            node.graph.call_function(_check_lookup, (name.rstrip("_"), arguments))


def _noise() -> Noise:
    return _NOISE.get()


def _device() -> torch.device:
    return _NOISE.get().device


def _on_cpu(operator: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _map_tensors((args, kwargs), Tensor.cpu)
        return _map_tensors(operator(*args, **kwargs), lambda tensor: tensor.to(_device()))

    return run


def _map_tensors(nest: Any, function: Callable[[Tensor], Tensor]) -> Any:
    return fx.node.map_aggregate(nest, lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf)


def _check_lookup(name: str, arguments: dict[str, Any]) -> None:
    match arguments:
        case {"self": indices} if name == "one_hot":
            classes = arguments.get("num_classes", -1)
            checked_indices(indices, classes if classes >= 0 else int(indices.max()) + 1, from_end=False)
        case {"weight": table, "indices": indices}:
            checked_indices(indices, len(table), from_end=False)
        case {"self": x, "indices": [*subscripts]}:
            axis = 0
            for indices in subscripts:
                is_mask = indices is not None and indices.dtype in (torch.bool, torch.uint8)
                if indices is not None and not is_mask:
                    checked_indices(indices, x.shape[axis])
                axis += indices.dim() if is_mask else 1
        case {"self": x, "index": indices} | {"self": x, "indices": indices}:
            length = x.numel() if arguments.get("dim") is None or not x.dim() else x.shape[arguments["dim"]]
            checked_indices(indices, length, from_end=name in _COUNTING_FROM_END)
