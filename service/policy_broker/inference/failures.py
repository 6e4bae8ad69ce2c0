"""Finds out why a program raised, and which rows of the batch can still be decided."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from policy_broker.inference.batch import Fault
from policy_broker.inference.branches import Flags, Indices
from policy_broker.inference.interface import DeviceLostError
from policy_broker_client.logs import printable

PROGRAM_ERRORS = (RuntimeError, IndexError, ValueError, MemoryError)
# Only accelerators have an exception for this. oneDNN says no more than which step failed.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|DefaultCPUAllocator|bad.alloc|ALLOC_FAILED|could not (create|execute) a (primitive$|memory)"
)
_LONGEST_MESSAGE = 200
_SHRINK_FACTOR = 4


class OutOfRangeError(IndexError):
    def __init__(self, is_outside: NDArray[np.bool_], length: int) -> None:
        # Leaves out the index: it can be an observation, and the message reaches the metrics port.
        super().__init__(f"index out of range for an axis of length {length}")
        self.is_outside = is_outside


@dataclass(frozen=True, slots=True)
class Failure:
    """Holds no traceback, which would keep the failed run's tensors in memory."""

    fault: Fault
    message: str
    # In the shape of a lookup's indices, those that were out of range.
    is_outside: Flags | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        message = str(error).strip().partition("\n")[0] or type(error).__name__
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(message)
        return cls(
            Fault.OUT_OF_MEMORY if is_memory else Fault.MODEL_ERROR,
            printable(message[:_LONGEST_MESSAGE]),
            error.is_outside if isinstance(error, OutOfRangeError) else None,
        )

    def suspects(self, rows: int) -> Flags | None:
        """The rows with an index out of range, if only one axis of the indices can be the batch axis."""
        if self.is_outside is None:
            return None
        if self.is_outside.all():
            return np.ones(rows, np.bool_)
        axes = [axis for axis, length in enumerate(self.is_outside.shape) if length % rows == 0]
        if len(axes) != 1 or self.is_outside.shape[axes[0]] != rows:
            return None
        return np.asarray(np.moveaxis(self.is_outside, axes[0], 0).reshape(rows, -1).any(1))


def check_device(device: torch.device) -> None:
    """Raises DeviceLostError. A sticky CUDA error has no type of its own, but it fails every later call too."""
    if device.type == "cpu":
        return
    try:
        torch.ones(1, device=device).cpu()
    except RuntimeError as error:
        if (failure := Failure.of(error)).fault is not Fault.OUT_OF_MEMORY:
            raise DeviceLostError(f"the device {device} no longer works: {failure.message}") from error


def isolate_failures(
    count: int, most_rows: int, attempt: Callable[[Indices], Failure | None], fails_for_any_row: Callable[[], bool]
) -> list[tuple[Indices, Failure]]:
    """Attempts ever smaller parts of `count` rows. Returns the rows that were in no attempt that succeeded."""
    pending: list[Indices] = [np.arange(count)]
    failed: list[tuple[Indices, Failure]] = []
    while pending:
        rows = pending.pop()
        if len(rows) > most_rows:
            pending += np.array_split(rows, math.ceil(len(rows) / most_rows))
        elif len(rows) and (failure := attempt(rows)):
            is_memory = failure.fault is Fault.OUT_OF_MEMORY
            if len(rows) == 1 if is_memory else fails_for_any_row():
                return [*failed, (np.concatenate([rows, *pending]), failure)]
            if is_memory:
                most_rows = math.ceil(len(rows) / _SHRINK_FACTOR)
                pending.append(rows)
            elif len(rows) == 1:
                failed.append((rows, failure))
            elif (suspects := failure.suspects(len(rows))) is None:
                pending += np.array_split(rows, 2)
            elif attempt(first := rows[suspects][:1]):
                failed.append((rows[suspects], failure))
                pending.append(rows[~suspects])
            else:  # The size of the batch was at fault, and not what the row holds.
                pending += np.array_split(rows[rows != first], 2)
    return failed
