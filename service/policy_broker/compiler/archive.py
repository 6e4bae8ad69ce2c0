"""Reads a torch.export archive. It runs as it is, as one operator, with its random draws taken from the policy."""

from collections.abc import Callable, Mapping
from io import BytesIO
from typing import Any

import torch
from torch import Tensor

from policy_broker.compiler.model_files import ModelFiles
from policy_broker.compiler.operators.random import multinomial
from policy_broker.compiler.source import DeclaredInput, without_duplicates
from policy_broker.compiler.tracing import Tracer
from policy_broker.compiler.values import Value
from policy_broker.compiler.weights import checked_weight
from policy_broker.inference.interface import ModelRefusedError
from policy_broker.inference.noise import Noise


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


_STATEFUL = "it changes its own state; export it after eval(), with its memory in recurrent_in and recurrent_out"


class ArchiveSource:
    format = "torch.export archive"

    def __init__(self, files: ModelFiles) -> None:
        exported = torch.export.load(BytesIO(files.read_model()))
        signature = exported.graph_signature
        if any(output.kind.name != "USER_OUTPUT" for output in signature.output_specs):
            raise ModelRefusedError(_STATEFUL)
        if exported.call_spec.out_spec.type is not dict or len(exported.call_spec.out_spec.context) != len(
            signature.output_specs
        ):
            raise ModelRefusedError("its result must be a dict of tensors by name, such as continuous_actions")
        self._output_names: list[str] = list(exported.call_spec.out_spec.context)

        stored = {**exported.state_dict, **exported.constants}
        self._module = exported.graph_module
        self._arguments: list[str | Tensor] = []
        self.inputs: dict[str, DeclaredInput] = {}
        for spec, node in zip(signature.input_specs, self._module.graph.find_nodes(op="placeholder"), strict=True):
            if spec.target is None:
                example = node.meta["val"]
                shape = tuple(length if isinstance(length, int) else None for length in example.shape)
                self.inputs[node.name] = DeclaredInput(shape, example.dtype)
                self._arguments.append(node.name)
            else:
                self._arguments.append(checked_weight(stored[spec.target].detach().cpu(), spec.target))
        self.weight_bytes = sum(weight.nbytes for weight in self._arguments if isinstance(weight, Tensor))
        _draw_from_noise(self._module)

    def trace(self, tracer: Tracer, feeds: Mapping[str, Value]) -> dict[str, Value]:
        if tracer.batch_sizes != (1,) and any(None not in declared.shape for declared in self.inputs.values()):
            raise ModelRefusedError("it was exported for a fixed batch size")
        # A module may write to its inputs, and the batch is not its own.
        arguments = [tracer.add("copy", feeds[part]) if isinstance(part, str) else part for part in self._arguments]
        weights = [part for part in self._arguments if isinstance(part, Tensor)]
        originals = [weight.clone() for weight in weights]
        results = tracer.add("call", *arguments, function=self._module.forward)
        if not all(map(torch.equal, weights, originals)):
            raise ModelRefusedError(_STATEFUL)
        return without_duplicates(
            {name: tracer.add("pick", results, index) for index, name in enumerate(self._output_names)}
        )


def _draw_from_noise(module: torch.fx.GraphModule) -> None:
    """Gives the module a Noise as its first argument, so that a seed and deterministic mode reach it."""
    graph = module.graph
    with graph.inserting_before():
        noise = graph.placeholder("policy_noise")
    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            name = node.target.overloadpacket.__name__
            if name == "dropout" and all(node.args[1:]):
                raise ModelRefusedError("it was exported in training mode; call eval() first")
            if name in _DRAWS:
                node.target, node.args = _DRAWS[name], (noise, *node.args)
            elif not any(part in name for part in _RANDOM_IN_TRAINING):
                raise ModelRefusedError(f"it draws with {name}; the draws that are supported are {', '.join(_DRAWS)}")
    module.recompile()
