"""Trial runs of a lowered model, before any caller meets it."""

import numpy as np
import torch

from policy_broker.inference.batch import Batch
from policy_broker.inference.contract import Contract, Result
from policy_broker.inference.interface import ModelRefusedError
from policy_broker.inference.noise import RandomNoise, Silence
from policy_broker.inference.policy import ProgramPolicy

_ROWS = 4


def keeps_rows_apart(contract: Contract, device: torch.device) -> bool:
    """Whether each agent gets in a batch what it would get alone, even beside a row of NaN."""
    program = contract.compile([*Result, *contract.facts.declared_extras])
    batch = _probe_batch(contract, _ROWS, masked=True)

    def run(rows: Batch) -> list[np.ndarray]:
        return [output for output in program(Silence(device), rows) if output is not None]

    try:
        together = run(batch)
        alone = [np.concatenate(parts) for parts in zip(*(run(batch.take([row])) for row in range(_ROWS)), strict=True)]
    except (RuntimeError, IndexError, ValueError):
        return False
    if not all(map(_agree, together, alone)):
        return False

    # A minimum over the batch, as in some Q-networks' masking, changes nothing until one row overflows.
    for array in (batch.vectors, *batch.tensors):
        array[0] = np.nan
    try:
        beside_nan = run(batch)
    except (RuntimeError, IndexError, ValueError):
        return True
    return all(_agree(first[1:], second[1:]) for first, second in zip(together, beside_nan, strict=True))


def warm_up(contract: Contract, device: torch.device) -> None:
    facts = contract.facts
    # A policy would turn an error here into a faulty row, and the reason would be lost.
    contract.compile(list(Result))(Silence(device), _probe_batch(contract, 1, masked=False))
    policy = ProgramPolicy(
        contract, facts.actions, None, RandomNoise(np.random.SeedSequence(0), device), frozenset(facts.extras)
    )
    faults = policy.run(_probe_batch(contract, _ROWS, masked=False)).faults
    if faults is not None and faults.all():
        raise ModelRefusedError("it gives NaN, infinity or an action out of range for every probe observation")


def _probe_batch(contract: Contract, rows: int, *, masked: bool) -> Batch:
    facts = contract.facts
    generator = np.random.default_rng(0)

    def draw(*shape: int) -> np.ndarray:
        return generator.random((rows, *shape), np.float32)

    shapes = facts.observations.values()
    return Batch(
        draw(sum(shape[0] for shape in shapes if len(shape) == 1)),
        [draw(*shape) for shape in shapes if len(shape) != 1],
        draw(sum(facts.actions.branches)) < 0.75 if masked and facts.actions.branches else None,
        draw(facts.memory_size) if facts.memory_size else None,
    )


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-4, atol=1e-4, equal_nan=True)
