"""A model file, and what a game that fits it would send. Read with ONNX Runtime, so as not to trust the broker."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from policy_broker_client import tensor_names as names
from policy_broker_client.errors import UserError
from policy_broker_client.spec import ActionSpec, Shape

# The rule for every model whose scene is not known.
AGENTS, AGENTS_WITH_CAMERAS = 16, 8


@dataclass(frozen=True)
class Scene:
    model: Path
    sensors: tuple[Shape, ...]
    actions: ActionSpec
    agents: int
    # Whether the game sends action masks.
    masked: bool = True

    @property
    def behavior(self) -> str:
        return self.model.stem

    @property
    def key(self) -> str:
        return f"{self.behavior}?team=0"


def read_scene(model: Path) -> Scene:
    """Raises UserError for a model that the peer's loop cannot run: anything but the tensors of version 3."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model, options)
        shapes = {i.name: tuple(d if isinstance(d, int) else 0 for d in i.shape[1:]) for i in session.get_inputs()}
        probe = session.run(None, {name: np.ones((1, *shape), np.float32) for name, shape in shapes.items()})
    except Exception as error:  # ONNX Runtime's errors have no narrower base.
        raise UserError(f"ONNX Runtime cannot run {model}: {str(error).splitlines()[0]}") from error
    outputs = dict(zip((output.name for output in session.get_outputs()), probe, strict=True))
    observed = shapes.keys() - {names.ACTION_MASKS, names.RECURRENT_IN}
    sensors = [names.observation(index) for index in range(len(observed))]
    if not sensors or observed != set(sensors) or outputs.get(names.VERSION_NUMBER, 3) != 3:
        raise UserError(f"{model} is not a version-3 model with the inputs obs_0, obs_1 and so on")
    continuous = outputs[names.CONTINUOUS_ACTIONS].shape[1] if names.CONTINUOUS_ACTIONS in outputs else 0
    branches = outputs.get(names.DISCRETE_ACTION_OUTPUT_SHAPE, shapes.get(names.ACTION_MASKS, ()))
    actions = ActionSpec(continuous, tuple(int(size) for size in np.ravel(branches) if size))
    cameras = any(len(shapes[name]) == 3 for name in sensors)
    return Scene(model, tuple(map(shapes.get, sensors)), actions, AGENTS_WITH_CAMERAS if cameras else AGENTS)
