"""Reads an ONNX file into nodes that mean the same whatever opset wrote them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError

from policy_broker.compiler.graph_limits import MAX_NODES
from policy_broker.compiler.inline_weights import without_weights
from policy_broker.compiler.model_files import ModelFiles
from policy_broker.compiler.operators import ONNX_OPERATORS
from policy_broker.compiler.operators.dtypes import torch_dtype
from policy_broker.compiler.source import DeclaredInput, Layout, without_duplicates
from policy_broker.compiler.tracing import Tracer
from policy_broker.compiler.values import Value
from policy_broker.compiler.weights import Weights, checked_weight
from policy_broker.inference.interface import ModelRefusedError
from policy_broker_client import tensor_names as names

OLDEST_OPSET = 7
_STANDARD_DOMAINS = ("", "ai.onnx")
_LFS_POINTER = b"version https://git-lfs"

# Attributes that later opsets turned into inputs, in the order of those inputs.
_NOW_INPUTS = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "Split": ("split",),
    "Squeeze": ("axes",),
    "TopK": ("k",),
    "Unsqueeze": ("axes",),
    **{op: ("axes",) for op in ONNX_OPERATORS if op.startswith("Reduce")},
}


@dataclass(frozen=True, slots=True)
class Node:
    op: str
    # A value's name, a constant, or None for an input that is left out.
    inputs: tuple[str | torch.Tensor | None, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class OnnxSource:
    def __init__(self, files: ModelFiles) -> None:
        model = _parse(files.read_model())
        graph = model.graph
        self._opset = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), 0)
        if not self._opset or not graph.output:
            raise ModelRefusedError("it holds no ONNX graph, or is only partly written")
        if self._opset < OLDEST_OPSET:
            raise ModelRefusedError(f"it uses opset {self._opset}; export it with opset {OLDEST_OPSET} or later")
        if max(len(graph.node), len(graph.initializer), len(graph.input), len(graph.output)) > MAX_NODES:
            raise ModelRefusedError(f"its graph passes the limit of {MAX_NODES:,} nodes")

        self._outputs = _served_outputs(graph)
        nodes, needed = _needed_for(graph, set(self._outputs.values()))
        _check_operators(nodes)
        weights = Weights(files)
        self._constants = {
            stored.name: weights.read(stored, stored.name) for stored in graph.initializer if stored.name in needed
        }
        self._nodes = [self._read_node(node, weights) for node in nodes]
        self.weight_bytes = weights.total_bytes

        stored_names = {stored.name for stored in graph.initializer}
        declared = [entry for entry in graph.input if entry.name not in stored_names]
        self._input_names = {names.canonical(entry.name): entry.name for entry in declared}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for source in node.inputs:
                if isinstance(source, str):
                    self._readers[source].append(node)
        self._is_own_export = model.producer_name == names.OWN_PRODUCER
        self.inputs = {names.canonical(entry.name): self._read_input(entry) for entry in declared}
        is_tensorflow = any(entry.name.endswith(names.TENSORFLOW_SUFFIX) for entry in declared)
        self.format = f"{'TensorFlow, ' if is_tensorflow else ''}ONNX opset {self._opset}"

    def trace(self, tracer: Tracer, feeds: Mapping[str, Value]) -> dict[str, Value]:
        values = {name: tracer.constant(tensor) for name, tensor in self._constants.items()}
        values |= {self._input_names[name]: value for name, value in feeds.items()}
        for node in self._nodes:
            missing = [source for source in node.inputs if isinstance(source, str) and source not in values]
            if missing:
                raise ModelRefusedError(f"{node.op} reads {missing[0]!r}, which no earlier node produces")
            inputs = [values[source] if isinstance(source, str) else source for source in node.inputs]
            result = tracer.add(node.op, *inputs, **node.attributes)
            if isinstance(result.samples[0], tuple):
                values |= {name: tracer.add("pick", result, index) for index, name in enumerate(node.outputs) if name}
            else:
                values[node.outputs[0]] = result
        return {name: values[source] for name, source in self._outputs.items() if source in values}

    def _read_node(self, node: onnx.NodeProto, weights: Weights) -> Node:
        op = node.op_type
        if len(node.input) > MAX_NODES:
            raise ModelRefusedError(f"it gives {op} more than {MAX_NODES:,} inputs")
        attributes = {}
        for attribute in node.attribute:
            content = onnx.helper.get_attribute_value(attribute)
            is_tensor = op.startswith("Constant") and isinstance(content, onnx.TensorProto)
            attributes[attribute.name] = weights.read(content, node.output[0]) if is_tensor else _plain(content)

        inputs: list[str | torch.Tensor | None] = [name or None for name in node.input]
        attributes.pop("seed", None)
        if any(name in attributes for name in _NOW_INPUTS.get(op, ())):
            inputs += [torch.tensor(attributes.pop(name)) if name in attributes else None for name in _NOW_INPUTS[op]]
        if op == "Constant":
            (content,) = attributes.values()
            return Node("Identity", (checked_weight(torch.as_tensor(content), node.output[0]),), (node.output[0],), {})
        if op == "ConstantOfShape":
            inputs.insert(0, attributes.pop("value", torch.zeros(1)))
        elif op == "Split":
            attributes["num_outputs"] = len(node.output)
        elif op in ("Softmax", "LogSoftmax") and self._opset < 13:
            attributes = {"axis": 1, **attributes, "to_last_axis": True}
        while inputs and inputs[-1] is None:
            inputs.pop()
        return Node(op, tuple(inputs), tuple(node.output), attributes)

    def _read_input(self, entry: onnx.ValueInfoProto) -> DeclaredInput:
        declared = entry.type.tensor_type
        shape = tuple(
            axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else None
            for axis in declared.shape.dim
        )
        return DeclaredInput(shape, torch_dtype(declared.elem_type), self._layout(entry.name, shape))

    def _layout(self, name: str, shape: tuple[int | None, ...]) -> Layout:
        # Such a graph takes sensors as they come, so a transpose at its start is the policy's own.
        if self._is_own_export:
            return Layout.PLAIN
        if len(shape) == 4 and (name.endswith(names.TENSORFLOW_SUFFIX) or self._starts_with(name, (0, 3, 1, 2))):
            return Layout.CHANNELS_LAST
        if len(shape) == 3 and names.VERSION_NUMBER in self._outputs and self._starts_with(name, (0, 2, 1)):
            following = [node for first in self._readers[name] for node in self._readers[first.outputs[0]]]
            if following and all(self._reshapes_to(node, shape[1:]) for node in following):
                return Layout.BARRACUDA
        return Layout.PLAIN

    def _reshapes_to(self, node: Node, row_shape: tuple[int | None, ...]) -> bool:
        """Only Barracuda's exporters transpose entities and then reshape them to the shape that they had."""
        if node.op != "Reshape" or not isinstance(sizes := node.inputs[-1], str):
            return False
        written = (other.inputs[0] for other in self._nodes if other.op == "Identity" and other.outputs == (sizes,))
        target = next(written, self._constants.get(sizes))
        return isinstance(target, torch.Tensor) and tuple(target.flatten()[1:].tolist()) == row_shape

    def _starts_with(self, name: str, permutation: tuple[int, ...]) -> bool:
        readers = [node for node in self._readers[name] if node.op != "Shape"]
        return bool(readers) and all(node.attributes.get("perm") == permutation for node in readers)


def _parse(content: bytes) -> onnx.ModelProto:
    if content.startswith(_LFS_POINTER):
        raise ModelRefusedError("it is a Git LFS pointer, not the model; run `git lfs pull`")
    try:
        return onnx.ModelProto.FromString(without_weights(content))
    except DecodeError:
        raise ModelRefusedError("it is not an ONNX file, or is only partly written") from None


def _plain(content: Any) -> Any:
    if isinstance(content, list):
        return tuple(map(_plain, content))
    return content.decode() if isinstance(content, bytes) else content


def _served_outputs(graph: onnx.GraphProto) -> dict[str, str]:
    """The file's name for each output that the broker reads. A declared output that nothing produces is left out."""
    produced = {name for node in graph.node for name in node.output}
    produced |= {stored.name for stored in graph.initializer} | {entry.name for entry in graph.input}
    return without_duplicates(
        {names.canonical(entry.name): entry.name for entry in graph.output if entry.name in produced}
    )


def _needed_for(graph: onnx.GraphProto, needed: set[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    nodes = []
    for node in reversed(graph.node):
        if any(name and name in needed for name in node.output):
            nodes.append(node)
            needed.update(node.input)
    return nodes[::-1], needed


def _check_operators(nodes: list[onnx.NodeProto]) -> None:
    used = {node.op_type if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}" for node in nodes}
    if unsupported := sorted(map(repr, used - ONNX_OPERATORS.keys() - {"Constant"})):
        raise ModelRefusedError(
            f"it uses the unsupported operator {', '.join(unsupported[:8])}; see docs/model-contract.md"
        )
