"""Untrained models with the layers, sizes and operators of Unity's examples, for when those are not at hand."""

from pathlib import Path

from onnx import TensorProto

from support.graphs import Graph


class _Network(Graph):
    """Grows a layer at a time, in the form that the exporter of ML-Agents writes. `x` is the latest layer's output."""

    def __init__(self) -> None:
        super().__init__(opset=9)
        self.x, self.width, self.memory_size = "", 0, 0

    def vectors(self, *sizes: int, normalize: bool = False) -> "_Network":
        sensors = []
        for index, size in enumerate(sizes):
            x = self.input(f"obs_{index}", size)
            if normalize:
                x = self.Clip(self.Div(self.Sub(x, self.weights(size)), 2 + self.weights(size)), min=-5.0, max=5.0)
            sensors.append(x)
        self.x, self.width = self.Concat(*sensors, axis=1), sum(sizes)
        return self

    def camera(self, channels: int, height: int, width: int, units: int, activation: str) -> "_Network":
        x = self.input("obs_0", channels, height, width)
        for filters, size, stride in ((16, 8, 4), (32, 4, 2)):
            kernels = self.weights(filters, channels * size**2).reshape(filters, channels, size, size)
            x = self.Conv(x, kernels, self.weights(filters), kernel_shape=[size] * 2, strides=[stride] * 2)
            x = self.node(activation, x)
            channels, height, width = filters, (height - size) // stride + 1, (width - size) // stride + 1
        flat = channels * height * width
        self.x, self.width = self.node(activation, self.linear(self.Reshape(x, [-1, flat]), flat, units)), units
        return self

    def layers(self, count: int, units: int) -> "_Network":
        for _ in range(count):
            x = self.linear(self.x, self.width, units)
            self.x, self.width = self.Mul(x, self.Sigmoid(x)), units
        return self

    def lstm(self, memory_size: int) -> "_Network":
        def swapped(value: str) -> str:
            return self.Transpose(value, perm=[1, 0, 2])

        self.memory_size, units = memory_size, memory_size // 2
        memory = swapped(self.input("recurrent_in", 1, memory_size))
        state = [self.Slice(memory, axes=[2], starts=[start], ends=[start + units]) for start in (0, units)]
        gates = self.weights(1, 4 * units, self.width), self.weights(1, 4 * units, units), self.weights(1, 8 * units)
        sequence = swapped(self.Reshape(self.x, [-1, 1, self.width]))
        y, *state = self.LSTM(sequence, *gates, None, *state, outputs=3, hidden_size=units)
        self.output("recurrent_out", swapped(self.Concat(*state, axis=2)))
        self.x, self.width = self.Reshape(swapped(self.Squeeze(y, axes=[1])), [-1, units]), units
        return self

    def gaussian(self, size: int) -> None:
        mean = self.linear(self.x, self.width, size)
        std = self.Exp(self.Add(self.Mul(mean, 0.0), self.weights(1, size)))
        sample = self.Add(mean, self.Mul(self.RandomNormalLike(mean), std))
        for name, value in (("continuous_actions", sample), ("deterministic_continuous_actions", mean)):
            self.output(name, self.Div(self.Clip(value, min=-3.0, max=3.0), 3.0))
        self.output("continuous_action_output_shape", [float(size)])

    def categorical(self, size: int) -> None:
        allowed = self.Slice(self.input("action_masks", size), axes=[1], starts=[0], ends=[size])
        penalty = self.Mul(self.Add(self.Mul(allowed, -1.0), 1.0), 1e8)
        chances = self.Softmax(self.Sub(self.Mul(self.linear(self.x, self.width, size), allowed), penalty), axis=1)
        self._discrete(self.Concat(self.Multinomial(self.Log(chances), dtype=TensorProto.INT64), axis=1), size)

    def greedy(self, size: int) -> None:
        values = self.Mul(self.linear(self.x, self.width, size), self.input("action_masks", size))
        self._discrete(self.ArgMax(values, axis=1), size)

    def _discrete(self, actions: str, size: int) -> None:
        self.output("discrete_actions", actions)
        self.output("discrete_action_output_shape", [[float(size)]])


ARCHITECTURES = {
    "3DBall": lambda network: network.vectors(8, normalize=True).layers(2, 128).gaussian(2),
    "Walker": lambda network: network.vectors(243, normalize=True).layers(3, 256).gaussian(39),
    "Pyramids": lambda network: network.vectors(56, 56, 56, 4).layers(2, 512).categorical(5),
    "Hallway": lambda network: network.vectors(105, 3).layers(2, 128).lstm(128).categorical(5),
    "GridWorldColab": lambda network: network.camera(3, 64, 84, 126, "Relu").greedy(5),
    "Visual3DBall": lambda network: network.camera(12, 84, 84, 128, "LeakyRelu").layers(2, 128).gaussian(2),
    # None of Unity's: 50 MB, to be slow to load.
    "Large": lambda network: network.vectors(243, normalize=True).layers(4, 2048).gaussian(39),
}


def write_stand_in(name: str, folder: Path) -> Path:
    network = _Network()
    ARCHITECTURES[name](network)
    network.output("version_number", [3.0])
    network.output("memory_size", [float(network.memory_size)])
    folder.mkdir(parents=True, exist_ok=True)
    return network.save(folder / f"{name}.onnx")
