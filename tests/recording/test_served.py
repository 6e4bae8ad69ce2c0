"""Through real sockets and real processes."""

import sys
import time
from functools import partial

import minari
import numpy as np
import pytest
from gymnasium import spaces

from policy_broker_client.recordings import Recording
from policy_broker_client.recordings.to_minari import write_minari
from policy_broker_client.spec import ActionSpec
from recording.game import Game, found, in_order, played
from support.behaviors import ACTIONS, BALL, GRID, MEMORY
from support.broker import RunningBroker, eventually, run_cli
from support.playing import connect, decide

CHOICE = "Choice?team=0"
SPECS = ACTIONS | {CHOICE: ActionSpec(0, (5,))}
SPACES = {
    BALL: spaces.Box(-1, 1, (2,)),
    CHOICE: spaces.Discrete(5),
    GRID: spaces.MultiDiscrete([3, 2]),
    MEMORY: spaces.Dict(continuous_actions=spaces.Box(-1, 1, (2,)), discrete_actions=spaces.Discrete(3)),
}


def join(broker, seed):
    player = connect(broker, SPECS)
    return player, {key: Game(partial(decide, player, key), spec.branches, seed) for key, spec in SPECS.items()}


@pytest.fixture(scope="module")
def history(models, tmp_path_factory):
    """Two runs into one folder. The first has several workers and is stopped; the second is killed."""
    folder, games = tmp_path_factory.mktemp("recording"), []
    workers = 2 if sys.platform == "linux" else 1
    with RunningBroker("--models", models, "--record", folder, "--workers", workers) as broker:
        dropped = broker.samples("recording_dropped_records_total")
        assert {sample.labels["reason"] for sample in dropped} >= {"queue_full", "write_failed"}
        players, games = map(list, zip(*(join(broker, seed) for seed in range(8)), strict=True))
        for _ in range(15):
            for game in (game for by_key in games for game in by_key.values()):
                game.play(1)
        players[0].close()
        players[1].vanish()
        sent = sum(len(episode) for by_key in games for game in by_key.values() for episode in game.episodes)
        eventually(lambda: broker.metric("recording_written_records_total") == sent)
        assert broker.metric("recording_dropped_records_total") == 0
        games[2][BALL].play(3)  # left for the shutdown to write
    assert "traceback=" not in broker.log

    with RunningBroker("--models", models, "--record", folder) as broker:
        player, by_key = join(broker, seed=8)
        games.append({key: game.play(30) for key, game in by_key.items()})
        time.sleep(2)
        broker.kill()
    for each in (*players, player):
        each.vanish()
    return folder, games


def from_minari(episode, attributes):
    actions = episode.actions.values() if isinstance(episode.actions, dict) else [episode.actions]
    assert not episode.terminations[:-1].any()
    assert not episode.truncations[:-1].any()
    assert episode.terminations[-1] != episode.truncations[-1]
    return {
        "observations": episode.observations["obs_0"].tolist(),
        "masks": episode.infos.get("action_masks", np.zeros((len(episode) + 1, 0))).tolist(),
        "group_ids": episode.infos["group_id"].tolist(),
        "actions": np.column_stack(list(actions)).tolist(),
        "rewards": episode.rewards.tolist(),
        "group_rewards": episode.infos["group_reward"][:-1].tolist(),
        "terminated": episode.terminations[-1],
        "agent": attributes["agent"],
    }


@pytest.mark.parametrize("key", SPECS)
def test_episodes_are_what_the_players_sent_and_received(history, key):
    folder, games = history
    behavior, _, team = key.partition("?team=")
    episodes = list(Recording(folder).episodes(behavior))
    assert in_order(map(found, episodes)) == played(*(by_key[key] for by_key in games))
    assert len({(episode.writer, episode.player) for episode in episodes}) == len(games)
    assert {(episode.team, episode.from_start) for episode in episodes} == {(int(team), True)}
    assert {model.partition("@")[0] for episode in episodes for model in episode.models} == {behavior}


@pytest.mark.parametrize("key", SPECS)
def test_minari_opens_the_same_episodes(history, key, tmp_path):
    folder, games = history
    write_minari(Recording(folder), key.partition("?")[0], tmp_path / "any name")
    dataset = minari.MinariDataset(tmp_path / "any name" / "data")
    attributes = dataset.storage.get_episode_metadata(range(len(dataset)))
    truth = played(*(by_key[key] for by_key in games))
    assert in_order(map(from_minari, dataset, attributes)) == truth
    assert dataset.spec.total_steps == sum(len(episode["rewards"]) for episode in truth)
    assert dataset.action_space == SPACES[key]
    assert dataset.observation_space == spaces.Dict(obs_0=spaces.Box(-np.inf, np.inf, (4,)))


def test_the_command_writes_where_minari_finds_it_by_id(history, tmp_path, monkeypatch):
    folder, games = history
    root = {"MINARI_DATASETS_PATH": str(tmp_path)}
    result = run_cli("dataset", folder, "--behavior", "Grid", "--minari", tmp_path / "unity" / "grid-v3", env=root)
    episodes = len(played(*(by_key[GRID] for by_key in games)))
    assert (result.returncode, result.stderr) == (0, "")
    assert f"Wrote {episodes} episodes" in result.stdout
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert list(minari.list_local_datasets()) == ["unity/grid-v3"]
    assert len(minari.load_dataset("unity/grid-v3")) == episodes


@pytest.mark.parametrize("workers", [1, 2] if sys.platform == "linux" else [1])
def test_an_unusable_folder_is_one_line_at_start(models, tmp_path, workers):
    (tmp_path / "taken").touch()
    ports = "--port", 0, "--metrics-port", 0
    result = run_cli("serve", "--models", models, "--record", tmp_path / "taken", "--workers", workers, *ports)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.count("Cannot record") == 1
    assert f"Cannot record in {tmp_path / 'taken'}: it is not a folder" in result.stderr.splitlines()[-1]
