"""Loads episodes into Tianshou's replay buffers."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from policy_broker_client import tensor_names as names
from policy_broker_client.extras import require_extra
from policy_broker_client.recordings.episodes import Episode
from policy_broker_client.recordings.format import RecordingError

require_extra("tianshou", "tianshou")

from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer  # noqa: E402

_TIANSHOU_NAMES = {names.LOG_PROB: "logp_old", names.VALUE_ESTIMATE: "v_s"}


def replay_buffer(episodes: Iterable[Episode], *, masks: bool = False) -> ReplayBuffer:
    """A full buffer, with each episode's steps side by side.

    With `masks`, an observation is `Batch(obs, mask)`, as the DQN family takes it.
    """
    usable = _usable(episodes)
    terminated, truncated = map(np.concatenate, zip(*(episode.endings() for episode in usable), strict=True))
    batch = Batch(
        obs=_observations(usable, slice(None, -1), masks=masks),
        act=_actions(usable),
        rew=np.concatenate([episode.rewards for episode in usable], dtype=np.float64),
        terminated=terminated,
        truncated=truncated,
        done=terminated | truncated,
        obs_next=_observations(usable, slice(1, None), masks=masks),
    )
    buffer = ReplayBuffer.from_data(**batch)
    # `from_data` leaves this at 0, which makes the first step look like the end of an episode.
    buffer.last_index[0] = len(buffer) - 1
    lengths = list(map(len, usable))
    info: Any = Batch(
        idle=np.concatenate([episode.idle for episode in usable]),
        group_id=np.concatenate([episode.group_ids[:-1] for episode in usable]),
        group_reward=np.concatenate([episode.group_rewards for episode in usable]),
        cut=np.repeat([episode.cut for episode in usable], lengths),
        complete=np.repeat([episode.complete for episode in usable], lengths),
    )
    buffer.set_array_at_key(info, "info")
    for name, key in _TIANSHOU_NAMES.items():
        if any(name in episode.extras for episode in usable):
            values = [episode.extras.get(name, np.full(len(episode), np.nan, np.float32)) for episode in usable]
            buffer.set_array_at_key(np.concatenate(values), key)
    return buffer


def prioritized_replay_buffer(
    episodes: Iterable[Episode], *, alpha: float, beta: float, masks: bool = False
) -> PrioritizedReplayBuffer:
    """As `replay_buffer`, with the same priority for every step."""
    plain = replay_buffer(episodes, masks=masks)
    buffer = PrioritizedReplayBuffer(len(plain), alpha, beta)
    buffer.update(plain)
    return buffer


def _usable(episodes: Iterable[Episode]) -> list[Episode]:
    """A single NaN would spread to every weight of a network."""
    given = list(episodes)
    usable = [e for e in given if all(np.isfinite(array).all() for array in (e.rewards, *e.observations.values()))]
    if len(usable) < len(given):
        warnings.warn(f"Left out {len(given) - len(usable)} episodes that hold NaN or infinity.", stacklevel=3)
    if not usable:
        raise RecordingError("There are no episodes to load: record for longer, or choose more of them.")
    return usable


def _observations(episodes: list[Episode], steps: slice, *, masks: bool) -> Any:
    """One array for a lone sensor or for vectors alone, which is how `export_policy` joins `sensors`."""
    sensors = {
        name: np.concatenate([episode.observations[name][steps] for episode in episodes])
        for name in episodes[0].observations
    }
    arrays = list(sensors.values())
    if len(arrays) == 1:
        observation: Any = arrays[0]
    elif {array.ndim for array in arrays} == {2}:
        observation = np.concatenate(arrays, axis=1)
    else:
        observation = Batch(sensors)
    if masks:
        return Batch(obs=observation, mask=np.concatenate([episode.action_masks[steps] for episode in episodes]))
    return observation


def _actions(episodes: list[Episode]) -> Any:
    continuous = np.concatenate([_unmapped(episode) for episode in episodes])
    discrete = np.concatenate([episode.discrete_actions for episode in episodes], dtype=np.int64)
    if not discrete.size:
        return continuous
    discrete = discrete[:, 0] if discrete.shape[1] == 1 else discrete
    if not continuous.size:
        return discrete
    return Batch({names.CONTINUOUS_ACTIONS: continuous, names.DISCRETE_ACTIONS: discrete})


def _unmapped(episode: Episode) -> NDArray[np.float32]:
    """Tianshou's buffers hold an action from before clipping and scaling, and `logp_old` belongs to that one."""
    act = episode.extras.get(names.ACT)
    return episode.continuous_actions if act is None else np.where(np.isnan(act), episode.continuous_actions, act)
