"""Untrained models with the layers, sizes and operators of Unity's examples, for when those are not at hand."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class _Graph:
    """Writes opset 9 as the exporter of ML-Agents does. Values go by name, and `width` follows the latest layer."""

    def __init__(self) -> None:
        self.nodes, self.inputs, self.outputs, self.constants = [], [], [], []
        self.width = self.memory_size = 0
        self.rng = np.random.default_rng(0)

    def op(self, kind: str, *inputs: str, outputs: int = 1, **attributes: object) -> str | list[str]:
        results = [f"{kind}_{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, results, **attributes))
        return results[0] if outputs == 1 else results

    def constant(self, value: object, dtype: type = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape: int, fan_in: int) -> str:
        return self.constant(self.rng.normal(0, fan_in**-0.5, shape))

    def input(self, name: str, *shape: int) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]))
        return name

    def output(self, name: str, value: str, kind: int = TensorProto.FLOAT) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, kind, None))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def linear(self, x: str, units: int) -> str:
        fan_in, self.width = self.width, units
        parameters = self.weights(units, fan_in, fan_in=fan_in), self.weights(units, fan_in=fan_in)
        return self.op("Gemm", x, *parameters, transB=1)

    def vectors(self, *sizes: int, normalize: bool = False) -> str:
        sensors = []
        for index, size in enumerate(sizes):
            x = self.input(f"obs_{index}", size)
            if normalize:
                x = self.op("Sub", x, self.weights(size, fan_in=100))
                x = self.op("Clip", self.op("Div", x, self.constant(self.rng.uniform(0.5, 2, size))), min=-5.0, max=5.0)
            sensors.append(x)
        self.width = sum(sizes)
        return self.op("Concat", *sensors, axis=1)

    def camera(self, channels: int, height: int, width: int, units: int, activation: str) -> str:
        x = self.input("obs_0", channels, height, width)
        for filters, kernel, stride in ((16, 8, 4), (32, 4, 2)):
            fan_in = channels * kernel**2
            parameters = (
                self.weights(filters, channels, kernel, kernel, fan_in=fan_in),
                self.weights(filters, fan_in=99),
            )
            x = self.op(activation, self.op("Conv", x, *parameters, kernel_shape=[kernel] * 2, strides=[stride] * 2))
            channels, height, width = filters, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.width = channels * height * width
        return self.op(activation, self.linear(self.reshape(x, -1, self.width), units))

    def layers(self, x: str, count: int, units: int) -> str:
        for _ in range(count):
            x = self.linear(x, units)
            x = self.op("Mul", x, self.op("Sigmoid", x))
        return x

    def lstm(self, x: str, memory_size: int) -> str:
        def swapped(value: str) -> str:
            return self.op("Transpose", value, perm=[1, 0, 2])

        self.memory_size, units = memory_size, memory_size // 2
        memory = swapped(self.input("recurrent_in", 1, memory_size))
        state = [self.op("Slice", memory, axes=[2], starts=[start], ends=[start + units]) for start in (0, units)]
        parameters = [self.weights(1, 4 * units, fan_in, fan_in=fan_in) for fan_in in (self.width, units)]
        parameters.append(self.weights(1, 8 * units, fan_in=units))
        sequence = swapped(self.reshape(x, -1, 1, self.width))
        y, *state = self.op("LSTM", sequence, *parameters, "", *state, outputs=3, hidden_size=units)
        self.output("recurrent_out", swapped(self.op("Concat", *state, axis=2)))
        self.width = units
        return self.reshape(swapped(self.op("Squeeze", y, axes=[1])), -1, units)

    def gaussian(self, x: str, size: int) -> None:
        mean = self.linear(x, size)
        log_std = self.op("Add", self.op("Mul", mean, self.constant(0)), self.weights(1, size, fan_in=10))
        sample = self.op("Add", mean, self.op("Mul", self.op("RandomNormalLike", mean), self.op("Exp", log_std)))
        for name, value in (("continuous_actions", sample), ("deterministic_continuous_actions", mean)):
            self.output(name, self.op("Div", self.op("Clip", value, min=-3.0, max=3.0), self.constant(3)))
        self.output("continuous_action_output_shape", self.constant([size]))

    def categorical(self, x: str, size: int) -> None:
        allowed = self.op("Slice", self.input("action_masks", size), axes=[1], starts=[0], ends=[size])
        blocked = self.op("Add", self.op("Mul", allowed, self.constant(-1)), self.constant(1))
        penalty = self.op("Mul", blocked, self.constant(1e8))
        chances = self.op("Softmax", self.op("Sub", self.op("Mul", self.linear(x, size), allowed), penalty), axis=1)
        self.discrete(self.op("Concat", self.op("Multinomial", self.op("Log", chances), dtype=7), axis=1), size)

    def greedy(self, x: str, size: int) -> None:
        self.discrete(
            self.op("ArgMax", self.op("Mul", self.linear(x, size), self.input("action_masks", size)), axis=1), size
        )

    def discrete(self, actions: str, size: int) -> None:
        self.output("discrete_actions", actions, TensorProto.INT64)
        self.output("discrete_action_output_shape", self.constant([[size]]))


ARCHITECTURES = {
    "3DBall": lambda g: g.gaussian(g.layers(g.vectors(8, normalize=True), 2, 128), 2),
    "Walker": lambda g: g.gaussian(g.layers(g.vectors(243, normalize=True), 3, 256), 39),
    "Pyramids": lambda g: g.categorical(g.layers(g.vectors(56, 56, 56, 4), 2, 512), 5),
    "Hallway": lambda g: g.categorical(g.lstm(g.layers(g.vectors(105, 3), 2, 128), 128), 5),
    "GridWorldColab": lambda g: g.greedy(g.camera(3, 64, 84, 126, "Relu"), 5),
    "Visual3DBall": lambda g: g.gaussian(g.layers(g.camera(12, 84, 84, 128, "LeakyRelu"), 2, 128), 2),
    # None of Unity's: 50 MB, to be slow to load.
    "Large": lambda g: g.gaussian(g.layers(g.vectors(243, normalize=True), 4, 2048), 39),
}


def write_stand_in(name: str, folder: Path) -> Path:
    graph = _Graph()
    ARCHITECTURES[name](graph)
    graph.output("version_number", graph.constant([3]))
    graph.output("memory_size", graph.constant([graph.memory_size]))
    body = helper.make_graph(graph.nodes, name, graph.inputs, graph.outputs, graph.constants)
    model = helper.make_model(body, ir_version=6, opset_imports=[helper.make_opsetid("", 9)])
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / f"{name}.onnx")
    return folder / f"{name}.onnx"
