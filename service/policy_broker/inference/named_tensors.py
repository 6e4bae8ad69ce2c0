"""Arranges tensors that a caller gave by canonical name as a Batch."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from policy_broker.inference.batch import Batch, Floats
from policy_broker.inference.contract import Contract
from policy_broker.inference.fitting import describe_shapes, wire_order
from policy_broker.inference.interface import SpecMismatchError
from policy_broker_client import tensor_names as names
from policy_broker_client.spec import BehaviorSpec, Shape

Tensors = Mapping[str, NDArray[np.generic]]


def model_spec(contract: Contract) -> BehaviorSpec:
    """The caller that the model was made for."""
    observations = contract.facts.observations
    sensors = tuple(observations[name] if name else (0,) for name in wire_order(observations))
    return BehaviorSpec(sensors, contract.facts.actions if contract.knows_branches else None)


def read_batch(contract: Contract, tensors: Tensors) -> Batch:
    facts = contract.facts
    tensors = {names.canonical(name): tensor for name, tensor in tensors.items()}
    known = {*facts.observations, *contract.states, names.ACTION_MASKS, names.RECURRENT_IN}
    if unknown := [name for name in tensors if name not in known]:
        raise SpecMismatchError(
            f"{unknown[0][:80]!r}: the model has no such input; it takes {describe_shapes(facts.observations)}"
        )
    for name, shape in facts.observations.items():
        if name not in tensors and 0 not in shape:
            raise SpecMismatchError(f"{name}: the model takes {list(shape)} for each agent, but the tensor is missing")
    rows = next(
        (len(tensors[name]) for name in (*facts.observations, *tensors) if name in tensors and tensors[name].ndim), 0
    )

    def read(name: str, shape: Shape, *, in_any_shape: bool = False) -> Floats:
        if name not in tensors:
            return np.zeros((rows, *shape), np.float32)
        tensor = tensors[name]
        if in_any_shape and tensor.shape[:1] == (rows,) and tensor.size == rows * math.prod(shape):
            tensor = tensor.reshape(rows, *shape)
        if tensor.shape != (rows, *shape) or not rows:
            raise SpecMismatchError(
                f"{name}: the model takes {[rows or 'agents', *shape]}, but the tensor is {list(tensor.shape)}"
            )
        if tensor.dtype.kind not in "biuf":
            raise SpecMismatchError(f"{name}: the model takes numbers, but the tensor holds {tensor.dtype}")
        # A double too large for float32 becomes infinite, and its row is marked as faulty.
        with np.errstate(over="ignore"):
            return np.require(tensor, np.float32, ["W", "A"])

    sensors = [read(name, facts.observations[name]) for name in wire_order(facts.observations) if name]
    vectors = np.concatenate([np.zeros((rows, 0), np.float32), *(sensor for sensor in sensors if sensor.ndim == 2)], 1)
    allowed = None
    if names.ACTION_MASKS in tensors:
        masks = read(names.ACTION_MASKS, (sum(facts.actions.branches),))
        allowed = masks > 0 if facts.actions.branches else None

    # The memory that a policy returned comes back whole, as `recurrent_in`. A caller may also give it part by part.
    widths = {name: math.prod(shape) for name, shape in contract.states.items()}
    if names.RECURRENT_IN in tensors and len(tensors.keys() & {*widths, names.RECURRENT_IN}) == 1:
        widths = {names.RECURRENT_IN: facts.memory_size}
    parts = [read(name, (width,), in_any_shape=True) for name, width in widths.items()]
    memory = np.concatenate(parts, 1) if facts.memory_size else None
    return Batch(vectors, [sensor for sensor in sensors if sensor.ndim != 2], allowed, memory)
