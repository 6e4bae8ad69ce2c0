"""Tianshou's policies. Those that stay in Torch are traced through their own `forward`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tianshou.algorithm.algorithm_base import Algorithm, Policy
from tianshou.algorithm.imitation.discrete_bcq import DiscreteBCQPolicy
from tianshou.algorithm.modelfree.a2c import ActorCriticOnPolicyAlgorithm
from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
from tianshou.algorithm.modelfree.fqf import FQFPolicy
from tianshou.algorithm.modelfree.iqn import IQNPolicy
from tianshou.data import Batch
from torch import Tensor

from policy_broker_client import tensor_names as names
from policy_broker_client.export.adapter import (
    Adapter,
    Proposal,
    box_bounds,
    branches,
    distribution_outputs,
    rows,
    stretched,
)
from policy_broker_client.spec import Shape

SQUASH_EPSILON = float(np.finfo(np.float32).eps)
# A state that is one tensor, and not a dict of them.
WHOLE = ""
# Entries of a policy's result that become outputs of the same name.
PASSED_THROUGH = (names.TAUS, names.QUANTILES_TAU, names.Q_VALUE, names.IMITATION_LOGITS)


def acting_parts(trained: "Algorithm[Any, Any] | Policy") -> tuple[Policy, torch.nn.Module | None]:
    """The policy, and its critic if that values a state alone."""
    critic = trained.critic if isinstance(trained, ActorCriticOnPolicyAlgorithm) else None
    if critic is not None and any(isinstance(layer, torch.nn.RNNBase) for layer in critic.modules()):
        critic = None  # It reads a stack of past observations, which a step does not have.
    return (trained.policy if isinstance(trained, Algorithm) else trained), critic


class TianshouAdapter(Adapter):
    def __init__(self, policy: Any, critic: torch.nn.Module | None) -> None:
        super().__init__()
        self.policy, self.critic = policy.eval(), critic and critic.eval()
        self.sampled = not getattr(policy, "deterministic_eval", False)
        policy.deterministic_eval, policy.is_within_training_step = True, False
        if isinstance(policy, FQFPolicy):
            policy.model.training = True  # For `quantiles_tau`. Its layers stay in evaluation mode.
        self.observation_space = space = policy.observation_space
        self.learns_values = isinstance(policy, DiscreteQLearningPolicy)
        if self.learns_values and isinstance(space, spaces.Dict) and "obs" in space.spaces:
            self.observation_space = space["obs"]  # Its "mask" comes as `action_masks`.
        if isinstance(policy.action_space, spaces.Box):
            self.low, self.high = box_bounds(policy.action_space)
        self.state_shapes: dict[str, Shape] = {}

    def forward(self, observation: Any, allowed: Tensor | None, memory: Tensor | None) -> Proposal:
        batch = Batch(obs=observation, info=Batch())
        state = None if memory is None else self._unpack_state(memory)
        if self.learns_values and not isinstance(self.policy, DiscreteBCQPolicy):
            result = self._evaluate_actions(batch, state)
        else:
            result = self.policy(batch, state)
        proposal = Proposal(further=self._further_outputs(batch, result))
        if "dist" in result:
            proposal.add_distribution(result.dist, sampled=self.sampled)
            proposal.squash_epsilon = SQUASH_EPSILON if "log_prob" in result else None
        elif isinstance(self.policy.action_space, spaces.Box):
            proposal.mean = rows(result.act)
        elif isinstance(self.policy, DiscreteBCQPolicy):
            proposal.scores = [self._likely_values(result, allowed)]
        else:
            proposal.scores = branches(result.get(names.Q_VALUE, result.logits))
        if entries := _state_entries(result.get("state")):
            self.state_shapes = {key: tuple(entry.shape[1:]) for key, entry in entries.items()}
            proposal.memory = torch.cat([entry.flatten(1) for entry in entries.values()], 1)
        return proposal

    def map_action(self, act: Tensor) -> Tensor:
        if self.policy.action_bound_method == "clip":
            act = act.clamp(-1, 1)
        elif self.policy.action_bound_method == "tanh":
            act = act.tanh()
        return stretched(act, self.low, self.high) if self.policy.action_scaling else act

    def original(self, observation: Any, state: Any) -> tuple[dict[str, Any], Any]:
        batch = Batch(obs=observation, info=Batch())
        result = self.policy(batch, state)
        outputs: dict[str, Any] = self._further_outputs(batch, result)
        if "dist" in result:
            outputs |= distribution_outputs([result.dist])
        continuous = isinstance(self.policy.action_space, spaces.Box)
        name = names.DETERMINISTIC_CONTINUOUS_ACTIONS if continuous else names.DETERMINISTIC_DISCRETE_ACTIONS
        return outputs | {name: self.policy.map_action(result.act)}, result.get("state")

    def _evaluate_actions(self, batch: Batch, state: Any) -> Batch:
        """Stands in for the `forward` of the DQN family, which cannot be traced since it returns numpy."""
        policy, common = self.policy, {"state": state, "info": batch.info}
        if isinstance(policy, FQFPolicy):
            (logits, fractions, inner), state = policy.model(batch.obs, propose_model=policy.fraction_model, **common)
            widths = fractions.taus[:, 1:] - fractions.taus[:, :-1]
            values = (widths.unsqueeze(1) * logits).sum(2)
            return Batch(logits=logits, q_value=values, state=state, fractions=fractions, quantiles_tau=inner)
        if isinstance(policy, IQNPolicy):
            (logits, taus), state = policy.model(batch.obs, sample_size=policy.sample_size, **common)
            return Batch(logits=logits, q_value=policy.compute_q_value(logits, None), state=state, taus=taus)
        logits, state = policy.model(batch.obs, **common)
        return Batch(logits=logits, q_value=policy.compute_q_value(logits, None), state=state)

    def _likely_values(self, result: Batch, allowed: Tensor | None) -> Tensor:
        """BCQ rules out actions far less likely than the likeliest, which under a mask is the likeliest allowed."""
        logits = result.imitation_logits if allowed is None else result.imitation_logits.where(allowed, -math.inf)
        unlikely = logits - logits.amax(1, keepdim=True) < self.policy._log_tau
        return torch.where(unlikely, -math.inf, result.q_value)

    def _further_outputs(self, batch: Batch, result: Batch) -> dict[str, Tensor]:
        outputs = {name: result[name] for name in PASSED_THROUGH if name in result}
        # A Gaussian's "logits" are its mean and std, which have outputs of their own.
        if "logits" in result and not isinstance(self.policy.action_space, spaces.Box):
            outputs[names.LOGITS] = result.logits
        if "fractions" in result:
            outputs[names.FRACTIONS] = result.fractions.taus
            outputs[names.TAU_HATS] = result.fractions.tau_hats
            outputs[names.ENTROPIES] = result.fractions.entropies
        state = _state_entries(result.get("state"))
        if tuple(state) == (names.HIDDEN, names.CELL):
            outputs |= state
        if self.critic is not None:
            outputs[names.VALUE_ESTIMATE] = self.critic(batch.obs)
        return outputs

    def _unpack_state(self, memory: Tensor) -> Any:
        shapes = self.state_shapes
        pieces = memory.split([math.prod(shape) for shape in shapes.values()], 1)
        entries = {key: piece.reshape(-1, *shapes[key]) for key, piece in zip(shapes, pieces, strict=True)}
        return entries[WHOLE] if WHOLE in entries else Batch(entries)


def _state_entries(state: Any) -> dict[str, Tensor]:
    if isinstance(state, Batch | Mapping):
        return dict(state.items())
    return {} if state is None else {WHOLE: state}
