"""Runs a program for one kind of caller, chooses the discrete actions, and keeps each row's faults to that row."""

import math
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from policy_broker.inference.batch import Batch, Decisions, Fault, Floats
from policy_broker.inference.branches import Branches, Flags, Indices
from policy_broker.inference.contract import Contract, Result
from policy_broker.inference.failures import PROGRAM_ERRORS, Failure, check_device, isolate_failures
from policy_broker.inference.fitting import Arrangement
from policy_broker.inference.noise import KeyedNoise, RandomNoise, Silence
from policy_broker_client import tensor_names as names
from policy_broker_client.spec import ActionSpec

_ALWAYS = (Result.CONTINUOUS, Result.SCORES, Result.INDICES, Result.MEMORY)
_thread = threading.local()


def prepare_thread() -> None:
    """For a thread that only serves. It stays in inference mode: entering that for each run costs all it saves."""
    # Applies Torch's thread count to this thread. Without it, oneDNN starts a team for each thread that calls it.
    torch.get_num_threads()
    _thread.mode = torch.inference_mode()
    _thread.mode.__enter__()


class ProgramPolicy:
    def __init__(
        self,
        contract: Contract,
        actions: ActionSpec,
        arrangement: Arrangement | None,
        extras: frozenset[str],
        *,
        deterministic: bool,
    ) -> None:
        self.actions = actions
        self.memory_size = contract.facts.memory_size
        self._arrangement = None if arrangement is None or arrangement.changes_nothing else arrangement
        self._contract = contract
        self._deterministic = deterministic
        self._noise = Silence(contract.device) if deterministic else RandomNoise(contract.device)
        self._most_rows = contract.most_rows
        self._is_sampled = contract.is_sampled
        self._branches = Branches(actions.branches) if actions.branches else None
        self._remembers_actions = math.prod(contract.states.get(names.PREVIOUS_ACTION, (0,))) > 0
        self._extras = sorted(extras)
        self._derived = extras.intersection((names.LOGITS, names.LOG_PROB)) - contract.facts.declared_extras
        further = [
            Result.CONTINUOUS_LOG_PROB if name == names.LOG_PROB and name in self._derived else name
            for name in self._extras
        ]
        self._program = contract.compile([*_ALWAYS, *further])

    def run(self, batch: Batch) -> Decisions:
        if self._arrangement is not None:
            batch = self._arrangement.apply(batch)
        inputs = (
            [batch.vectors, *batch.tensors] if batch.memory is None else [batch.vectors, *batch.tensors, batch.memory]
        )
        if all(map(_is_surely_finite, inputs)):
            return self._run_finite(batch)
        is_sound = np.logical_and.reduce([_finite_rows(array) for array in inputs])
        vectors, *tensors = (np.nan_to_num(array, posinf=0, neginf=0) for array in inputs)
        memory = None if batch.memory is None else tensors.pop()
        decisions = self._run_finite(Batch(vectors, tensors, batch.allowed, memory, batch.noise_keys))
        decisions.faults = _marked(decisions.faults, is_sound, Fault.INVALID_OBSERVATION)
        return decisions

    def _run_finite(self, batch: Batch) -> Decisions:
        rows = len(batch.vectors)
        try:
            if rows <= self._most_rows:
                return self._decide(batch)
            # Kernels round differently at different sizes, so the last part overlaps another to be of the same size.
            size = math.ceil(rows / math.ceil(rows / self._most_rows))
            starts = range(0, rows - size, size)
            parts = [self._decide(batch.take(slice(start, start + size))) for start in (*starts, rows - size)]
            return _joined([*parts[:-1], parts[-1].take(slice(len(parts) * size - rows, None))])
        except PROGRAM_ERRORS:
            check_device(self._contract.device)
        return self._retry(batch)

    def _retry(self, batch: Batch) -> Decisions:
        parts: list[tuple[Indices, Decisions]] = []

        def attempt(rows: Indices) -> Failure | None:
            try:
                parts.append((rows, self._decide(batch.take(rows))))
            except PROGRAM_ERRORS as error:
                check_device(self._contract.device)
                return Failure.of(error)
            return None

        failed = isolate_failures(len(batch), self._most_rows, attempt, cache(self._fails_probe))
        parts += [(rows, self._failed_rows(len(rows), failure.fault)) for rows, failure in failed]
        decisions = _joined([part for _, part in parts]).take(np.concatenate([rows for rows, _ in parts]).argsort())
        decisions.details = {failure.fault: failure.message for _, failure in failed}
        return decisions

    def _fails_probe(self) -> bool:
        try:
            self._program(Silence(self._contract.device), self._contract.probe_batch(1))
        except PROGRAM_ERRORS:
            return True
        return False

    def _decide(self, batch: Batch) -> Decisions:
        rows, keys = len(batch.vectors), batch.noise_keys
        noise = self._noise if keys is None or self._deterministic else KeyedNoise(keys, self._contract.device)
        results = self._program(noise, batch)
        for result in results:
            if result is not None and len(result) != rows:
                raise ValueError("the graph does not hold for a batch of this size")

        continuous, scores, discrete, memory, *further = results
        faults = None
        for output in (continuous, memory):
            if output is not None and not _is_surely_finite(output):
                faults = _marked(faults, _finite_rows(output), Fault.INVALID_OUTPUT)
        if continuous is None:
            continuous = np.empty((rows, 0), np.float32)

        branches, allowed = self._branches, batch.allowed
        if branches is None:
            discrete = np.empty((rows, 0), np.int64)
        else:
            if scores is not None and not _is_surely_finite(scores):
                faults = _marked(faults, branches.has_best(scores, allowed), Fault.INVALID_OUTPUT)
            if discrete is None:
                discrete = branches.best(scores + noise.gumbel(scores.shape) if self._is_sampled else scores, allowed)
            else:
                is_in_range = branches.are_in_range(discrete)
                discrete = np.where(is_in_range[:, None], discrete, 0).astype(np.int64)
                if allowed is not None:
                    # An arg-max of NaN can land on a forbidden action, and the NaN is then the cause.
                    is_allowed = np.asarray(branches.at(allowed, discrete).all(1))
                    faults = _marked(
                        faults, is_allowed if faults is None else is_allowed | (faults > 0), Fault.FORBIDDEN_ACTION
                    )
                faults = _marked(faults, is_in_range, Fault.INVALID_OUTPUT)
            if allowed is not None and np.count_nonzero(has_choice := branches.has_choice(allowed)) < has_choice.size:
                faults = _marked(faults, np.asarray(has_choice.all(1)), Fault.ALL_MASKED)
            if self._remembers_actions:
                taken = discrete.astype(np.float32)
                memory = taken if memory is None else np.concatenate((memory, taken), 1)

        decisions = Decisions(continuous, discrete, memory, faults)
        if further:
            decisions.extras = dict(zip(self._extras, further, strict=True))
            if self._derived and branches is not None:
                self._add_discrete_extras(decisions, branches, branches.log_probabilities(scores, allowed))
        return decisions

    def _add_discrete_extras(self, decisions: Decisions, branches: Branches, logits: Floats) -> None:
        extras: dict[str, Any] = decisions.extras
        if names.LOGITS in self._derived:
            extras[names.LOGITS] = logits
        if names.LOG_PROB in self._derived:
            taken = branches.at(logits, decisions.discrete).sum(1)
            extras[names.LOG_PROB] = taken + extras[names.LOG_PROB] if self.actions.continuous else taken

    def _failed_rows(self, rows: int, fault: Fault) -> Decisions:
        return Decisions(
            np.zeros((rows, self.actions.continuous), np.float32),
            np.zeros((rows, len(self.actions.branches)), np.int64),
            np.zeros((rows, self.memory_size), np.float32) if self.memory_size else None,
            np.full(rows, fault, np.uint8),
            # Booleans, because joining them to the sound rows keeps the type of those.
            {name: np.zeros((rows, *self._contract.facts.extras[name]), np.bool_) for name in self._extras},
        )


def _is_surely_finite(array: Floats) -> bool:
    """One pass with no allocation. Very large finite numbers fail it too, so a failure needs a closer look."""
    flat = array.ravel("K")
    return math.isfinite(np.vdot(flat, flat))


def _finite_rows(array: Floats) -> Flags:
    return np.asarray(np.isfinite(array).all(axis=tuple(range(1, array.ndim))))


def _marked(faults: NDArray[np.uint8] | None, is_sound: Flags, fault: Fault) -> NDArray[np.uint8] | None:
    if is_sound.all():
        return faults
    return np.where(is_sound, 0 if faults is None else faults, fault).astype(np.uint8)


def _joined(parts: Sequence[Decisions]) -> Decisions:
    memories = [part.memory for part in parts if part.memory is not None]
    faults = np.concatenate(
        [np.zeros(len(part.continuous), np.uint8) if part.faults is None else part.faults for part in parts]
    )
    return Decisions(
        np.concatenate([part.continuous for part in parts]),
        np.concatenate([part.discrete for part in parts]),
        np.concatenate(memories) if memories else None,
        faults if faults.any() else None,
        {name: np.concatenate([part.extras[name] for part in parts]) for name in parts[0].extras},
    )
