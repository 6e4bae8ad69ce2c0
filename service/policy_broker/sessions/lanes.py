"""Which model serves an agent. A lane is one model, or the lack of one, set up for one layout of sensors."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from policy_broker.inference.batcher import Batcher
from policy_broker.inference.interface import SpecMismatchError
from policy_broker.repository.entry import ModelEntry
from policy_broker.repository.loaded import LoadedModel
from policy_broker.sessions.context import Context
from policy_broker.telemetry.session_report import Fallback, SessionReport
from policy_broker_client.spec import ActionSpec, BehaviorSpec, Shape
from policy_broker_client.wire.limits import MAX_LAYOUTS_PER_BEHAVIOR

Shapes = tuple[Shape, ...]


@dataclass(slots=True)
class Engine:
    model: LoadedModel
    batcher: Batcher
    count_decisions: Callable[[int], None]
    fresh_memory: bytes
    mask_width: int


@dataclass(slots=True, eq=False)
class Lane:
    shapes: Shapes
    # None on an idle lane, and on a replaced one whose time is up. Agents leave such a lane as soon as they can.
    engine: Engine | None
    model_name: str | None = None
    idle_reason: Fallback = Fallback.NO_MODEL
    idle_detail: str = ""


@dataclass(slots=True)
class Route:
    """The lanes on which new episodes start. There is always one."""

    lanes: list[Lane]
    weights: list[float]


class Router:
    def __init__(self, context: Context, behavior: str, team: int, actions: ActionSpec | None, report: SessionReport):
        # For an adopted player, unknown until a model fits.
        self.actions = actions
        self._context = context
        self._behavior = behavior
        self._team = team
        self._report = report
        self._generation = context.catalog.generation
        self._routes: dict[Shapes, Route] = {}
        self._replaced: list[tuple[float, Lane]] = []
        self._random = random.Random(context.random.random())

    def route(self, shapes: Shapes) -> Route:
        if self._generation != self._context.catalog.generation:
            self._follow_catalog()
        route = self._routes.get(shapes)
        if route is None:
            if len(self._routes) >= MAX_LAYOUTS_PER_BEHAVIOR:
                self._retire(self._routes.pop(next(iter(self._routes))).lanes)
            route = self._routes[shapes] = self._plan(shapes, [])
        return route

    def choose(self, route: Route) -> Lane:
        return route.lanes[0] if len(route.lanes) == 1 else self._random.choices(route.lanes, route.weights)[0]

    def tidy(self, lanes_in_use: Callable[[], set[Lane | None]]) -> None:
        """Lets go of a replaced model once its last episode has ended or its time is up, even in a silent player."""
        if self._generation != self._context.catalog.generation:
            self._follow_catalog()
        if self._replaced:
            in_use = lanes_in_use()
            for deadline, lane in self._replaced:
                if deadline <= monotonic() or lane not in in_use:
                    lane.engine = None
            self._replaced = [(deadline, lane) for deadline, lane in self._replaced if lane.engine]

    def model_names(self) -> list[str]:
        lanes = [lane for route in self._routes.copy().values() for lane in route.lanes]
        lanes += [lane for _, lane in self._replaced.copy()]
        return sorted({lane.model_name for lane in lanes if lane.model_name})

    def _follow_catalog(self) -> None:
        self._generation = self._context.catalog.generation
        for shapes, old in self._routes.items():
            new = self._routes[shapes] = self._plan(shapes, old.lanes)
            self._retire([lane for lane in old.lanes if lane not in new.lanes])

    def _retire(self, lanes: list[Lane]) -> None:
        deadline = monotonic() + self._context.settings.swap_grace_seconds
        self._replaced += [(deadline, lane) for lane in lanes if lane.engine]

    def _plan(self, shapes: Shapes, current: list[Lane]) -> Route:
        route = Route([], [])
        misfits: dict[str, str] = {}
        for slot, weight in self._context.catalog.choices(self._behavior, self._team):
            if lane := self._newest_fitting(slot, shapes, current, misfits):
                route.lanes.append(lane)
                route.weights.append(weight)
        self._report.rejected(misfits)
        if route.lanes:
            return route
        if misfits:
            reason, detail = Fallback.MODEL_MISMATCH, "{} does not fit: {}".format(*next(iter(misfits.items())))
        else:
            reason, detail = Fallback.NO_MODEL, self._context.catalog.explain_absence(self._behavior, self._team)
        return Route([Lane(shapes, None, None, reason, detail)], [1])

    def _newest_fitting(
        self, slot: ModelEntry, shapes: Shapes, current: list[Lane], misfits: dict[str, str]
    ) -> Lane | None:
        for model in slot.versions():
            for lane in current:
                if lane.engine and lane.engine.model is model:
                    return lane
            try:
                engine = self._engine(model, shapes)
            except SpecMismatchError as error:
                misfits[model.name] = str(error)
                continue
            for lane in current:
                if lane.model_name == model.name:  # the same bytes, read again: memory carries over
                    lane.engine = engine
                    return lane
            return Lane(shapes, engine, model.name)
        return None

    def _engine(self, model: LoadedModel, shapes: Shapes) -> Engine:
        recorder = self._context.recorder
        batcher = model.batcher(
            BehaviorSpec(shapes, self.actions),
            deterministic=self._context.settings.is_deterministic(self._behavior),
            extras=model.model.facts.declared_extras & recorder.extras if recorder else frozenset(),
        )
        policy = batcher.policy
        self.actions = self.actions or policy.actions
        count_decisions = self._report.bound(model)
        return Engine(model, batcher, count_decisions, bytes(4 * policy.memory_size), sum(policy.actions.branches))
