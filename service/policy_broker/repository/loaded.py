"""A model in memory, with its name and its batchers."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from policy_broker.inference.batcher import Batcher
from policy_broker.inference.interface import Model
from policy_broker_client.spec import BehaviorSpec


@dataclass(eq=False)
class LoadedModel:
    # `<file stem>@<digest>`: an overwritten file gets a new name, and every replica gives a file the same one.
    name: str
    file_name: str
    model: Model
    # The run's configuration.yaml, or nothing.
    run_options: Mapping[str, Any]
    on_run: Callable[[int, float], None]
    # Why this file and no other of its folder, as a clause: "it is the run's final model".
    chosen_because: str = ""
    # Set once it turns out to be a mixture of two models. Its episodes must leave it at once.
    withdrawn: bool = False
    # The behaviors for which the behavior-initialized event has gone out.
    announced: set[str] = field(default_factory=set)
    # By the id of their policy. Weak, so that the table holds only what is in use, and a policy never has two.
    _batchers: WeakValueDictionary[int, Batcher] = field(default_factory=WeakValueDictionary)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def batcher(self, spec: BehaviorSpec, *, deterministic: bool, extras: frozenset[str] = frozenset()) -> Batcher:
        """Raises SpecMismatchError."""
        policy = self.model.bind(spec, deterministic=deterministic, extras=extras)
        with self._lock:
            return self._batchers.setdefault(id(policy), Batcher(policy, self.on_run))
