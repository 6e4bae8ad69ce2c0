"""Publishes each initialized event three ways: as a metric, as a log line, and among the recent ones in /status."""

import json
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from google.protobuf.message import Message

from policy_broker.protocol.sensors import Sensor
from policy_broker.telemetry.metrics import BEHAVIOR_FIELDS, ENVIRONMENT_FIELDS, MAX_LABEL_LENGTH, Metrics
from policy_broker.telemetry.training_events import UNKNOWN, without_paths
from policy_broker_client import logs
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects.training_analytics_pb2 import (
    TrainingBehaviorInitialized,
    TrainingEnvironmentInitialized,
)

RECENT_EVENTS_OF_A_KIND = 50
# The players that /status still shows after they have left.
RECENT_DEPARTURES = 50
_MAX_OPTIONS_LENGTH = 2**16


class Analytics:
    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics
        # Apart, so that a crowd of handshakes does not push out the few behavior events.
        self._recent: dict[str, deque[dict[str, Any]]] = {}

    def recent(self) -> list[dict[str, Any]]:
        events = [event for kind in self._recent.copy().values() for event in kind.copy()]
        return sorted(events, key=lambda event: event["time"])

    def environment_initialized(
        self, message: TrainingEnvironmentInitialized, source: str, package: str = "", communication: str = ""
    ) -> None:
        """`source` is "broker" or "trainer". The versions are those in a player's hello."""
        labels = {
            "source": source,
            "unity_package_version": package[:MAX_LABEL_LENGTH] or UNKNOWN,
            "communication_version": communication[:MAX_LABEL_LENGTH] or UNKNOWN,
            **_fields(message, ENVIRONMENT_FIELDS),
        }
        self.metrics.environment_initialized.labels(*map(_label, labels.values())).inc()
        options = _options(message.run_options)
        self._publish("environment_initialized", **labels, num_envs=message.num_envs, run_options=options)

    def behavior_initialized(self, message: TrainingBehaviorInitialized, source: str, model: str = UNKNOWN) -> None:
        labels = {
            "source": source,
            "behavior": message.behavior_name[:MAX_LABEL_LENGTH],
            **_fields(message, BEHAVIOR_FIELDS),
        }
        self.metrics.behavior_initialized.labels(*map(_label, labels.values())).inc()
        self._publish("behavior_initialized", **labels, model=model, config=_options(message.config))

    def remote_policy_initialized(
        self, player: int, behavior: str, sensors: Sequence[Sensor], actions: ActionSpec | None
    ) -> None:
        compression = ["png" if sensor.compressed else "none" for sensor in sensors]
        self.metrics.remote_policy_initialized.labels(
            behavior,
            ",".join("x".join(map(str, sensor.declared_shape)) for sensor in sensors) or "none",
            "png" if "png" in compression else "none",
            str(actions.continuous) if actions else UNKNOWN,
            (",".join(map(str, actions.branches)) or "none") if actions else UNKNOWN,
        ).inc()
        self._publish(
            "remote_policy_initialized",
            player=player,
            behavior=behavior,
            sensors=[
                {
                    "name": sensor.name,
                    "shape": sensor.declared_shape,
                    "dimension_properties": sensor.dimension_properties,
                    "compression": kind,
                    "observation_type": "goal_signal" if sensor.goal_signal else "default",
                }
                for sensor, kind in zip(sensors, compression, strict=True)
            ],
            continuous_actions=actions.continuous if actions else UNKNOWN,
            discrete_branches=actions.branches if actions else UNKNOWN,
        )

    def _publish(self, event: str, **fields: object) -> None:
        logs.info(event, **fields)
        recent = self._recent.setdefault(event, deque(maxlen=RECENT_EVENTS_OF_A_KIND))
        recent.append({"event": event, "time": time.time(), **fields})


def _fields(message: Message, names: Sequence[str]) -> dict[str, object]:
    fields = {}
    for name in names:
        value = getattr(message, name)
        known = message.HasField(name) if message.DESCRIPTOR.fields_by_name[name].has_presence else value != ""
        fields[name] = (value[:MAX_LABEL_LENGTH] if isinstance(value, str) else value) if known else UNKNOWN
    return fields


def _label(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _options(text: str) -> Any:
    """Text that is not JSON is dropped, since its paths cannot be found."""
    try:
        # Python writes NaN and Infinity, which other readers of /status would reject.
        return without_paths(json.loads(text[:_MAX_OPTIONS_LENGTH], parse_constant=str))
    except (ValueError, RecursionError):
        return UNKNOWN
