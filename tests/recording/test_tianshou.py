"""Recordings in Tianshou's real buffers, under its own return and advantage functions."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tianshou.algorithm import PPO, Algorithm
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import types
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.torch_utils import policy_within_training_step
from torch.distributions import Independent, Normal

from policy_broker_client.export import export_policy
from policy_broker_client.recordings import Recording, RecordingError
from policy_broker_client.recordings.to_tianshou import prioritized_replay_buffer, replay_buffer
from recording.game import Game, RecordingCore, expected
from support.behaviors import ACTIONS, BALL, GRID, MEMORY, write_memory
from support.graphs import write_mlp

GAMMA, LAMBDA = 0.9, 0.8


def new_ppo():
    torch.manual_seed(0)
    actor_net, critic_net = (Net(state_shape=(4,), hidden_sizes=[16]) for _ in range(2))
    with warnings.catch_warnings(action="ignore"):  # It warns of a bounded actor even for an unbounded one.
        policy = ProbabilisticActorPolicy(
            actor=ContinuousActorProbabilistic(preprocess_net=actor_net, action_shape=(2,), unbounded=True),
            dist_fn=lambda parameters: Independent(Normal(*parameters), 1),
            observation_space=spaces.Box(-5, 5, (4,)),
            action_space=spaces.Box(0, 10, (2,)),
        )
    critic = ContinuousCritic(preprocess_net=critic_net)
    return PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory(), gamma=GAMMA, gae_lambda=LAMBDA)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """By behavior, the episodes as read, and the same as the game kept them. Ball is played by an exported PPO."""
    models, folder = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("recording")
    export_policy(new_ppo(), models / "Ball.onnx")
    write_memory(models / "Memory.onnx")
    write_mlp(models / "Grid.onnx", sensors=((4,),), continuous=0, branches=(3, 2))
    with RecordingCore(models, folder) as core:
        games = {key: Game(core.join(key, spec).decide, spec.branches).play(25) for key, spec in ACTIONS.items()}
    result = {}
    for key, game in games.items():
        episodes = list(Recording(folder).episodes(key.partition("?")[0]))
        by_serial = {moments[0].values[0]: expected(moments) for moments in game.whole_episodes()}
        result[key] = episodes, [by_serial.pop(episode.observations["obs_0"][0, 0]) for episode in episodes]
        assert not by_serial
    return result


def joined(truth, name, steps=slice(None)):
    return [entry for episode in truth for entry in episode[name][steps]]


def assert_has_fields(batch, protocol):
    fields = {name for base in protocol.__mro__ for name in vars(base).get("__annotations__", ())}
    assert {"obs", "rew"} <= fields <= set(batch.get_keys())


@pytest.mark.parametrize("load", [replay_buffer, lambda e, **o: prioritized_replay_buffer(e, alpha=0.6, beta=0.4, **o)])
def test_rollout_batch(recorded, load):
    episodes, truth = recorded[GRID]
    buffer = load(episodes, masks=True)
    batch, indices = buffer.sample(0)
    assert_has_fields(batch, types.RolloutBatchProtocol)
    for observation, steps in ((batch.obs, slice(None, -1)), (batch.obs_next, slice(1, None))):
        assert observation.obs.tolist() == joined(truth, "observations", steps)
        assert observation.mask.tolist() == joined(truth, "masks", steps)
    assert batch.act.tolist() == joined(truth, "actions")
    assert batch.rew.tolist() == joined(truth, "rewards")
    assert batch.info.group_reward.tolist() == joined(truth, "group_rewards")
    ends = np.cumsum([len(episode["rewards"]) for episode in truth]) - 1
    assert np.flatnonzero(batch.terminated).tolist() == ends[[episode["terminated"] for episode in truth]].tolist()
    assert np.flatnonzero(batch.terminated ^ batch.truncated).tolist() == ends.tolist()
    assert np.flatnonzero(buffer.next(indices) == indices).tolist() == ends.tolist()
    assert "logp_old" not in batch
    assert not buffer.hasnull()


def test_prio_batch(recorded):
    buffer = prioritized_replay_buffer(recorded[BALL][0], alpha=1, beta=1)
    batch, _ = buffer.sample(16)
    assert_has_fields(batch, types.PrioBatchProtocol)
    assert batch.weight.tolist() == [1] * 16
    buffer.update_weight(np.array([3]), np.array([1e9]))
    batch, indices = buffer.sample(16)
    assert indices.tolist() == [3] * 16
    assert batch.logp_old.tolist() == [replay_buffer(recorded[BALL][0]).logp_old[3]] * 16


def test_batch_with_returns(recorded):
    episodes, truth = recorded[MEMORY]
    buffer = replay_buffer(episodes)
    batch, indices = buffer.sample(0)
    batch = Algorithm.compute_nstep_return(batch, buffer, indices, lambda _, at: torch.full((len(at),), 5.0), GAMMA, 3)
    returns = []
    for episode in truth:
        for t in range(len(episode["rewards"])):
            rewards = episode["rewards"][t : t + 3]
            is_over = episode["terminated"] and t + 3 >= len(episode["rewards"])
            returns.append(np.polyval([*rewards, 0 if is_over else 5][::-1], GAMMA))
    assert_has_fields(batch, types.BatchWithReturnsProtocol)
    np.testing.assert_allclose(batch.returns.flatten(), returns, atol=1e-5)
    assert np.column_stack([batch.act.continuous_actions, batch.act.discrete_actions]).tolist() == joined(
        truth, "actions"
    )


def test_batch_with_advantages_and_logp_old(recorded):
    """PPO recomputes `v_s` and `logp_old` from the buffer, and must arrive at what the broker recorded."""
    episodes, truth = recorded[BALL]
    ppo, buffer = new_ppo(), replay_buffer(episodes)
    as_recorded, indices = buffer.sample(0)
    batch = ppo._preprocess_batch(buffer[indices], buffer, indices)
    assert_has_fields(batch, types.BatchWithAdvantagesProtocol)
    assert_has_fields(batch, types.LogpOldProtocol)
    np.testing.assert_allclose(as_recorded.logp_old, batch.logp_old, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(as_recorded.v_s, batch.v_s, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(ppo.policy.map_action(as_recorded.act), joined(truth, "actions"), atol=1e-5)
    assert np.abs(as_recorded.act).max() > 1  # some were clipped on their way to the game

    advantages = []
    for episode in truth:
        values = ppo.critic(np.float32(episode["observations"])).detach().numpy().ravel()
        values[-1] *= not episode["terminated"]
        errors = episode["rewards"] + GAMMA * values[1:] - values[:-1]
        advantages += [np.polyval(errors[t:][::-1], GAMMA * LAMBDA) for t in range(len(errors))]
    np.testing.assert_allclose(batch.adv, advantages, rtol=1e-3, atol=1e-3)
    with policy_within_training_step(ppo.policy):
        assert np.isfinite(ppo.update(buffer, batch_size=32, repeat=1).loss.mean)


def test_vectors_are_joined_and_other_sensors_keep_their_names(recorded):
    episode = recorded[BALL][0][0]
    vector = episode.observations["obs_0"]
    vectors = replay_buffer([replace(episode, observations={"obs_0": vector, "obs_1": -vector})])
    assert vectors.obs.tolist() == np.hstack([vector, -vector])[:-1].tolist()
    mixed = replay_buffer([replace(episode, observations={"obs_0": vector, "obs_1": vector.reshape(-1, 2, 2)})])
    assert mixed.obs_next.obs_1.tolist() == vector[1:].reshape(-1, 2, 2).tolist()


def test_episodes_with_nan_are_left_out(recorded):
    sound = recorded[BALL][0][0]
    broken = replace(sound, observations={"obs_0": sound.observations["obs_0"] * np.nan})
    with pytest.warns(UserWarning, match="Left out 1 episodes"):
        assert len(replay_buffer([broken, sound])) == len(sound)
    with pytest.raises(RecordingError, match="no episodes"):
        replay_buffer([])
