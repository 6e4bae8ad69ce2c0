"""Every Prometheus metric of the broker. docs/metrics.md explains them."""

import threading
from collections.abc import Callable, Collection
from typing import Any, Generic, Protocol, TypeVar, cast

from prometheus_client import CollectorRegistry, Counter, Gauge, Summary, disable_created_metrics

from policy_broker.telemetry.histogram import Histogram
from policy_broker_client.logs import printable

MAX_SERIES_PER_METRIC = 1000
MAX_LABEL_LENGTH = 200
OVERFLOW = "(other)"
# Replaced models keep their series for a while, so that their last values are scraped.
RETIRED_MODELS_KEPT = 20
# The broker chooses these values from short lists, so they stay as they are when the others overflow.
_OWN_LABELS = {"aggregation", "ending", "reason", "result", "source", "stage"}

SECONDS_BUCKETS = (5e-5, 1e-4, 2.5e-4, 5e-4, 0.001, 0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)
BEHAVIOR_FIELDS = (
    "trainer_type",
    "extrinsic_reward_enabled",
    "gail_reward_enabled",
    "curiosity_reward_enabled",
    "rnd_reward_enabled",
    "behavioral_cloning_enabled",
    "recurrent_enabled",
    "visual_encoder",
    "num_network_layers",
    "num_network_hidden_units",
    "trainer_threaded",
    "self_play_enabled",
    "curriculum_enabled",
)
ENVIRONMENT_FIELDS = (
    "mlagents_version",
    "mlagents_envs_version",
    "python_version",
    "torch_version",
    "torch_device_type",
    "num_environment_parameters",
)

M = TypeVar("M", covariant=True)
disable_created_metrics()


class Labelled(Protocol[M]):
    def labels(self, *values: str) -> M: ...

    def remove(self, *values: str) -> None: ...


class Family(Generic[M]):
    """A metric whose label values may be users' text: they are escaped and cut, and their number is bounded."""

    def __init__(self, metric: Labelled[M], names: tuple[str, ...]) -> None:
        self._metric = metric
        self._names = names
        self._children: dict[tuple[str, ...], M] = {} if names else {(): cast(M, metric)}
        self._lock = threading.Lock()

    def labels(self, *values: str) -> M:
        if child := self._children.get(values):
            return child
        values = tuple(map(_label, values))
        with self._lock:
            if values not in self._children and len(self._children) >= MAX_SERIES_PER_METRIC:
                values = tuple(v if n in _OWN_LABELS else OVERFLOW for n, v in zip(self._names, values, strict=True))
            return self._children.setdefault(values, self._metric.labels(*values))

    def children(self) -> list[M]:
        return list(self._children.values())

    def remove_model(self, model: str) -> None:
        if "model" in self._names:
            position = self._names.index("model")
            with self._lock:
                for values in [values for values in self._children if values[position] == _label(model)]:
                    del self._children[values]
                    self._metric.remove(*values)


def _label(text: str) -> str:
    text = printable(text[:MAX_LABEL_LENGTH] + text[MAX_LABEL_LENGTH:][-9:])
    # The end is kept, since that is where a model's digest stands.
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 10]}…{text[-9:]}"


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._families: list[Family[Any]] = []
        self._models: dict[str, None] = {}
        add = self.add

        self.environment_initialized = add(
            Counter,
            "environment_initialized",
            "Handshakes, and environments that trainers reported.",
            ("source", "unity_package_version", "communication_version", *ENVIRONMENT_FIELDS),
        )
        self.behavior_initialized = add(
            Counter,
            "behavior_initialized",
            "Times that a behavior was first bound to a model, and behaviors that trainers reported.",
            ("source", "behavior", *BEHAVIOR_FIELDS),
        )
        self.remote_policy_initialized = add(
            Counter,
            "remote_policy_initialized",
            "First decisions of a behavior in a player.",
            ("behavior", "observation_shapes", "compression", "continuous_actions", "discrete_branches"),
        )

        self.players = add(Gauge, "players", "Connected players.").labels()
        self.agents = add(Gauge, "agents", "Agents of connected players that are in an episode.", ("behavior",))
        self.joins = add(Counter, "players_joined", "Conversations started, by how.", ("reason",))
        self.leaves = add(Counter, "players_left", "Conversations ended, by how.", ("reason",))
        self.refusals = add(Counter, "refused_calls", "Calls answered with an error.", ("reason",))
        self.retries = add(
            Counter, "retried_steps", "Steps that a relay repeated and that were not run again."
        ).labels()

        by_model = ("behavior", "model")
        self.decisions = add(Counter, "decisions", "Actions that a model chose.", by_model)
        self.fallbacks = add(Counter, "fallback_actions", "Idle actions sent.", ("behavior", "reason"))
        self.memory_resets = add(
            Counter, "memory_resets", "Agents that lost their memory in mid-episode.", ("behavior", "reason")
        )
        self.episodes = add(Counter, "episodes", "Episodes ended.", (*by_model, "ending"))
        self.episode_return = add(Summary, "episode_return", "Returns of episodes that one model played.", by_model)
        self.episode_group_return = add(
            Summary, "episode_group_return", "Group rewards of those episodes, for agents in a group.", by_model
        )
        self.episode_length = add(
            Summary, "episode_length_decisions", "Lengths of episodes that one model played.", by_model
        )

        self.step_seconds = add(
            Histogram, "step_duration_seconds", "Time in each stage of a step.", ("stage",), buckets=SECONDS_BUCKETS
        )
        self.batch_size = add(
            Histogram, "batch_size", "Agents in one run of a model.", ("model",), buckets=[4**n for n in range(8)]
        )
        self.model_loads = add(Counter, "model_loads", "Model files read.", ("result",))
        self.models_loaded = add(Gauge, "models_loaded", "Models that are loaded for new episodes.").labels()
        self.refused_models = add(Gauge, "refused_models", "Model files that are refused or absent.").labels()
        self.model_misfits = add(
            Counter, "model_misfits", "Times that a model did not fit a player's behavior.", by_model
        )

        statistic = ("key", "aggregation")
        self.statistics = add(Summary, "game_statistic", "Values that games gave to their StatsRecorder.", statistic)
        self.last_statistics = add(Gauge, "game_statistic_last", "The latest value of each game statistic.", ("key",))
        self.skipped_frames = add(
            Counter, "side_channel_frames_skipped", "Side-channel frames that were not understood.", ("reason",)
        )
        # An alert on an increase cannot see a series that is born at 1.
        for result in ("loaded", "failed"):
            self.model_loads.labels(result)

    def add(
        self,
        kind: Callable[..., Labelled[M]],
        name: str,
        description: str,
        labels: tuple[str, ...] = (),
        **options: Any,
    ) -> Family[M]:
        metric = kind(name, description, labels, namespace="policy_broker", registry=self.registry, **options)
        family = Family(metric, labels)
        self._families.append(family)
        return family

    def run_observer(self, model: str) -> Callable[[int, float], None]:
        self._models.pop(model, None)
        self._models[model] = None
        observe_rows, observe_seconds = self.batch_size.labels(model).observe, self.stage("inference")

        def observe(rows: int, seconds: float) -> None:
            observe_rows(rows)
            observe_seconds(seconds)

        return observe

    def stage(self, name: str) -> Callable[[float], None]:
        return self.step_seconds.labels(name).observe

    def forget_retired_models(self, in_use: Collection[str]) -> None:
        for model in [model for model in self._models if model not in in_use][:-RETIRED_MODELS_KEPT]:
            del self._models[model]
            for family in self._families:
                family.remove_model(model)
