"""Whole returns, told from parts of episodes in every way that a recording is read."""

import re
import shutil
from pathlib import Path

import minari
import numpy as np
import pytest

from policy_broker_client.recordings import Recording
from policy_broker_client.recordings.to_minari import write_minari
from policy_broker_client.recordings.to_tianshou import replay_buffer
from support.behaviors import ACTIONS, BALL, write_ball
from support.broker import RunningBroker, eventually
from support.graphs import write_mlp
from support.playing import connect, decide, record

MANUAL = Path(__file__).parents[2] / "docs" / "recording.md"
SAMPLE = Path(__file__).parent / "samples" / "v1"
# By agent and length: cut, and complete. See SEEKER in test_format.py.
SAMPLE_FLAGS = [(1, 1, False, True), (1, 2, False, True), *[(2, 1, True, False)] * 3]


def play(player, steps, agents=1, **ending):
    """Each action earns 1."""
    for step in range(steps + 1):
        fields = ending if step == steps else {}
        decide(player, BALL, *(record(agent, np.ones(4), reward=min(step, 1), **fields) for agent in range(agents)))


def test_the_manuals_mean_ranks_checkpoints_where_a_plain_mean_does_not(tmp_path, monkeypatch, capsys):
    write_ball(model := tmp_path / "Ball.onnx")
    with RunningBroker("--models", model, "--record", tmp_path / "rollouts") as broker:
        with connect(broker, ACTIONS) as player:
            play(player, 6, done=True)
        write_mlp(tmp_path / "next", sensors=((4,),), continuous=2, seed=1)
        shutil.move(tmp_path / "next", model)
        eventually(lambda: broker.metric("model_loads_total", result="loaded") == 2)
        with connect(broker, ACTIONS) as leaving:
            play(leaving, 10, done=True, max_step_reached=True)
            play(leaving, 1, agents=2)
        with connect(broker, ACTIONS) as staying:
            play(staying, 2)
            eventually(lambda: broker.metric("recording_written_records_total") == 7 + 11 + 4 + 3)
            episodes = list(Recording(tmp_path / "rollouts").episodes("Ball"))
            worse, better = dict.fromkeys(e.models[0] for e in sorted(episodes, key=lambda e: e.started))
            plain = {m: np.mean([e.rewards.sum() for e in episodes if e.models[0] == m]) for m in (worse, better)}
            assert plain == {worse: 6, better: 3.5}

            monkeypatch.chdir(tmp_path)
            exec(re.search(r"## Mean return by model.*?```python\n(.*?)```", MANUAL.read_text("utf-8"), re.S)[1], {})
    printed = re.findall(r"(\S+): ([\d.]+) over (\d+)", capsys.readouterr().out)
    assert sorted(printed) == sorted([(worse, "6.00", "1"), (better, "10.00", "1")])


def test_a_step_limit_is_told_from_a_cut():
    episodes = list(Recording(SAMPLE).episodes("Seeker"))
    assert sorted((e.agent, len(e), e.cut, e.complete) for e in episodes) == SAMPLE_FLAGS
    assert sum(episode.truncated for episode in episodes) == 4
    # One action of this episode was idle, so its return is no model's.
    assert [episode.model for episode in episodes if episode.complete] == [None, "Seeker@37144652"]


def test_tianshou_and_minari_have_the_same_flags(tmp_path):
    episodes = list(Recording(SAMPLE).episodes("Seeker"))
    with pytest.warns(UserWarning, match="Left out 1"):
        info = replay_buffer(episodes).info
    assert sorted(zip(info.cut, info.complete, strict=True)) == [(False, True), *[(True, False)] * 3]

    write_minari(Recording(SAMPLE), "Seeker", tmp_path)
    dataset = minari.MinariDataset(tmp_path / "data")
    metadata = dataset.storage.get_episode_metadata(range(len(dataset)))
    assert sorted((m["agent"], m["total_steps"], m["cut"], m["complete"]) for m in metadata) == SAMPLE_FLAGS
    assert [each.infos["cut"][0] for each in dataset] == [episode.cut for episode in episodes]
    assert len(dataset.filter_episodes(lambda episode: episode.infos["complete"][0])) == 2
