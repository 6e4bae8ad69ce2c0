"""Builds ML-Agents' two training events. Unity never sends them, and a field that nothing shows stays unknown."""

import json
import platform
from collections.abc import Mapping
from typing import Any

from policy_broker.config.settings import Settings
from policy_broker.inference.interface import ModelFacts
from policy_broker.repository.runs import trainer_name
from policy_broker.telemetry.events import UNKNOWN, without_paths
from policy_broker_client.stubs.communicator_objects.training_analytics_pb2 import (
    TrainingBehaviorInitialized,
    TrainingEnvironmentInitialized,
)
from policy_broker_client.version import __version__

_RUN_OPTIONS = {"deterministic", "seed", "device", "workers", "num_areas", "engine"}


def environment_event(
    settings: Settings, parameters: Mapping[str, Any], torch_version: str, players: int
) -> TrainingEnvironmentInitialized:
    options = settings.model_dump(include=_RUN_OPTIONS, exclude_none=True) | {"environment_parameters": parameters}
    return TrainingEnvironmentInitialized(
        mlagents_version="Custom",  # ML-Agents' own word for a trainer that is not mlagents-learn
        mlagents_envs_version=f"policy-broker {__version__}",
        python_version=platform.python_version(),
        torch_version=torch_version,
        torch_device_type=settings.device,
        num_envs=players,
        num_environment_parameters=len(parameters),
        run_options=json.dumps(options),
    )


def behavior_event(behavior: str, facts: ModelFacts, run_options: Mapping[str, Any]) -> TrainingBehaviorInitialized:
    """What the run's configuration says of this behavior, and otherwise what the graph shows."""
    event = TrainingBehaviorInitialized(
        behavior_name=behavior,
        trainer_type=facts.trainer_type or UNKNOWN,
        recurrent_enabled=facts.memory_size > 0,
        visual_encoder=facts.visual_encoder or UNKNOWN,
        num_network_layers=facts.layers,
        num_network_hidden_units=facts.hidden_units,
    )
    trainer = _section(run_options, "behaviors", behavior) or _section(run_options, "behaviors", trainer_name(behavior))
    if not trainer:
        return event
    network, rewards = _section(trainer, "network_settings"), _section(trainer, "reward_signals")
    configured = TrainingBehaviorInitialized(
        trainer_type=_text(trainer.get("trainer_type")),
        behavioral_cloning_enabled=trainer.get("behavioral_cloning") is not None,
        visual_encoder=_text(network.get("vis_encode_type")),
        num_network_layers=_count(network.get("num_layers")),
        num_network_hidden_units=_count(network.get("hidden_units")),
        trainer_threaded=trainer["threaded"] if isinstance(trainer.get("threaded"), bool) else None,
        self_play_enabled=trainer.get("self_play") is not None,
        curriculum_enabled=_has_curriculum(behavior, run_options),
        config=json.dumps(without_paths(trainer), default=str),
    )
    for signal in ("extrinsic", "gail", "curiosity", "rnd") if rewards else ():
        setattr(configured, f"{signal}_reward_enabled", signal in rewards)
    event.MergeFrom(configured)
    return event


def _has_curriculum(behavior: str, run_options: Mapping[str, Any]) -> bool:
    parameters = _section(run_options, "environment_parameters")
    curricula = [_section(parameters, name).get("curriculum") for name in parameters]
    lessons = [lesson for curriculum in curricula if isinstance(curriculum, list) for lesson in curriculum]
    names = behavior, trainer_name(behavior)
    return any(_section(lesson, "completion_criteria").get("behavior") in names for lesson in lessons)


def _section(options: Any, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        options = options.get(key) if isinstance(options, Mapping) else None
    return options if isinstance(options, Mapping) else {}


def _text(value: Any) -> str:
    """Some releases dump an enum as a tagged list that holds its value."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return value if isinstance(value, str) and value.isprintable() else ""


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None
