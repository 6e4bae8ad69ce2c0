"""What ONNX Runtime makes of a model with its noise removed. Shares no logic with the broker."""

import re

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from policy_broker_client.spec import ActionSpec

_ELEMENTS = {
    "tensor(float)": np.float32,
    "tensor(int32)": np.int32,
    "tensor(int64)": np.int64,
    "tensor(bool)": np.bool_,
}
_STATES = {"recurrent_in": "recurrent_out", "recurrent_in_h": "recurrent_out_h", "recurrent_in_c": "recurrent_out_c"}


def open_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class Oracle:
    """Runs one agent at a time, so that no row can affect another."""

    def __init__(self, path):
        model = onnx.load(path)
        self._graph = model.graph
        self._is_tensorflow = any(entry.name.endswith(":0") for entry in model.graph.input)
        self._scores = self._remove_noise()
        self._session = open_session(model)
        self._inputs = {entry.name.removesuffix(":0"): entry for entry in self._session.get_inputs()}
        self._sensor_names = self._wire_order()
        self.sensors = tuple(self._sensor_shape(name) for name in self._sensor_names)

        outputs = self.outputs([np.zeros(shape, np.float32) for shape in self.sensors], None, None)
        self._continuous = "continuous_actions" if "continuous_actions" in outputs else None
        self._discrete = "discrete_actions" if "discrete_actions" in outputs else None
        if not self._continuous and not self._discrete:
            is_continuous = outputs["is_continuous_control"].item()
            self._continuous, self._discrete = ("action", None) if is_continuous else (None, "action")
        if self._discrete and outputs[self._discrete].dtype.kind == "f":
            self._scores = [self._discrete]
            branches = self._mask_slices() or (outputs[self._discrete].size,)
        else:
            branches = tuple(outputs[name].size for name in self._scores)
        self.actions = ActionSpec(outputs[self._continuous].size if self._continuous else 0, branches)

    def act(self, observations, allowed, memory):
        """Takes an [N, ...] array a sensor, and a state or None an agent. Gives continuous, discrete and states."""
        continuous, discrete, states = [], [], []
        for row, state in enumerate(memory):
            mask = None if allowed is None else allowed[row]
            outputs = self.outputs([sensor[row] for sensor in observations], mask, state)
            continuous.append(outputs[self._continuous].ravel() if self._continuous else [])
            discrete.append([part.argmax() for part in self.branch_scores(outputs, mask)])
            state = {name: outputs[result] for name, result in _STATES.items() if result in outputs}
            states.append(state | {"prev_action": np.array([discrete[-1]])})
        return np.array(continuous, np.float32), np.array(discrete, np.int64), states

    def branch_scores(self, outputs, allowed):
        """One agent's log-probabilities or action values, branch by branch, with minus infinity where masked."""
        if not self.actions.branches:
            return []
        scores = np.concatenate([outputs[name].ravel() for name in self._scores])
        scores = scores if allowed is None else np.where(allowed, scores, -np.inf)
        return np.split(scores, np.cumsum(self.actions.branches)[:-1])

    def outputs(self, sensors, allowed, state):
        """Every output for one agent."""
        given = {
            name: self._as_stored(name, sensor)[None] for name, sensor in zip(self._sensor_names, sensors, strict=True)
        }
        given |= (state or {}) | ({} if allowed is None else {"action_masks": allowed[None]})
        feeds = {}
        for name, entry in self._inputs.items():
            fill = np.ones if name in ("action_masks", "batch_size", "sequence_length") else np.zeros
            shape = [length if isinstance(length, int) else 1 for length in entry.shape]
            feeds[entry.name] = np.array(given[name] if name in given else fill(shape), _ELEMENTS[entry.type])
        results = self._session.run(None, feeds)
        return {
            entry.name.removesuffix(":0"): result
            for entry, result in zip(self._session.get_outputs(), results, strict=True)
        }

    def _remove_noise(self):
        """Returns the names under which the scores behind `discrete_actions` now come out."""
        producers = {name: node for node in self._graph.node for name in node.output}

        def scores_behind(name):
            node = producers[name]
            if node.op_type in ("Multinomial", "ArgMax"):
                return [node.input[0]]
            sources = {"Concat": node.input, "Identity": node.input, "Cast": node.input}.get(node.op_type, [])
            return [score for source in sources for score in scores_behind(source)]

        scores = scores_behind("discrete_actions") if "discrete_actions" in producers else []
        declared = {entry.name for entry in self._graph.output}
        self._graph.output.extend(helper.make_empty_tensor_value_info(name) for name in scores if name not in declared)
        for node in self._graph.node:
            if node.op_type == "RandomNormalLike":
                node.CopyFrom(helper.make_node("Sub", [node.input[0]] * 2, node.output))
            elif node.op_type == "Multinomial":
                node.CopyFrom(helper.make_node("ArgMax", node.input, node.output, axis=1))
        return scores

    def _wire_order(self):
        def numbered(prefix):
            found = [name for name in self._inputs if re.fullmatch(prefix + r"\d+", name)]
            return sorted(found, key=lambda name: int(name.removeprefix(prefix)))

        order = numbered("visual_observation_") + [name for name in self._inputs if name == "vector_observation"]
        for name in numbered("obs_"):
            order.insert(int(name.removeprefix("obs_")), name)
        return order

    def _sensor_shape(self, name):
        shape = tuple(self._inputs[name].shape[1:])
        return (shape[2], *shape[:2]) if self._is_tensorflow and len(shape) == 3 else shape

    def _readers(self, name, op):
        return [node for node in self._graph.node if node.op_type == op and name in node.input]

    def _as_stored(self, name, sensor):
        if sensor.ndim == 3 and self._is_tensorflow:
            return sensor.transpose(1, 2, 0)
        if sensor.ndim == 2 and self._readers(name, "Transpose"):
            return sensor.reshape(sensor.shape[::-1]).T
        return sensor

    def _mask_slices(self):
        entry = self._inputs.get("action_masks")
        nodes = self._readers(entry.name, "Slice") if entry else []
        ends = sorted({field.ints[-1] for node in nodes for field in node.attribute if field.name == "ends"})
        return tuple(np.diff([0, *ends]).tolist())
