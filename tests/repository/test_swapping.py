"""Models change under live players."""

import os
import shutil
import weakref

import numpy as np
import onnx
import pytest

from policy_broker.compiler.model_files import ModelFiles
from policy_broker.telemetry.metrics import RETIRED_MODELS_KEPT
from support.behaviors import ACTIONS, BALL, MEMORY, assert_same, episode, point, write_ball, write_memory
from support.broker import RunningBroker, eventually
from support.core import Core
from support.playing import actions_in, connect, decide, record

A, B = point(0), point(1)


@pytest.fixture
def served(tmp_path):
    (tmp_path / "served").mkdir()
    return tmp_path / "served"


@pytest.fixture
def versions(tmp_path):
    """Two recurrent models, outside the served folder."""
    paths = [tmp_path / "old.onnx", tmp_path / "new.onnx"]
    for seed, path in enumerate(paths):
        write_memory(path, seed)
    return paths


def publish(source, target):
    staged = target.with_name(".staged")
    staged.write_bytes(source.read_bytes())
    staged.replace(target)


def current_model(core):
    (models,) = core.broker.catalog.behaviors().values()
    return weakref.ref(models[0].model)


def test_each_agent_moves_at_its_own_episode_boundary_and_the_old_model_is_freed(served, versions):
    old, new = versions
    publish(old, served / "Memory.onnx")
    core = Core(served)
    player, old_model = core.join(MEMORY, ACTIONS[MEMORY]), current_model(core)
    player.decide(record(0, A), record(1, A))
    publish(new, served / "Memory.onnx")
    core.notice_files()
    actions = player.decide(record(0, B, done=True, reward=1), record(0, B), record(1, B))
    assert_same(actions, [episode(new, B)[0], episode(old, A, B)[1]])
    core.sweep()
    assert old_model() is not None
    player.decide(record(0, B, done=True, reward=5), record(1, B, done=True, reward=2))
    core.sweep()
    assert old_model() is None
    returns = [s.value for f in core.collect() for s in f.samples if s.name.endswith("episode_return_sum")]
    assert returns == [3, 5]
    assert core.metric("memory_resets_total") == core.metric("fallback_actions_total") == 0


def test_an_endless_episode_moves_after_the_grace_period_with_fresh_memory(served, versions):
    old, new = versions
    publish(old, served / "Memory.onnx")
    core = Core(served, swap_grace_seconds=0)
    player = core.join(MEMORY, ACTIONS[MEMORY])
    player.decide(record(0, A))
    publish(new, served / "Memory.onnx")
    core.notice_files()
    core.sweep()
    assert_same(player.decide(record(0, B)), episode(new, B))
    player.decide(record(0, B, done=True))
    assert core.metric("memory_resets_total", reason="model_changed") == 1
    assert core.metric("episode_return_count") == 0


def test_touching_a_file_keeps_every_memory(served, versions):
    publish(versions[0], served / "Memory.onnx")
    core = Core(served, swap_grace_seconds=0)
    player = core.join(MEMORY, ACTIONS[MEMORY])
    actions = player.decide(record(0, A))
    os.utime(served / "Memory.onnx", (1, 1))
    core.notice_files()
    core.sweep()
    assert_same(actions + player.decide(record(0, B)), episode(versions[0], A, B))


def half_written(path):
    path.write_bytes(path.read_bytes()[:700])


def with_a_nan_weight(path):
    model = onnx.load(path)
    weight = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    weight.CopyFrom(onnx.numpy_helper.from_array(np.full(weight.dims, np.nan, np.float32), weight.name))
    onnx.save(model, path)


def with_no_actions(path):
    model = onnx.load(path)
    kept = [output for output in model.graph.output if "action" not in output.name]
    del model.graph.output[:]
    model.graph.output.extend(kept)
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("spoil", "named"),
    [(half_written, "ONNX"), (with_a_nan_weight, "NaN"), (with_no_actions, "continuous_actions"), (os.remove, None)],
)
def test_a_spoilt_file_changes_nothing(served, spoil, named):
    write_ball(served / "Ball.onnx")
    core = Core(served, swap_grace_seconds=0)
    before = core.join(BALL, ACTIONS[BALL]).decide(record(0, A))
    spoil(served / "Ball.onnx")
    core.notice_files()
    core.notice_files()
    assert core.join(BALL, ACTIONS[BALL]).decide(record(0, A)) == before
    assert [named in each["reason"] for each in core.broker.status()["refused_models"]] == [True] * bool(named)
    assert core.metric("model_loads_total", result="failed") == bool(named)
    write_ball(served / "Ball.onnx", seed=1)
    core.notice_files()
    assert_same(core.join(BALL, ACTIONS[BALL]).decide(record(0, A)), episode(served / "Ball.onnx", A))
    assert core.broker.status()["refused_models"] == []


def test_a_model_for_another_build_serves_that_build_and_displaces_nothing(served):
    write_ball(served / "Ball.onnx")
    core = Core(served, swap_grace_seconds=0)
    player = core.join(BALL, ACTIONS[BALL])
    before = player.decide(record(0, A))
    write_ball(served / "Ball.onnx", size=5)
    core.notice_files()
    core.sweep()
    assert player.decide(record(0, A, done=True), record(0, A)) == before
    (why,) = player.status()["rejected_models"].values()
    assert "obs_0" in why
    assert core.join(BALL, ACTIONS[BALL]).decide(record(0, A)) == before
    wider = np.ones(5, np.float32)
    assert_same(core.join(BALL, ACTIONS[BALL]).decide(record(0, wider)), episode(served / "Ball.onnx", wider))
    assert core.metric("fallback_actions_total") == 0


def test_a_run_in_training_is_followed_and_never_goes_back(served):
    (served / "Ball").mkdir()
    checkpoints = [served / "Ball" / f"Ball-{step}.onnx" for step in (100, 200, 300)]
    write_ball(checkpoints[0], seed=0)
    checkpoints[1].write_bytes(b"\x08")
    core = Core(served)

    def serving():
        core.notice_files()
        return [model["file"] for model in core.broker.status()["models"]]

    assert serving() == ["Ball-100.onnx"]
    write_ball(checkpoints[1], seed=1)
    write_ball(checkpoints[2], seed=2)
    assert serving() == ["Ball-300.onnx"]
    checkpoints[2].unlink()
    assert serving() == ["Ball-300.onnx"]


def test_teams_splits_and_modes_are_set_by_behavior(served, tmp_path):
    a, b = tmp_path / "a.onnx", tmp_path / "b.onnx"
    write_ball(a, seed=1)
    write_ball(b, seed=2)
    write_ball(served / "Other.onnx")
    behaviors = {"Ball": {"model": {a: 3, b: 1}, "teams": {1: b}}, "Other": {"deterministic": False}}
    core = Core(served, behaviors=behaviors)
    crowd = [record(agent, A) for agent in range(1000)]
    assert_same(core.join("Ball?team=1", ACTIONS[BALL]).decide(*crowd), episode(b, A) * 1000)
    player = core.join(BALL, ACTIONS[BALL])
    actions = np.array(player.decide(*crowd))
    by_a, by_b = (np.isclose(actions, episode(model, A), atol=1e-4).all(axis=1) for model in (a, b))
    assert (by_a ^ by_b).all()
    assert 700 < by_a.sum() < 800
    assert_same(player.decide(*crowd), actions)
    assert len({tuple(action) for action in core.join("Other?team=0", ACTIONS[BALL]).decide(*crowd)}) > 500


def test_one_file_serves_whichever_behavior_it_fits(tmp_path):
    write_ball(tmp_path / "best so far.onnx")
    player = Core(tmp_path / "best so far.onnx").join(BALL, ACTIONS[BALL])
    assert_same(player.decide(record(0, A)), episode(tmp_path / "best so far.onnx", A))


def test_a_file_in_another_format_is_explained_to_its_behavior(served):
    (served / "Ball.nn").write_bytes(bytes(100))
    write_memory(served / "Memory.onnx")
    core = Core(served)
    player = core.join(BALL, ACTIONS[BALL])
    player.decide(record(0, A))
    assert ".onnx" in player.status()["fallbacks"]["no_model"]["detail"]
    assert "Ball.nn cannot be served" in player.status()["fallbacks"]["no_model"]["detail"]
    assert list(core.broker.catalog.behaviors()) == ["Memory"]


def test_episodes_leave_a_withdrawn_mixture_at_once(served, tmp_path):
    write_memory(served / "Memory.onnx")
    write_memory(tmp_path / "whole.onnx", seed=1)
    core = Core(served)
    player = core.join(MEMORY, ACTIONS[MEMORY])
    player.decide(record(0, A))
    core.broker.catalog.behaviors()["Memory"][0].withdrawn = True
    publish(tmp_path / "whole.onnx", served / "Memory.onnx")
    core.notice_files()
    assert_same(player.decide(record(0, B)), episode(tmp_path / "whole.onnx", B))
    assert core.metric("memory_resets_total", reason="model_changed") == 1


def test_a_hundred_swaps_under_sixteen_busy_recurrent_players(served, tmp_path):
    files = [tmp_path / f"{seed}.onnx" for seed in range(101)]
    for seed, path in enumerate(files):
        write_memory(path, seed)
    expected = np.array([episode(path, A, B, A) for path in files])
    publish(files[0], served / "Memory.onnx")
    core, models, met = Core(served), [], set()
    players = [core.join(MEMORY, ACTIONS[MEMORY]) for _ in range(16)]
    steps = [record(0, A, done=True), record(0, A)], [record(0, B)], [record(0, A)]
    actions = [[] for _ in players]
    for swap, path in enumerate(files[1:]):
        # Each player is at another point of its episode, which must be one model's from start to end.
        playing = range(min(swap + 1, len(players)))
        replies = core.exchange([players[index].call_for(*steps[len(actions[index])]) for index in playing])
        for index, reply in zip(playing, replies, strict=True):
            actions[index] += actions_in(reply, MEMORY)
            if len(actions[index]) == len(steps):
                (model,) = np.flatnonzero(np.isclose(expected, actions[index], atol=1e-4).all(axis=(1, 2)))
                met.add(model)
                actions[index] = []
        models.append(current_model(core))
        publish(path, served / "Memory.onnx")
        core.notice_files()
        core.sweep()
    assert len(met) > 90
    for player in players:
        player.decide(record(0, A, done=True))
    core.sweep()
    core.notice_files()
    assert [model() for model in models] == [None] * 100
    assert core.metric("fallback_actions_total") == core.metric("memory_resets_total") == 0
    batch_sizes = next(family for family in core.collect() if family.name == "policy_broker_batch_size")
    assert len({sample.labels["model"] for sample in batch_sizes.samples}) == RETIRED_MODELS_KEPT + 1


def test_a_running_broker_notices_a_first_model_and_a_kubernetes_style_update(served, versions):
    """Kubernetes repoints one hidden link, and the visible names never change."""

    def mount(version):
        (served / f"..{version.stem}").mkdir()
        publish(version, served / f"..{version.stem}" / "Memory.onnx")
        (served / "..next").symlink_to(f"..{version.stem}")
        (served / "..next").replace(served / "..data")

    def plays(version):
        actions = decide(player, MEMORY, record(0, A, done=True), record(0, A))
        return np.allclose(actions, episode(version, A), atol=1e-4)

    with RunningBroker("--models", served, "--deterministic") as broker, connect(broker, ACTIONS) as player:
        assert decide(player, MEMORY, record(1, A)) == [[0, 0, 0]]
        mount(versions[0])
        (served / "Memory.onnx").symlink_to("..data/Memory.onnx")
        eventually(lambda: any(decide(player, MEMORY, record(1, A))[0]))
        assert plays(versions[0])
        mount(versions[1])
        eventually(lambda: plays(versions[1]))


def with_side_file(version, name):
    """Returns a new folder that holds the model under this name, and its weights in `<name>.data`."""
    (folder := version.with_suffix("")).mkdir(exist_ok=True)
    onnx.save(onnx.load(version), folder / name, save_as_external_data=True, location=f"{name}.data", size_threshold=0)
    return folder


def test_a_renamed_model_follows_the_side_file_that_its_graph_names(served, versions, monkeypatch):
    monkeypatch.setattr("policy_broker.repository.entry.HOLD_SECONDS", 0)
    old, new = (with_side_file(version, "run.onnx") for version in versions)
    publish(old / "run.onnx", served / "Memory.onnx")
    core = Core(served)
    assert "run.onnx.data" in core.broker.status()["refused_models"][0]["reason"]
    names = set()
    for folder, version in zip((old, new), versions, strict=True):
        publish(folder / "run.onnx.data", served / "run.onnx.data")
        core.notice_files()
        core.notice_files()
        assert_same(core.join(MEMORY, ACTIONS[MEMORY]).decide(record(0, A)), episode(version, A))
        names.add(core.broker.status()["models"][0]["model"])
    assert len(names) == 2


@pytest.mark.parametrize("replaced", ["Memory.onnx", "Memory.onnx.data"])
def test_a_file_that_is_replaced_during_a_load_is_not_served_but_read_again(served, versions, monkeypatch, replaced):
    def read_then_replace(*arguments):
        monkeypatch.undo()
        content = ModelFiles.read_weights(*arguments)
        (new / replaced).replace(served / replaced)
        return content

    old, new = (with_side_file(version, "Memory.onnx") for version in versions)
    shutil.copytree(old, served, dirs_exist_ok=True)
    monkeypatch.setattr(ModelFiles, "read_weights", read_then_replace)
    core = Core(served)
    assert not core.broker.catalog.behaviors()
    assert "changed while it was being read" in core.broker.status()["refused_models"][0]["reason"]
    core.notice_files()
    weights = versions[replaced.endswith(".data")]
    assert_same(core.join(MEMORY, ACTIONS[MEMORY]).decide(record(0, A)), episode(weights, A))


def test_a_file_that_cannot_be_read_for_a_while_is_tried_again(served, monkeypatch):
    def locked(*_, **__):
        raise PermissionError(13, "Another process is using it")

    write_ball(served / "Ball.onnx")
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.open", locked)
        core = Core(served)
        core.notice_files()
    assert "Another process" in core.broker.status()["refused_models"][0]["reason"]
    core.notice_files()
    assert (list(core.broker.catalog.behaviors()), core.metric("model_loads_total", result="failed")) == (["Ball"], 1)


@pytest.mark.parametrize("location", [b"a\0b.data", b"a\xffb.data"])
def test_a_side_file_with_an_impossible_name_stops_no_other_model(tmp_path, location):
    bad = tmp_path / "Bad.onnx"
    write_ball(bad)
    onnx.save(onnx.load(bad), bad, save_as_external_data=True, location="a_b.data", size_threshold=0)
    bad.write_bytes(bad.read_bytes().replace(b"a_b.data", location))
    core = Core(tmp_path)
    write_ball(tmp_path / "Ball.onnx")
    core.notice_files()
    assert list(core.broker.catalog.behaviors()) == ["Ball"]
    assert [each["file"] for each in core.broker.status()["refused_models"]] == ["Bad.onnx"]
