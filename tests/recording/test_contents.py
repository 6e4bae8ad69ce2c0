"""What a recording holds, for steps that are ordered exactly."""

import shutil

import minari
import numpy as np
import psutil
import pyarrow as pa
import pytest

from policy_broker_client.player.observations import png_image
from policy_broker_client.recordings import Recording, RecordingError
from policy_broker_client.recordings.to_minari import write_minari
from policy_broker_client.spec import ActionSpec
from recording.game import Game, RecordingCore, found, in_order, played
from support.behaviors import ACTIONS, BALL, GRID, point, write_ball
from support.core import Call
from support.graphs import mlp
from support.playing import record, step_bytes


def read(core, folder, behavior="Ball"):
    core.flush()
    return list(Recording(folder).episodes(behavior))


def write_ball_with_extras(path):
    """Its further outputs are simple functions of the observation."""
    graph = mlp(((4,),), continuous=2, seed=1)
    for name, start, end in (("log_prob", 0, 1), ("value_estimate", 1, 2), ("act", 2, 4)):
        graph.output(name, graph.Slice("obs_0", axes=[1], starts=[start], ends=[end]))
    graph.save(path)


def test_a_reward_belongs_to_the_action_before_it(core, folder):
    player = core.join(BALL, ACTIONS[BALL])
    actions = [player.decide(record(7, point(step), reward=step + 10))[0] for step in range(3)]
    player.decide(record(7, point(3), reward=13, done=True), record(7, point(4), reward=14))
    player.decide(record(7, point(5), reward=15))
    ended, cut_short = read(core, folder)
    assert (ended.rewards.tolist(), ended.terminated) == ([11, 12, 13], True)
    assert ended.continuous_actions.tolist() == actions
    assert (cut_short.rewards.tolist(), cut_short.truncated) == ([15], True)
    assert cut_short.observations["obs_0"].tolist() == [point(4).tolist(), point(5).tolist()]
    assert abs(ended.started - np.datetime64("now")) < np.timedelta64(10, "m")


@pytest.mark.parametrize("field", ["done", "max_step_reached", "group_id", "group_reward"])
def test_a_field_that_one_record_sets_is_kept_in_its_row(core, folder, field):
    player = core.join(BALL, ACTIONS[BALL])
    for step in range(4):
        player.decide(*[record(agent, point(step), **{field: int((step, agent) == (2, 1))}) for agent in range(3)])
    core.flush()
    (file,) = folder.iterdir()
    assert pa.ipc.open_stream(file.read_bytes()).read_all()[field].to_pylist() == [0] * 7 + [1] + [0] * 4


def test_idle_actions_are_marked_and_have_no_model_or_extras(tmp_path, folder):
    write_ball_with_extras(tmp_path / "Ball.onnx")
    with RecordingCore(tmp_path, folder) as core:
        player = core.join(BALL, ACTIONS[BALL])
        for step in range(4):
            player.decide(record(0, [np.nan] * 4 if step == 1 else point(step)), record(1, point(step)))
    troubled, neighbour = sorted(Recording(folder).episodes("Ball"), key=lambda episode: episode.agent)
    assert troubled.idle.tolist() == [False, True, False]
    assert [bool(model) for model in troubled.models] == [True, False, True]
    assert troubled.continuous_actions[1].tolist() == [0, 0]
    np.testing.assert_array_equal(troubled.extras["log_prob"], [point(0)[0], np.nan, point(2)[0]])
    assert not neighbour.idle.any()


def test_each_step_names_its_model_and_has_its_extras_across_a_swap(tmp_path, folder):
    write_ball(tmp_path / "Ball.onnx")
    with RecordingCore(tmp_path, folder) as core:
        game = Game(core.join(BALL, ACTIONS[BALL]).decide, agents=8).play(10)
        (old,) = [model.name for model in core.broker.catalog.behaviors()["Ball"]]
        write_ball_with_extras(tmp_path / "Ball.onnx")
        core.notice_files()
        game.play(20)
        old_decisions = core.metric("decisions_total", model=old)
    episodes = list(Recording(folder).episodes("Ball"))
    assert in_order(map(found, episodes)) == played(game)
    by_old = [episode for episode in episodes if set(episode.models) == {old}]
    by_new = [episode for episode in episodes if old not in episode.models]
    assert by_new
    assert len(by_old) + len(by_new) == len(episodes)
    assert 0 <= old_decisions - sum(map(len, by_old)) <= game.agents
    assert not any(episode.extras for episode in by_old)
    for episode in by_new:
        extras = np.column_stack([episode.extras[name] for name in ("log_prob", "value_estimate", "act")])
        assert extras.tolist() == episode.observations["obs_0"][:-1].tolist()


def test_a_mask_of_the_wrong_length_allows_everything_and_its_action_is_idle(core, folder):
    player = core.join(GRID, ACTIONS[GRID])
    for forbidden in ([1, 0, 0, 0, 1], [1, 0], []):
        player.decide(record(0, point(0), forbidden=forbidden))
    (episode,) = read(core, folder, "Grid")
    assert episode.action_masks.astype(int).tolist() == [[0, 1, 1, 1, 0], [1] * 5, [1] * 5]
    assert episode.idle.tolist() == [False, True]


def test_an_adopted_players_first_episode_is_not_from_its_start(core, folder):
    for done in (False, True, False, True):
        core.call(Call(step_bytes({BALL: [record(0, point(0), done=done)]}), "stranger"))
    assert [episode.from_start for episode in read(core, folder)] == [False, True]


def test_records_of_unknown_actions_are_counted(core):
    core.call(Call(step_bytes({"NoModel?team=0": [record(0, point(0)), record(1, point(1))]}), "stranger"))
    assert core.dropped("unknown_actions") == 2


def test_every_kind_of_sensor_comes_back_exactly(core, folder, tmp_path):
    random, sent = np.random.default_rng(0), []
    player = core.join("Eyes?team=0", ActionSpec(1))
    for _ in range(3):
        colour, grey = (random.integers(256, size=(n, 20, 24)).astype(np.float32) / np.float32(255) for n in (3, 2))
        plain = [random.normal(size=shape).astype(np.float32) for shape in ((2,), (5, 3), (0,), (2, 4, 6), (1,))]
        sent.append([colour, *plain, grey])
        player.decide(record(0, png_image(colour, "4.1.0"), *plain, png_image(grey, "4.1.0", stacks=2)))
    (episode,) = read(core, folder, "Eyes")
    write_minari(Recording(folder), "Eyes", tmp_path / "eyes-v0")
    (exported,) = minari.MinariDataset(tmp_path / "eyes-v0" / "data")
    for index, readings in enumerate(zip(*sent, strict=True)):
        np.testing.assert_array_equal(episode.observations[f"obs_{index}"], readings, strict=True)
        np.testing.assert_array_equal(exported.observations[f"obs_{index}"], readings, strict=True)
    assert exported.infos["idle"].tolist() == [True, True, False]


def test_a_camera_takes_no_more_disk_than_wire(core, folder):
    random, wire = np.random.default_rng(0), 0
    player = core.join("Eyes?team=0", ActionSpec(1))
    for _ in range(20):
        image = png_image(random.random((3, 84, 84)), "4.1.0")
        wire += image.ByteSize()
        player.decide(record(0, image))
    core.flush()
    assert Recording(folder).size("Eyes") < 1.1 * wire


def test_an_unreadable_image_is_left_out_and_parts_the_episode(core, folder):
    player = core.join("Eyes?team=0", ActionSpec(1))
    for step in range(5):
        good, bad = (png_image(np.full((3, 4, 4), step / 255), "4.1.0") for _ in range(2))
        if step == 2:
            bad.compressed_data = bad.compressed_data[:40]
        player.decide(record(0, bad, reward=step), record(1, good, reward=step))
    parts = [(episode.agent, episode.rewards.tolist(), episode.from_start) for episode in read(core, folder, "Eyes")]
    assert sorted(parts) == [(0, [1], True), (0, [4], False), (1, [1, 2, 3, 4], True)]
    assert core.dropped("unreadable_observation") == 1


def test_behavior_names_stay_text(core, folder):
    behaviors = ["ball", "BALL", "../../up", "/root", "C:\\con", "", ".", "nul\x00", "球\n", "x" * 1000]
    for reward, behavior in enumerate(behaviors):
        player = core.join(f"{behavior}?team=0", ActionSpec(1))
        for _ in range(2):
            player.decide(record(0, point(0), reward=reward))
    rewards = [read(core, folder, behavior)[0].rewards[0] for behavior in behaviors]
    assert rewards == list(range(len(behaviors)))
    files = [path for path in folder.parent.rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {folder}
    assert len({path.name.lower() for path in files}) == len(files)
    assert all(path.name.isascii() and len(path.name) < 100 for path in files)


def test_churn_leaves_no_file_open_and_makes_no_new_ones(core, folder):
    for _ in range(200):
        player = core.join(BALL, ACTIONS[BALL])
        player.decide(record(0, point(0)))
        player.decide(record(0, point(1)))
        core.broker.registry.leave(player.peer, "goodbye")
    assert len(read(core, folder)) == 200
    assert len(list(folder.iterdir())) == 1
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(str(folder))]


def test_a_behavior_whose_sensors_changed_has_variants(core, folder):
    games = []
    for size in (4, 6):
        games.append(Game(core.join(BALL, ACTIONS[BALL]).decide).play(10, lambda _, size=size: size))
        core.flush()
    recording = Recording(folder)
    with pytest.raises(RecordingError, match=r"--variant N\) from 1: sensors \[\(4,\)\].*; 2: sensors \[\(6,\)\]"):
        recording.episodes("Ball")
    for variant, game in enumerate(games, 1):
        assert in_order(map(found, recording.episodes("Ball", variant))) == played(game)


def test_a_copy_of_a_file_counts_once(core, folder):
    game = Game(core.join(BALL, ACTIONS[BALL]).decide).play(10)
    core.flush()
    shutil.copytree(folder, folder.parent / "backup")
    assert in_order(map(found, Recording(folder.parent).episodes("Ball"))) == played(game)
