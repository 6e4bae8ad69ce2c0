"""Any torch.nn.Module. docs/client.md says what it may return."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from policy_broker_client import tensor_names as names
from policy_broker_client.errors import ExportError
from policy_broker_client.export.adapter import Adapter, Proposal, distribution_outputs, rows
from policy_broker_client.spec import ActionSpec

ACTIONS = (names.CONTINUOUS_ACTIONS, names.DISCRETE_ACTIONS)


class ModuleAdapter(Adapter):
    def __init__(self, module: torch.nn.Module, actions: ActionSpec | None, memory_size: int) -> None:
        super().__init__()
        if not isinstance(actions, ActionSpec) or not (actions.continuous or actions.branches):
            raise ExportError(
                "Say what the module's output means: pass actions=ActionSpec(continuous=N) "
                "or actions=ActionSpec(branches=(N, ...))."
            )
        self.module, self.actions, self.memory_size = module, actions, memory_size

    def forward(self, observation: Any, allowed: Tensor | None, memory: Tensor | None) -> Proposal:
        outputs = self._call(observation, memory)
        proposal = Proposal(memory=outputs.pop(names.RECURRENT_OUT, None))
        for name in ACTIONS:
            output = outputs.pop(name, None)
            for distribution in _distributions(output):
                proposal.add_distribution(distribution, sampled=self.sampled)
            if isinstance(output, Tensor) and name == names.CONTINUOUS_ACTIONS:
                proposal.mean = rows(output)
            elif isinstance(output, Tensor):
                proposal.scores = self._split_scores(output)
        found = ActionSpec(
            0 if proposal.mean is None else proposal.mean.shape[1], tuple(scores.shape[1] for scores in proposal.scores)
        )
        if found != ActionSpec(self.actions.continuous, tuple(self.actions.branches)):
            raise ExportError(f"The module returns {found}, but `actions` says {self.actions}.")
        proposal.further = outputs
        return proposal

    def original(self, observation: Any, state: Any) -> tuple[dict[str, Any], Any]:
        if isinstance(observation, Mapping):
            tensors: Any = {key: torch.tensor(array, dtype=torch.float32) for key, array in observation.items()}
        else:
            tensors = torch.tensor(observation, dtype=torch.float32)
        outputs = self._call(tensors, state)
        continuous, discrete = (outputs.pop(name, None) for name in ACTIONS)
        for name, output in (
            (names.DETERMINISTIC_CONTINUOUS_ACTIONS, continuous),
            (names.DETERMINISTIC_DISCRETE_ACTIONS, discrete),
        ):
            if distributions := _distributions(output):
                modes = torch.cat([rows(distribution.mode) for distribution in distributions], 1)
                outputs = {name: modes} | distribution_outputs(distributions) | outputs
            elif output is not None and output is discrete:
                outputs[name] = torch.stack([scores.argmax(1) for scores in self._split_scores(output)], 1)
            elif output is not None:
                outputs[name] = output
        return outputs, outputs.get(names.RECURRENT_OUT)

    def _call(self, observation: Any, memory: Tensor | None) -> dict[str, Any]:
        """Brings every form of result to the fullest one, a dict by output name."""
        arguments = list(observation.values()) if isinstance(observation, Mapping) else [observation]
        if self.memory_size:
            arguments.append(torch.zeros(len(arguments[0]), self.memory_size) if memory is None else memory)
        result, memory = self.module(*arguments), None
        if isinstance(result, tuple) and len(result) == 2 and not isinstance(result[1], Distribution):
            result, memory = result
        if not isinstance(result, Mapping):
            result = {names.CONTINUOUS_ACTIONS if self.actions.continuous else names.DISCRETE_ACTIONS: result}
        outputs = dict(result) if memory is None else {**result, names.RECURRENT_OUT: memory}
        memory = outputs.get(names.RECURRENT_OUT)
        shape = tuple(memory.shape[1:]) if isinstance(memory, Tensor) else memory
        if shape != ((self.memory_size,) if self.memory_size else None):
            raise ExportError(
                f"`memory_size` is {self.memory_size}, which does not fit what the module returns. A recurrent module "
                "takes its memory as a last argument [agents, memory_size] and returns (output, memory)."
            )
        return outputs

    def _split_scores(self, scores: Tensor) -> list[Tensor]:
        if not scores.is_floating_point() or rows(scores).shape[1] != sum(self.actions.branches):
            raise ExportError(
                f"The module returns {scores.dtype} of shape {list(scores.shape[1:])} for {self.actions}. "
                "Return a float score for every action, so that masks can apply."
            )
        return list(rows(scores).split(list(self.actions.branches), 1))


def _distributions(output: Any) -> list[Distribution]:
    listed = output if isinstance(output, list | tuple) else [output]
    return [item for item in listed if isinstance(item, Distribution)]
