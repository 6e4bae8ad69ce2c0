"""Stable-Baselines3's PPO, A2C, SAC, TD3, DDPG and DQN."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor
from torch.distributions import Distribution

from policy_broker_client import tensor_names as names
from policy_broker_client.errors import ExportError
from policy_broker_client.export.adapter import Adapter, Proposal, box_bounds, distribution_outputs, stretched


def attached_normalizer(model: BaseAlgorithm) -> Any:
    normalizer = model.get_vec_normalize_env()
    # A saved model does not hold its VecNormalize. Only an on-policy one shows that it had one.
    if normalizer is None and isinstance(model, OnPolicyAlgorithm) and model._last_original_obs is not None:
        raise ExportError(
            "The model was trained with VecNormalize, which it no longer holds. "
            "Pass normalizer=VecNormalize.load(path, env)."
        )
    return normalizer


class Sb3Adapter(Adapter):
    def __init__(self, policy: BasePolicy) -> None:
        super().__init__()
        if not isinstance(policy, ActorCriticPolicy | SACPolicy | TD3Policy | DQNPolicy):
            raise ExportError(f"Cannot export a {type(policy).__name__}; wrap its network in a torch.nn.Module.")
        self.policy = policy
        self.observation_space = policy.observation_space
        if isinstance(policy.action_space, spaces.Box):
            self.low, self.high = box_bounds(policy.action_space)

    def forward(self, observation: Any, allowed: Tensor | None, memory: Tensor | None) -> Proposal:
        policy = self.policy
        if isinstance(policy, TD3Policy):
            return Proposal(mean=policy.actor(observation))
        proposal = Proposal(further=self._values(observation))
        if isinstance(policy, DQNPolicy):
            proposal.scores = [proposal.further[names.Q_VALUE]]
        for distribution in self._distributions(observation):
            proposal.add_distribution(distribution, sampled=self.sampled)
        if proposal.mean is not None and policy.squash_output:
            squashing: Any = policy.actor.action_dist if isinstance(policy, SACPolicy) else policy.action_dist
            proposal.squash_epsilon = squashing.epsilon
        return proposal

    def map_action(self, act: Tensor) -> Tensor:
        if self.policy.squash_output:
            return stretched(act, self.low, self.high)
        return torch.minimum(torch.maximum(act, self.low), self.high)

    def original(self, observation: Any, state: Any) -> tuple[dict[str, Any], Any]:
        actions, _ = self.policy.predict(observation, deterministic=True)
        continuous = isinstance(self.policy.action_space, spaces.Box)
        name = names.DETERMINISTIC_CONTINUOUS_ACTIONS if continuous else names.DETERMINISTIC_DISCRETE_ACTIONS
        tensors, _ = self.policy.obs_to_tensor(observation)
        return {name: actions} | self._values(tensors) | distribution_outputs(self._distributions(tensors)), None

    def _values(self, observation: Any) -> dict[str, Tensor]:
        if isinstance(self.policy, DQNPolicy):
            return {names.Q_VALUE: self.policy.q_net(observation)}
        if isinstance(self.policy, ActorCriticPolicy):
            return {names.VALUE_ESTIMATE: self.policy.predict_values(observation)}
        return {}

    def _distributions(self, observation: Any) -> list[Distribution]:
        """State-dependent exploration shows here as the Gaussian that it gives for one step."""
        if isinstance(self.policy, SACPolicy):
            mean, log_std, more = self.policy.actor.get_action_dist_params(observation)
            found: Any = self.policy.actor.action_dist.proba_distribution(mean, log_std, **more).distribution
        elif isinstance(self.policy, ActorCriticPolicy):
            found = self.policy.get_distribution(observation).distribution
        else:
            found = []
        return found if isinstance(found, list) else [found]
