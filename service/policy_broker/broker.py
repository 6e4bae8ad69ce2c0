"""The core of one worker, with no network in it: bytes and arrays in, bytes and arrays out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray
from prometheus_client.metrics_core import Metric

from policy_broker.config.environment_parameters import EnvironmentParameters
from policy_broker.config.settings import Settings
from policy_broker.errors import UnknownBehaviorError
from policy_broker.inference.batch import Decisions
from policy_broker.repository.catalog import Catalog, Loader
from policy_broker.repository.loaded import LoadedModel
from policy_broker.sessions.context import Context
from policy_broker.sessions.conversation import Conversations
from policy_broker.sessions.roster import Roster
from policy_broker.sessions.turn import Recorder
from policy_broker.telemetry.events import Analytics
from policy_broker.telemetry.metrics import Metrics
from policy_broker_client.version import __version__


class Broker:
    def __init__(self, settings: Settings, metrics: Metrics, recorder: Recorder | None = None, worker: int = 0) -> None:
        self.settings = settings
        self.metrics = metrics
        self.analytics = Analytics(metrics)
        self.catalog = Catalog(settings, metrics)
        context = Context(settings, self.catalog, self.analytics, recorder, Random(settings.seed))
        self.roster = Roster(context)
        self.parameters = EnvironmentParameters(settings)
        self._conversations = Conversations(context, self.roster, self.parameters, worker)
        self.exchange = self._conversations.exchange

    def start(self, loader: Loader, torch_version: str) -> None:
        self._conversations.torch_version = torch_version
        self.parameters.refresh()
        self.catalog.refresh(loader, settle=False)

    def refresh_models(self, loader: Loader) -> None:
        self.parameters.refresh()
        self.catalog.refresh(loader)
        self.metrics.forget_retired_models(self.catalog.models_in_use())

    def behaviors(self) -> Mapping[str, Sequence[LoadedModel]]:
        return self.catalog.behaviors()

    def acting_model(self, behavior: str) -> LoadedModel:
        """The one that `act` uses. Raises UnknownBehaviorError.

        Of a split, the model with the largest share answers: the caller holds the memory, which must not cross models.
        """
        choices = [(slot.current, weight) for slot, weight in self.catalog.choices(behavior) if slot.current]
        if not choices:
            raise UnknownBehaviorError(self.catalog.explain_absence(behavior))
        return max(choices, key=lambda choice: choice[1])[0]

    def act(
        self,
        behavior: str,
        tensors: Mapping[str, NDArray[np.generic]],
        *,
        extras: frozenset[str] = frozenset(),
        deterministic: bool | None = None,
    ) -> tuple[str, Decisions]:
        """Returns the model's name and what it decided. Raises UnknownBehaviorError or SpecMismatchError."""
        model = self.acting_model(behavior)
        spec, batch = model.model.read_tensors(tensors)
        if deterministic is None:
            deterministic = self.settings.is_deterministic(behavior)
        batcher = model.batcher(spec, deterministic=deterministic, extras=extras)
        decisions = batcher.wait(batcher.submit(batch))
        if decisions.faults is None or not decisions.faults.any():
            self.metrics.decisions.labels(behavior, model.name).inc(len(batch))
        return model.name, decisions

    def collect(self) -> list[Metric]:
        """The gauges are counted here, so that no step pays for them."""
        players = self.roster.present()
        agents: Counter[Any] = Counter(dict.fromkeys(self.metrics.agents.children(), 0))
        for player in players:
            for session in player.sessions.values():
                agents[self.metrics.agents.labels(session.behavior)] += session.agent_count
        for gauge, count in agents.items():
            gauge.set(count)
        self.metrics.players.set(len(players))
        self.metrics.refused_models.set(len(self.catalog.failures()))
        return list(self.metrics.registry.collect())

    def status(self) -> dict[str, Any]:
        return {
            "version": __version__,
            "access": self.settings.access,
            **self.parameters.status(),
            "models": [
                {
                    "behavior": behavior,
                    "model": model.name,
                    "file": model.file_name,
                    "observations": dict(model.model.facts.observations),
                    "actions": str(model.model.facts.actions),
                    "memory_size": model.model.facts.memory_size,
                }
                for behavior, models in sorted(self.behaviors().items())
                for model in models
            ],
            "refused_models": [
                {"file": file, "reason": reason} for file, reason in self.catalog.failures() + self.catalog.doubts()
            ],
            "players": [player.status() for player in self.roster.players()],
            "departed_players": self.roster.departed(),
            "events": self.analytics.recent(),
        }
