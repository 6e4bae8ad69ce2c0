"""torch.export archives."""

import numpy as np
import pytest
import torch

from policy_broker.compiler.loading import load_model
from policy_broker.inference.interface import ModelRefusedError
from policy_broker_client.spec import ActionSpec
from support.policies import bind, make_batch, random_masks


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = torch.nn.GRUCell(3, 4), torch.nn.Linear(4, 5)
        self.register_buffer("std", torch.tensor([0.5, 2.0]))

    def forward(self, obs_0, action_masks, recurrent_in):
        hidden = self.cell(obs_0, recurrent_in)
        mean, logits = self.head(hidden).split([2, 3], 1)
        chances = logits.masked_fill(action_masks == 0, -torch.inf).softmax(1)
        return {
            "continuous_actions": mean + torch.randn_like(mean) * self.std,
            "discrete_actions": torch.multinomial(chances, 1),
            "recurrent_out": hidden,
            "mean": mean,
            "chances": chances,
        }


class Stateless(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, obs_0):
        return self.function(obs_0)


def save(module, path, *widths, batched=True):
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(widths) if batched else None
    examples = tuple(torch.ones(2 if batched else 1, width) for width in widths)
    torch.export.save(torch.export.export(module.eval(), examples, dynamic_shapes=shapes), path)
    return path


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    torch.manual_seed(0)
    module = Recurrent().requires_grad_(False)
    return module, save(module, tmp_path_factory.mktemp("archive") / "model.pt2", 3, 3, 4)


def test_an_archive_is_not_opened_without_the_setting(recurrent, monkeypatch):
    monkeypatch.setattr(torch.export, "load", lambda _: pytest.fail("opened"))
    with pytest.raises(ModelRefusedError, match="allow_pt2"):
        load_model(recurrent[1])


@pytest.mark.parametrize("rows", [1, 9])
def test_an_archive_gives_its_modules_actions_without_the_noise(recurrent, rows):
    module, path = recurrent
    policy, random = bind(load_model(path, allow_pt2=True)), np.random.default_rng(0)
    assert (policy.actions, policy.memory_size) == (ActionSpec(2, (3,)), 4)
    memory, state = np.zeros((rows, 4), np.float32), torch.zeros(rows, 4)
    for _ in range(3):
        observations, allowed = random.random((rows, 3), np.float32), random_masks(random, (3,), rows)
        decisions = policy.run(make_batch([observations], allowed, memory))
        expected = module(torch.tensor(observations), torch.tensor(allowed), state)
        np.testing.assert_allclose(decisions.continuous, expected["mean"], atol=1e-5)
        np.testing.assert_array_equal(decisions.discrete[:, 0], expected["chances"].argmax(1))
        memory, state = decisions.memory, expected["recurrent_out"]


def test_an_archive_samples_from_the_keys(recurrent):
    batch = make_batch([np.zeros((4000, 3), np.float32)], None, np.zeros((4000, 4), np.float32))
    batch.noise_keys = np.arange(4000, dtype=np.uint64)
    first, second = (
        bind(load_model(recurrent[1], allow_pt2=True), deterministic=False, extras=["chances"]).run(batch)
        for _ in range(2)
    )
    np.testing.assert_array_equal(first.continuous, second.continuous)
    np.testing.assert_allclose(first.continuous.std(0), [0.5, 2], rtol=0.1)
    np.testing.assert_allclose(np.bincount(first.discrete[:, 0]) / 4000, first.extras["chances"][0], atol=0.03)


def test_an_archive_for_one_agent_serves_many(tmp_path):
    path = save(Stateless(lambda x: {"continuous_actions": -x}), tmp_path / "model.pt2", 2, batched=False)
    rows = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.testing.assert_array_equal(bind(load_model(path, allow_pt2=True)).run(make_batch([rows])).continuous, -rows)


def test_an_archive_cannot_change_the_batch(tmp_path):
    path = save(Stateless(lambda x: {"continuous_actions": x.mul_(2) + 0}), tmp_path / "model.pt2", 2)
    batch = make_batch([np.ones((3, 2), np.float32)])
    assert (bind(load_model(path, allow_pt2=True)).run(batch).continuous == 2).all()
    assert (batch.vectors == 1).all()


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: x + 1, "must be a dict"), (lambda x: {"continuous_actions": torch.poisson(x)}, "draws with poisson")],
)
def test_an_archive_outside_the_contract_is_refused(function, reason, tmp_path):
    with pytest.raises(ModelRefusedError, match=reason):
        load_model(save(Stateless(function), tmp_path / "model.pt2", 2), allow_pt2=True)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(1))

    def forward(self, obs_0):
        return {"continuous_actions": obs_0 + self.steps.add_(1)}


def test_an_archive_with_state_of_its_own_is_refused(tmp_path):
    with pytest.raises(ModelRefusedError, match="changes its own state"):
        load_model(save(Counting(), tmp_path / "model.pt2", 2), allow_pt2=True)


def test_a_broken_archive_is_refused(tmp_path):
    (tmp_path / "model.pt2").write_bytes(b"PK")
    with pytest.raises(ModelRefusedError):
        load_model(tmp_path / "model.pt2", allow_pt2=True)
