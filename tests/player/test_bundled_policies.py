"""The bundled policies, through a real broker."""

import io
import itertools
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import policy_broker
from policy_broker_client.player.agent_groups import SceneAgents, step
from policy_broker_client.player.communicator import Communicator
from policy_broker_client.player.run import PlayOptions, play
from policy_broker_client.player.scenes import Corridor
from policy_broker_client.player.scores import Score
from support.broker import RunningBroker, run_cli

POLICIES = Path(policy_broker.__file__).parent / "policies"


@pytest.fixture(scope="module")
def broker():
    with RunningBroker("--models", POLICIES, "--seed", 1) as running:
        yield running


def test_each_scores_far_above_random_play(broker):
    options = PlayOptions(broker.address, players=2, agents=16, steps=201, rate=0, seed=1)
    scores = play(options, console=Console(file=io.StringIO()))
    # The most that a scene can pay is 10, about 0.9, and 0.9.
    for behavior, floor in {"Balance": 9.0, "MaskedGrid": 0.8, "Corridor": 0.8}.items():
        assert scores[behavior].episodes >= 64
        assert scores[behavior].random_return < 0 < floor < scores[behavior].mean_return
    assert broker.metric("fallback_actions_total") == 0
    assert broker.metric("behavior_initialized_total", behavior="Corridor", trainer_type="ppo") >= 1


@pytest.mark.parametrize(("withheld", "low", "high"), [(False, 0.97, 1.0), (True, 0.4, 0.6)])
def test_the_corridor_drops_to_chance_without_memory(broker, withheld, low, high):
    doors = []

    class WatchedCorridor(Corridor):
        def step(self, continuous, discrete):
            outcome = super().step(continuous, discrete)
            doors.extend(outcome.rewards[outcome.done & ~outcome.timed_out] > 0)
            return outcome

    ids = itertools.count()
    with Communicator(broker.address) as player:
        group = SceneAgents(player, WatchedCorridor(32, np.random.default_rng(1), {}.get), ids, Score("Corridor"))
        for _ in range(100):
            if withheld:
                # The broker keeps memory by id, so a new id starts with none.
                group.ids = [next(ids) for _ in group.ids]
            step(player, [group])
    assert len(doors) > 300
    assert low <= np.mean(doors) <= high


def test_play_shows_their_returns(broker):
    result = run_cli("play", "--to", broker.address, "--steps", 101, "--rate", 0, "--players", 2)
    assert (result.returncode, result.stderr) == (0, "")
    rows = {row[0]: row[1:] for row in map(str.split, result.stdout.splitlines())}
    for behavior in ("Balance", "MaskedGrid", "Corridor"):
        decisions, _, _, mean_return, random_return = rows[behavior]
        assert decisions == "808"
        assert float(mean_return) > float(random_return) + 0.7


def test_play_replays_unitys_recordings_against_unitys_models(corpus, tmp_path):
    pairs = {"3DBall": "Expert3DBall", "VisualFoodCollector": "testhybridvis"}
    for model in pairs:
        (tmp_path / f"{model}.onnx").write_bytes((corpus / "models" / f"{model}.onnx").read_bytes())
    with RunningBroker("--models", tmp_path) as broker:
        for model, recording in pairs.items():
            demo = corpus / "demos" / f"{recording}.demo"
            result = run_cli("play", "--to", broker.address, "--demo", demo, "--behavior", model, "--steps", 30)
            assert (result.returncode, result.stderr) == (0, "")
            assert broker.metric("decisions_total", behavior=model) == 30 * 4
        assert broker.metric("fallback_actions_total") == 0
