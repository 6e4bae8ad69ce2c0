"""Checks indices before a lookup. On a GPU, one out of range breaks the device for the rest of the process."""

import torch
from torch import Tensor

from policy_broker.inference.failures import OutOfRangeError


def checked_indices(indices: Tensor, length: int, *, from_end: bool = True) -> Tensor:
    """As int64 from 0 to `length` - 1. With `from_end`, a negative index counts from the end."""
    indices, first = indices.long(), -length if from_end else 0
    if not indices.numel():
        return indices
    lowest, highest = map(int, torch.aminmax(indices))
    if lowest < first or highest >= length:
        raise OutOfRangeError(((indices < first) | (indices >= length)).cpu().numpy(), length)
    return indices % length if lowest < 0 else indices
