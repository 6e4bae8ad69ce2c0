"""BrokerPolicy's results against the real policies', one batch protocol at a time."""

import shutil

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from tianshou.data import Batch, Collector, VectorReplayBuffer, types
from tianshou.env import DummyVectorEnv

from export.zoo import LOPSIDED, VECTOR, Wanderer, tianshou_forward, tianshou_policy
from policy_broker_client.client import BrokerError, Client
from policy_broker_client.errors import UserError
from policy_broker_client.tianshou_policy import BrokerPolicy
from support.broker import RunningBroker, eventually
from support.graphs import Graph

OBSERVATIONS = np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32)


def same(found, expected):
    assert type(found) is type(expected)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def ask(policy, observation=OBSERVATIONS, state=None):
    return policy(Batch(obs=observation, info=Batch()), state)


@pytest.fixture
def results(cases, client):
    """Ours and the library's, after checking that ours has every field that Tianshou declares for the protocol."""

    def both(name, protocol):
        ours = ask(BrokerPolicy(client, name, details=True, deterministic=True))
        declared = {field for kind in protocol.__mro__ for field in getattr(kind, "__annotations__", ())}
        assert "act" in declared
        assert declared <= set(ours.keys())
        normalizer = cases[name].options["normalizer"]
        theirs = tianshou_forward(cases[name].policy, normalizer.norm(OBSERVATIONS) if normalizer else OBSERVATIONS)
        same(ours.act, tianshou_policy(cases[name].policy).map_action(theirs.act))
        return ours, theirs

    return both


def test_obs_batch(cases, client):
    mask = np.eye(4, dtype=bool)[np.arange(9) % 4]
    policy = BrokerPolicy(client, "Dqn")
    expected = tianshou_forward(cases["Dqn"].policy, OBSERVATIONS).act
    for observation in (OBSERVATIONS.astype(np.float64), torch.tensor(OBSERVATIONS), Batch(obs_0=OBSERVATIONS)):
        same(policy(Batch(obs=observation, info=Batch(env_id=np.arange(9)))).act, expected)
    same(ask(policy, Batch(obs=OBSERVATIONS, mask=mask)).act, np.arange(9) % 4)
    assert policy.compute_action(OBSERVATIONS[0]) == expected[0]


def test_a_flat_observation_is_split_among_the_sensors(cases, client):
    expected, _ = cases["Sb3Ppo"].act([OBSERVATIONS], None)
    same(ask(BrokerPolicy(client, "Sb3Ppo", deterministic=True)).act, expected)
    with pytest.raises(UserError, match="5 values an agent"):
        ask(BrokerPolicy(client, "Sb3Ppo"), OBSERVATIONS[:, :4])


def test_act_batch(results, client):
    results("Td3", types.ActBatchProtocol)
    assert set(ask(BrokerPolicy(client, "Ppo")).keys()) == {"act", "state"}


def test_act_state_batch(results):
    ours, theirs = results("Td3", types.ActStateBatchProtocol)
    assert ours.state is theirs.state is None


@pytest.mark.parametrize("name", ["RecurrentDqn", "RecurrentPpo"])
def test_recurrent_state_batch(cases, client, name):
    policy, ours, theirs = BrokerPolicy(client, name), None, None
    for step in range(4):
        ours = ask(policy, OBSERVATIONS * step, ours).state
        theirs = tianshou_forward(cases[name].policy, OBSERVATIONS * step, theirs).state
        assert set(ours.keys()) == set(types.RecurrentStateBatch.__annotations__)
        same(ours.hidden, theirs.hidden)
        same(ours.cell, theirs.cell)


@pytest.mark.parametrize("name", ["Dqn", "C51", "Qrdqn"])
def test_model_output_batch(results, name):
    ours, theirs = results(name, types.ModelOutputBatchProtocol)
    same(ours.logits, theirs.logits)
    assert "dist" not in ours


@pytest.mark.parametrize("name", ["Ppo", "DiscretePpo"])
def test_dist_batch(results, name):
    ours, theirs = results(name, types.DistBatchProtocol)
    same(ours.logits, theirs.logits)
    assert type(ours.dist) is type(theirs.dist)
    sample = theirs.dist.sample()
    same(ours.dist.log_prob(sample), theirs.dist.log_prob(sample))


def test_dist_log_prob_batch(results):
    ours, theirs = results("Sac", types.DistLogProbBatchProtocol)
    same(ours.log_prob, theirs.log_prob)
    same(ours.logits, theirs.logits)


def test_quantile_regression_batch(results, client):
    ours, theirs = results("Iqn", types.QuantileRegressionBatchProtocol)
    same(ours.taus, theirs.taus)
    same(ours.logits, theirs.logits)
    assert ask(BrokerPolicy(client, "Iqn", details=True)).taus.std() > 0.1


def test_fqf_batch(results, cases):
    ours, theirs = results("Fqf", types.FQFBatchProtocol)
    same(dict(ours.fractions.items()), dict(theirs.fractions.items()))
    same(ours.logits, theirs.logits)
    same(ours.quantiles_tau, ask(cases["Fqf"].policy.train()).quantiles_tau)


def test_imitation_batch(results):
    ours, theirs = results("Bcq", types.ImitationBatchProtocol)
    for field in ("q_value", "imitation_logits", "logits"):
        same(ours[field], theirs[field])


def collect(policy, observation_space=VECTOR, action_space=None):
    """Episodes end at different steps, so the state is cleared for one row at a time."""
    action_space = policy.action_space if action_space is None else action_space
    envs = [Wanderer(observation_space, action_space, length) for length in (3, 4, 7)]
    buffer = VectorReplayBuffer(60, 3)
    Collector(policy, DummyVectorEnv([lambda env=env: env for env in envs]), buffer).collect(
        n_step=45, reset_before_collect=True
    )
    return buffer[buffer.sample_indices(0)], np.array([env.received for env in envs])


def test_a_collector_gathers_what_it_would_from_the_recurrent_original(cases, client):
    ours, _ = collect(BrokerPolicy(client, "RecurrentDqn", details=True))
    with torch.no_grad():
        theirs, _ = collect(cases["RecurrentDqn"].policy)
    same(ours.act, theirs.act)
    same(ours.policy.hidden_state.cell, theirs.policy.hidden_state.cell)


def test_a_collector_stores_the_unmapped_action_when_told_the_mapping(cases, client):
    ours = collect(BrokerPolicy(client, "Sac", details=True, action_space=LOPSIDED, action_scaling=True))
    theirs = collect(cases["Sac"].policy)
    same(ours[0].act, theirs[0].act)
    same(ours[1], theirs[1])
    with pytest.raises(UserError, match="differ from the exported policy's"):
        ask(BrokerPolicy(client, "Sac", action_space=Box(-1, 1, (2,)), action_scaling=True))


def test_a_collector_takes_both_kinds_of_action_and_dict_observations(client):
    space = Dict(obs_0=Box(-1, 1, (3,)), obs_1=Box(-1, 1, (5, 4)))
    _, received = collect(BrokerPolicy(client, "Hybrid", details=True), space)
    assert received.shape == (3, 15, 4)
    assert set(received[..., 2].flat) <= {0, 1, 2}


def test_several_branches_are_one_distribution(cases, client):
    image, body = cases["Sb3PpoCamera"].readings(6, np.random.default_rng(0))
    policy = BrokerPolicy(client, "Sb3PpoCamera", details=True)
    result = ask(policy, Batch(obs_0=image, obs_1=body))
    assert policy.action_space == MultiDiscrete([3, 2])
    same(result.dist.log_prob(torch.tensor(result.act)), result.log_prob[:, 0])


def test_an_unknown_behavior_is_named(client):
    with pytest.raises(BrokerError, match=r"NOT_FOUND.*'dqn'.*'Dqn'"):
        BrokerPolicy(client, "dqn")


def test_it_shapes_its_inputs_for_the_model_that_answers(cases, models):
    split = {str(models / "Hybrid.onnx"): 1, str(models / "Bcq.onnx"): 9}
    config = {"models": str(models / "Dqn.onnx"), "behaviors": {"Split": {"model": split}}}
    with RunningBroker(config=config) as broker, Client(broker.address) as client:
        for behavior, case in (("Ball", "Dqn"), ("Split", "Bcq")):
            assert client.model(behavior).name.startswith(f"{case}@")
            expected = tianshou_forward(cases[case].policy, OBSERVATIONS).act
            assert ask(BrokerPolicy(client, behavior)).act.tolist() == expected.tolist()
            assert broker.metric("decisions_total", behavior=behavior) == len(OBSERVATIONS)


def serve(source, behavior, models, client):
    before = client.behaviors().get(behavior)
    shutil.copyfile(source, models / ".incoming").replace(models / f"{behavior}.onnx")
    eventually(lambda: client.behaviors().get(behavior) != before)


def test_it_follows_a_hot_swap(cases, client, models):
    serve(models / "RecurrentDqn.onnx", "Swapped", models, client)
    policy = BrokerPolicy(client, "Swapped", details=True)
    state = ask(policy).state
    serve(models / "Bcq.onnx", "Swapped", models, client)
    result = ask(policy, state=state)
    assert result.state is None
    same(result.imitation_logits, tianshou_forward(cases["Bcq"].policy, OBSERVATIONS).imitation_logits)


def test_inputs_of_no_size_need_no_observation(client, models, tmp_path):
    graph = Graph()
    graph.input("vector_observation", 0)
    graph.output("continuous_actions", graph.Flatten(graph.input("visual_observation_0", 1, 2, 2)))
    serve(graph.save(tmp_path / "model.onnx"), "Camera", models, client)
    flat = OBSERVATIONS[:, :4]
    for observation in (flat, flat.reshape(-1, 1, 2, 2)):
        same(ask(BrokerPolicy(client, "Camera"), observation).act, flat)


def test_an_ml_agents_gaussian_gives_dist_log_prob_batches(corpus, client, models):
    serve(corpus / "models/3DBall.onnx", "3DBall", models, client)
    policy = BrokerPolicy(client, "3DBall", details=True)
    result = ask(policy, np.zeros((200, 8), np.float32))
    sample = torch.tensor(result.act) * 3  # ML-Agents' PPO sends clamp(sample, -3, 3) / 3.
    unclipped = (sample.abs() < 3).all(1)
    assert unclipped.sum() > 100
    assert sample.std(0).min() > 0.01
    same(result.log_prob[unclipped, 0], result.dist.log_prob(sample)[unclipped])
    same(result.logits[0], result.dist.mean)
    assert collect(policy, Box(-1, 1, (8,)))[1].shape == (3, 15, 2)


def test_an_ml_agents_lstm_gives_dist_and_recurrent_state_batches(corpus, client, models):
    serve(corpus / "models/Hallway.onnx", "Hallway", models, client)
    (model,) = client.behaviors()["Hallway"]
    width = sum(size for (size,) in model.observations.values())
    policy = BrokerPolicy(client, "Hallway", details=True)
    observation = np.random.default_rng(0).random((9, width), np.float32)
    first = ask(policy, observation)
    second = ask(policy, observation, first.state)
    assert policy.action_space == Discrete(5)
    assert first.state.hidden.shape == first.state.cell.shape == (9, 1, model.memory_size // 2)
    assert first.state.hidden.abs().max() <= 1 < second.state.cell.abs().max()
    assert not torch.allclose(first.logits, second.logits)
    same(second.log_prob[:, 0], second.dist.log_prob(torch.tensor(second.act)))
    assert collect(policy, Box(0, 1, (width,)))[1].shape == (3, 15)
