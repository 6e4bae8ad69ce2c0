"""Builds small ONNX files, for tests that run without the corpus."""

from itertools import count
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Graph:
    """`graph.Add(x, 1.0)` adds a node and returns its output's name. Operands that are not names become constants."""

    def __init__(self, opset=13, seed=0):
        self.opset = opset
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.outputs, self.constants = [], [], [], []
        self._numbers = count()

    def input(self, name, *shape, dtype=np.float32, batch="batch"):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, element, [*([batch] if batch else []), *shape]))
        return name

    def output(self, name, source):
        self.nodes.append(helper.make_node("Identity", [self.name_of(source)], [name]))
        self.outputs.append(helper.make_empty_tensor_value_info(name))

    def name_of(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = np.asarray(operand)
        if array.dtype == np.float64 and not isinstance(operand, np.ndarray):
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant_{next(self._numbers)}"))
        return self.constants[-1].name

    def node(self, op, *operands, outputs=1, **attributes):
        results = [f"value_{next(self._numbers)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, [self.name_of(operand) for operand in operands], results, **attributes))
        return results[0] if outputs == 1 else results

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **attributes: self.node(op, *operands, **attributes)

    def weights(self, *shape):
        return (self.random.normal(size=shape) / np.sqrt(shape[-1])).astype(np.float32)

    def linear(self, x, inputs, outputs):
        return self.Gemm(x, self.weights(outputs, inputs), self.weights(outputs), transB=1)

    def model(self):
        graph = helper.make_graph(self.nodes, "test", self.inputs, self.outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def save(self, path):
        onnx.save(self.model(), path)
        return Path(path)


def mlp(sensors=((8,),), continuous=2, branches=(), memory=0, seed=0, *, hidden=32, version=3):
    """A policy in the form that ML-Agents' exporter gives it, with random weights. `memory` must be even."""
    graph = Graph(opset=9, seed=seed)
    flat = [graph.Flatten(graph.input(f"obs_{index}", *shape)) for index, shape in enumerate(sensors)]
    x, width = graph.Concat(*flat, axis=1), sum(int(np.prod(shape)) for shape in sensors)
    for _ in range(2):
        x = graph.linear(x, width, hidden)
        x, width = graph.Mul(x, graph.Sigmoid(x)), hidden
    if memory:
        x, width = _lstm(graph, x, width, memory // 2), memory // 2
    if continuous:
        mean = graph.linear(x, width, continuous)
        std = graph.Exp(graph.Add(graph.Mul(mean, 0.0), graph.weights(1, continuous) / 4))
        sample = graph.Add(mean, graph.Mul(graph.RandomNormalLike(mean, dtype=TensorProto.FLOAT), std))
        graph.output("continuous_actions", graph.Div(graph.Clip(sample, min=-3.0, max=3.0), 3.0))
        graph.output("continuous_action_output_shape", [float(continuous)])
    if branches:
        _discrete_heads(graph, x, width, branches, version)
    graph.output("version_number", [float(version)])
    graph.output("memory_size", [float(memory)])
    return graph


def write_mlp(path, sensors=((8,),), continuous=2, branches=(), memory=0, seed=0, **options):
    return mlp(sensors, continuous, branches, memory, seed, **options).save(path)


def write_constant(path, value, size=1):
    """Always gives `value` as its one continuous action."""
    graph = Graph()
    graph.output(
        "continuous_actions", graph.Gemm(graph.input("obs_0", size), np.zeros((size, 1), "f4"), [float(value)])
    )
    return graph.save(path)


def _lstm(graph, x, width, size):
    state = graph.Transpose(graph.input("recurrent_in", 1, 2 * size), perm=[1, 0, 2])
    hidden, cell = (graph.Slice(state, axes=[2], starts=[start], ends=[start + size]) for start in (0, size))
    weights = graph.weights(1, 4 * size, width), graph.weights(1, 4 * size, size), graph.weights(1, 8 * size)
    _, hidden, cell = graph.LSTM(
        graph.Unsqueeze(x, axes=[0]), *weights, None, hidden, cell, hidden_size=size, outputs=3
    )
    graph.output("recurrent_out", graph.Transpose(graph.Concat(hidden, cell, axis=2), perm=[1, 0, 2]))
    return graph.Squeeze(hidden, axes=[0])


def _discrete_heads(graph, x, width, branches, version):
    masks, parts = graph.input("action_masks", sum(branches)), []
    for stop, size in zip(np.cumsum(branches).tolist(), branches, strict=True):
        mask = graph.Slice(masks, axes=[1], starts=[stop - size], ends=[stop])
        penalty = graph.Mul(graph.Add(graph.Mul(mask, -1.0), 1.0), 1e8)
        chances = graph.Softmax(graph.Sub(graph.Mul(graph.linear(x, width, size), mask), penalty), axis=1)
        if version == 2:
            parts.append(graph.Log(graph.Add(chances, 1e-7)))
        else:
            parts.append(graph.Multinomial(graph.Log(chances), dtype=TensorProto.INT64))
    graph.output("discrete_actions", graph.Concat(*parts, axis=1))
    sizes = [float(sum(branches))] if version == 2 else [[float(size) for size in branches]]
    graph.output("discrete_action_output_shape", sizes)
