"""A Tianshou policy whose network is in a broker."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import grpc
import numpy as np
from numpy.typing import NDArray

from policy_broker_client import tensor_names as names
from policy_broker_client.client import ActResult, BrokerError, Client, ModelSpec
from policy_broker_client.errors import UserError
from policy_broker_client.extras import require_extra
from policy_broker_client.spec import ActionSpec

require_extra("tianshou", "tianshou")

import torch  # noqa: E402
from gymnasium import spaces  # noqa: E402
from tianshou.algorithm.algorithm_base import Policy  # noqa: E402
from tianshou.data import Batch  # noqa: E402
from torch.distributions import Categorical, Distribution, Independent, Normal  # noqa: E402

_STATE = (names.HIDDEN, names.CELL)


class BrokerPolicy(Policy):
    """Acts through `client` and cannot learn. docs/client.md lists the fields of its result.

    Args:
        details: Also return `logits`, `dist`, `log_prob` and every other output that the model has.
        deterministic: By default the broker's setting.
        action_space: By default the model's, with continuous actions unbounded.
        action_scaling: With `action_bound_method`, leave it unset for an `act` that is ready for the environment.
            Give the exported policy's values for its `act` before mapping, which is what that policy learns from.
    """

    def __init__(
        self,
        client: Client,
        behavior: str,
        *,
        details: bool = False,
        deterministic: bool | None = None,
        action_space: spaces.Space[Any] | None = None,
        action_scaling: bool = False,
        action_bound_method: Literal["clip", "tanh"] | None = None,
    ) -> None:
        model = client.model(behavior)
        action_space = _action_space(model.actions) if action_space is None else action_space
        super().__init__(action_space, action_scaling=action_scaling, action_bound_method=action_bound_method)
        self.client, self.behavior, self.details, self.deterministic = client, behavior, details, deterministic
        self._model = model
        self._maps_actions = self.action_type == "continuous" and (action_scaling or action_bound_method is not None)

    def forward(self, batch: Batch, state: Any = None, **_: Any) -> Batch:
        outputs = self._decide(batch.obs, state)
        result = Batch(act=self._act(outputs), state=_state(outputs, self._model))
        if self.details:
            result.update(_details(outputs, self._model.actions, self.action_space))
        return result

    def _decide(self, observation: Any, state: Any) -> ActResult:
        try:
            outputs = self._ask(observation, state)
            if outputs.model == self._model.name:
                return outputs
        except BrokerError as error:
            if error.code is not grpc.StatusCode.INVALID_ARGUMENT:
                raise
            if self.client.model(self.behavior) == self._model:
                raise
        # The model was swapped, and the old one's memory means nothing to the new.
        self._model = self.client.model(self.behavior)
        return self._decide(observation, None)

    def _ask(self, observation: Any, state: Any) -> ActResult:
        inputs = _inputs(observation, self._model)
        if state is not None:
            halves = [torch.as_tensor(state[name]).flatten(1) for name in _STATE]
            inputs[names.RECURRENT_IN] = torch.cat(halves, 1).numpy(force=True)
        wanted = {names.ACT} if self._maps_actions else set()
        if self.details:
            wanted |= self._model.further_outputs.keys() - _STATE
        return self.client.act(self.behavior, inputs, further_outputs=wanted, deterministic=self.deterministic)

    def _act(self, outputs: ActResult) -> NDArray[Any]:
        parts = [outputs[name] for name in (names.CONTINUOUS_ACTIONS, names.DISCRETE_ACTIONS) if name in outputs]
        actions = parts[0] if len(parts) == 1 else np.hstack(parts, dtype=np.float32)
        shape = (len(actions), *(self.action_space.shape or ()))
        if actions.size != math.prod(shape):
            raise UserError(
                f"The model gives {actions.shape[1]} actions an agent, which do not fit {self.action_space}."
            )
        if not self._maps_actions:
            return actions.reshape(shape)
        act = outputs[names.ACT].reshape(shape)
        if not np.allclose(self.map_action(act), actions.reshape(shape), 1e-3, 1e-4 * max(1, np.abs(actions).max())):
            raise UserError(
                "action_space, action_scaling and action_bound_method differ from the exported policy's. "
                "Give its values, or leave the last two unset."
            )
        return act


def _action_space(actions: ActionSpec) -> spaces.Space[Any]:
    """Tianshou has no space for both kinds of action, so the chosen indices then follow the continuous actions."""
    if actions.continuous:
        return spaces.Box(-np.inf, np.inf, (actions.continuous + len(actions.branches),), np.float32)
    if len(actions.branches) == 1:
        return spaces.Discrete(actions.branches[0])
    return spaces.MultiDiscrete(list(actions.branches))


def _inputs(observation: Any, model: ModelSpec) -> dict[str, Any]:
    if isinstance(observation, Batch | Mapping):
        entries = dict(observation.items())
        inputs = _inputs(entries.pop("obs"), model) if "obs" in entries else {}
        return inputs | {names.ACTION_MASKS if key == "mask" else key: _array(entry) for key, entry in entries.items()}
    array = _array(observation)
    # Older models declare inputs of no size, which the broker does not ask for.
    shapes = {name: shape for name, shape in model.observations.items() if math.prod(shape)}
    sizes = [math.prod(shape) for shape in shapes.values()]
    if array.ndim == 2 and array.shape[1] == sum(sizes):
        pieces = np.split(array, np.cumsum(sizes)[:-1], axis=1)
        return {name: piece.reshape(-1, *shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
    if len(shapes) != 1:
        raise UserError(
            f"An observation of shape {array.shape[1:]} does not fit the model's {shapes}; "
            f"give a dict with those keys, or {sum(sizes)} values an agent."
        )
    return dict.fromkeys(shapes, array)


def _array(values: Any) -> NDArray[Any]:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def _state(outputs: ActResult, model: ModelSpec) -> Batch | None:
    """Always a Batch, which a Collector clears between episodes. It fails to clear a plain tensor."""
    if names.RECURRENT_OUT not in outputs:
        return None
    memory = torch.from_numpy(outputs[names.RECURRENT_OUT]).flatten(1)
    shape = model.further_outputs.get(names.HIDDEN)
    if shape is None or 2 * math.prod(shape) != memory.shape[1]:
        shape = (1, -1)
    return Batch({name: half.unflatten(1, shape) for name, half in zip(_STATE, memory.tensor_split(2, 1), strict=True)})


def _details(outputs: ActResult, actions: ActionSpec, space: spaces.Space[Any]) -> dict[str, Any]:
    taken = (names.CONTINUOUS_ACTIONS, names.DISCRETE_ACTIONS, names.RECURRENT_OUT, names.ACT)
    fields: dict[str, Any] = {name: torch.from_numpy(array) for name, array in outputs.items() if name not in taken}
    if names.FRACTIONS in fields and names.TAU_HATS in fields and names.ENTROPIES in fields:
        fields[names.FRACTIONS] = Batch(
            taus=fields[names.FRACTIONS],
            tau_hats=fields.pop(names.TAU_HATS),
            entropies=fields.pop(names.ENTROPIES),
        )
    if names.LOG_PROB in fields:
        fields[names.LOG_PROB] = fields[names.LOG_PROB].reshape(len(fields[names.LOG_PROB]), -1)
    logits = fields.pop(names.DIST_LOGITS, fields.get(names.LOGITS) if names.LOG_PROB in fields else None)
    if not actions.branches and names.MEAN in fields and names.STD in fields:
        mean, std = fields[names.LOGITS] = fields.pop(names.MEAN), fields.pop(names.STD)
        fields["dist"] = Independent(Normal(mean, std, validate_args=False), 1)
    elif not actions.continuous and logits is not None:
        fields["dist"] = _categorical(logits, actions.branches, one_branch=isinstance(space, spaces.Discrete))
    return fields


def _categorical(logits: torch.Tensor, branches: tuple[int, ...], *, one_branch: bool) -> Distribution:
    if one_branch:
        return Categorical(logits=logits)
    widest = max(branches)
    padded = [
        torch.nn.functional.pad(branch, (0, widest - branch.shape[1]), value=-math.inf)
        for branch in logits.split(list(branches), 1)
    ]
    return Independent(Categorical(logits=torch.stack(padded, 1)), 1)
