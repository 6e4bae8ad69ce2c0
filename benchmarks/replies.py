"""Checks that a server was timed while it ran the model. Idle actions would be far cheaper."""

import numpy as np

from benchmarks.http2 import LoadError
from benchmarks.load import Run
from benchmarks.script import Script
from policy_broker_client.stubs.communicator_objects.unity_pb2 import UnityMessageProto
from support.broker import RunningBroker


def idle_share(script: Script, run: Run) -> float:
    """The share of sampled actions that equal the idle action. Raises LoadError for one that Unity could not use."""
    scene, idle = script.scene, []
    for step, reply in run.samples:
        entries = UnityMessageProto.FromString(reply).unity_input.rl_input.agent_actions[scene.key].value
        sizes = [(len(entry.continuous_actions), len(entry.discrete_actions)) for entry in entries]
        if sizes != [(scene.actions.continuous, len(scene.actions.branches))] * scene.agents:
            raise LoadError(f"a reply does not hold {scene.actions} for each of {scene.agents} agents")
        continuous = np.array([entry.continuous_actions for entry in entries])
        discrete = np.array([entry.discrete_actions for entry in entries])
        is_idle, start = ~continuous.any(1), 0
        if not np.isfinite(continuous).all():
            raise LoadError(f"an action of {scene.behavior} is not finite")
        for chosen, size in zip(discrete.T, scene.actions.branches, strict=True):
            if ((chosen < 0) | (chosen >= size)).any():
                raise LoadError(f"an action of {scene.behavior} is outside its branch")
            is_idle &= chosen == script.masks[step, :, start : start + size].argmin(1)
            start += size
        idle.append(is_idle)
    return float(np.mean(idle))


def check_actions(script: Script, run: Run, peer_idle_share: float = 0) -> None:
    """A discrete model may well choose the idle action, but not always, unless it does so for the peer too."""
    share = idle_share(script, run)
    if (share > 0 if script.scene.actions.continuous else share == 1) and peer_idle_share < 0.9:
        raise LoadError(f"{share:.0%} of the sampled actions of {script.scene.behavior} are idle actions")


def check_no_fallbacks(broker: RunningBroker, behavior: str) -> None:
    for sample in broker.samples("fallback_actions_total", behavior=behavior):
        if sample.value:
            raise LoadError(
                f"the broker sent {sample.value:.0f} idle actions for {behavior}: {sample.labels['reason']}"
            )


def check_broker(broker: RunningBroker, script: Script, run: Run, peer_idle_share: float = 0) -> None:
    check_no_fallbacks(broker, script.scene.behavior)
    check_actions(script, run, peer_idle_share)
