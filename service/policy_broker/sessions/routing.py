"""Which models can serve one behavior of one player, kept up to date with the catalog."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from time import monotonic

from policy_broker.inference.interface import SpecMismatchError
from policy_broker.inference.scheduler import WorkQueue
from policy_broker.repository.catalog import Catalog
from policy_broker.repository.entry import ModelEntry
from policy_broker.repository.loaded import LoadedModel
from policy_broker.sessions.initialized_events import behavior_event
from policy_broker.telemetry.series import MAX_SERIES_PER_METRIC
from policy_broker.telemetry.session_report import Fallback, SessionReport
from policy_broker_client.spec import ActionSpec, BehaviorSpec, Shape
from policy_broker_client.wire.limits import MAX_LAYOUTS_PER_BEHAVIOR

Shapes = tuple[Shape, ...]
_MOST_KNOWN_SPECS = 1024


@dataclass(slots=True, eq=False)
class ModelBinding:
    """One model, or the lack of one, set up for one layout of sensors."""

    shapes: Shapes
    model_name: str | None = None
    # These two are None with no model, and once a replaced model's time is up. Agents then leave as soon as they can.
    model: LoadedModel | None = None
    queue: WorkQueue | None = None
    idle_reason: Fallback = Fallback.NO_MODEL
    idle_detail: str = ""
    count_decisions: Callable[[int], None] = lambda _: None
    fresh_memory: bytes = b""
    mask_width: int = 0
    # Under a seed, where this player's noise for this model starts.
    noise_key: int | None = None


@dataclass(slots=True)
class Route:
    """The bindings on which new episodes start. There is always one."""

    bindings: list[ModelBinding]
    weights: list[float]

    def choose(self, draw: float) -> ModelBinding:
        """`draw` is from 0 to 1."""
        bounds = list(accumulate(self.weights))
        return self.bindings[bisect_right(bounds, draw * bounds[-1], hi=len(bounds) - 1)]


class KnownActions:
    """The action specs that players have sent, for those that reconnect and send none."""

    def __init__(self) -> None:
        # None where players disagree.
        self._specs: dict[tuple[str, Shapes], ActionSpec | None] = {}

    def get(self, behavior: str, shapes: Shapes) -> ActionSpec | None:
        return self._specs.get((behavior, shapes))

    def add(self, behavior: str, shapes: Shapes, actions: ActionSpec) -> None:
        self._specs[behavior, shapes] = actions if self._specs.pop((behavior, shapes), actions) == actions else None
        if len(self._specs) > _MOST_KNOWN_SPECS:
            del self._specs[next(iter(self._specs))]


def noise_key(*parts: object) -> int:
    """Leaves room to add a step and a row without overflowing 64 bits."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:8]) >> 1


class Router:
    def __init__(
        self,
        catalog: Catalog,
        known_actions: KnownActions,
        report: SessionReport,
        actions: ActionSpec | None,
        extras: frozenset[str],
        seed: object,
    ) -> None:
        """`extras` are further outputs to keep where a model has them. `seed` tells this player from all others."""
        # For a reconnected player: what other players sent or, failing that, what the first fitting model gives.
        self.actions = actions
        self.are_actions_verified = self._is_declared = actions is not None
        self._catalog = catalog
        self._known_actions = known_actions
        self._report = report
        self._behavior, self._team = report.behavior, report.team
        self._extras = extras
        self._seed = seed
        self._generation = catalog.generation
        self._routes: dict[Shapes, Route] = {}
        self._replaced: list[tuple[float, ModelBinding]] = []

    def route(self, shapes: Shapes) -> Route:
        if self._generation != self._catalog.generation:
            self._follow_catalog()
        if not self.are_actions_verified:
            self._verify_actions(shapes)
        route = self._routes.get(shapes)
        if route is None:
            if self._is_declared and self.actions is not None:
                self._known_actions.add(self._behavior, shapes, self.actions)
            if len(self._routes) >= MAX_LAYOUTS_PER_BEHAVIOR:
                self._retire(self._routes.pop(next(iter(self._routes))).bindings)
            route = self._routes[shapes] = self._plan(shapes, [])
        return route

    def release_replaced(self, in_use: Callable[[], set[ModelBinding | None]]) -> None:
        """Lets go of a replaced model once its last episode has ended or its time is up, even in a silent player."""
        if self._generation != self._catalog.generation:
            self._follow_catalog()
        if self._replaced:
            used = in_use()
            for deadline, binding in self._replaced:
                if deadline <= monotonic() or binding not in used:
                    binding.model = binding.queue = None
            self._replaced = [(deadline, binding) for deadline, binding in self._replaced if binding.queue]

    def model_names(self) -> list[str]:
        return sorted({binding.model_name for binding in self._bindings() if binding.model_name})

    def _bindings(self) -> list[ModelBinding]:
        current = [binding for route in self._routes.values() for binding in route.bindings]
        return current + [binding for _, binding in self._replaced]

    def _verify_actions(self, shapes: Shapes) -> None:
        if (known := self._known_actions.get(self._behavior, shapes)) is None:
            return
        self.are_actions_verified = True
        if known != self.actions:  # Unity throws on actions of another size, so these models must stop at once
            for binding in self._bindings():
                binding.model = binding.queue = None
            self.actions, self._routes, self._replaced = known, {}, []

    def _follow_catalog(self) -> None:
        self._generation = self._catalog.generation
        for shapes, old in self._routes.items():
            new = self._routes[shapes] = self._plan(shapes, old.bindings)
            self._retire([binding for binding in old.bindings if binding not in new.bindings])

    def _retire(self, bindings: list[ModelBinding]) -> None:
        deadline = monotonic() + self._catalog.settings.swap_grace_seconds
        self._replaced += [(deadline, binding) for binding in bindings if binding.queue]
        for _, binding in self._replaced:
            if binding.model and binding.model.withdrawn:
                binding.model = binding.queue = None

    def _plan(self, shapes: Shapes, current: list[ModelBinding]) -> Route:
        route = Route([], [])
        mismatches: dict[str, str] = {}
        for entry, weight in self._catalog.choices(self._behavior, self._team):
            if binding := self._newest_fitting(entry, shapes, current, mismatches):
                route.bindings.append(binding)
                route.weights.append(weight)
        self._report.rejected(mismatches)
        if route.bindings:
            return route
        if mismatches:
            reason, detail = Fallback.MODEL_MISMATCH, "{} does not fit: {}".format(*next(iter(mismatches.items())))
        else:
            reason, detail = Fallback.NO_MODEL, self._catalog.explain_absence(self._behavior, self._team)
        return Route([ModelBinding(shapes, idle_reason=reason, idle_detail=detail)], [1])

    def _newest_fitting(
        self, entry: ModelEntry, shapes: Shapes, current: list[ModelBinding], mismatches: dict[str, str]
    ) -> ModelBinding | None:
        for model in entry.versions():
            # The same name means the same bytes, even if they were read again, so memory carries over.
            binding = next(
                (each for each in current if each.model_name == model.name), ModelBinding(shapes, model.name)
            )
            try:
                self._bind(binding, model)
            except SpecMismatchError as error:
                mismatches[model.name] = str(error)
            else:
                return binding
        return None

    def _bind(self, binding: ModelBinding, model: LoadedModel) -> None:
        settings, facts = self._catalog.settings, model.model.facts
        deterministic = settings.is_deterministic(self._behavior)
        spec = BehaviorSpec(binding.shapes, self.actions)
        policy = model.model.bind(spec, deterministic=deterministic, extras=facts.declared_extras & self._extras)
        self.actions = self.actions or policy.actions
        if self._behavior not in model.announced and len(model.announced) < MAX_SERIES_PER_METRIC:
            model.announced.add(self._behavior)
            self._report.behavior_initialized(behavior_event(self._behavior, facts, model.run_options), model.name)
        binding.model, binding.queue = model, model.queue_for(policy)
        binding.count_decisions = self._report.decision_counter(model.name)
        binding.fresh_memory, binding.mask_width = bytes(4 * policy.memory_size), sum(policy.actions.branches)
        is_seeded = settings.seed is not None and not deterministic
        binding.noise_key = noise_key(self._seed, self._behavior, self._team, model.name) if is_seeded else None
