"""What the compiler needs of a model file, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol, TypeVar

import torch

from policy_broker.compiler.tracing import Tracer
from policy_broker.compiler.values import Value
from policy_broker_client import tensor_names as names

Output = TypeVar("Output")


class Layout(Enum):
    PLAIN = auto()
    CHANNELS_LAST = auto()
    # Entities, in a graph that starts by undoing the order in which Barracuda stored them.
    BARRACUDA = auto()


@dataclass(frozen=True, slots=True)
class DeclaredInput:
    # None for an axis of no fixed length.
    shape: tuple[int | None, ...]
    dtype: torch.dtype
    layout: Layout = Layout.PLAIN


class Source(Protocol):
    @property
    def format(self) -> str: ...

    @property
    def weight_bytes(self) -> int: ...

    @property
    def inputs(self) -> Mapping[str, DeclaredInput]:
        """By canonical name."""

    def trace(self, tracer: Tracer, feeds: Mapping[str, Value]) -> dict[str, Value]:
        """The outputs by canonical name."""


def without_duplicates(outputs: Mapping[str, Output]) -> dict[str, Output]:
    """Keeps one form of each action output. The deterministic forms lack SAC's tanh, so they are the second choice."""
    kept = dict(outputs)
    for name, other_form in names.DETERMINISTIC_FORMS.items():
        if other_form in kept:
            kept.setdefault(name, kept.pop(other_form))
        if name in kept:
            kept.pop(names.DEPRECATED_ACTION, None)
    return kept
