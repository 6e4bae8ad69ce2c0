"""The game goes on, the loss is counted, and what is left is true."""

import errno
import os
import re
import shutil
import threading
import tracemalloc

import numpy as np
import pytest

from policy_broker.recording import backlog, recorder, writer
from policy_broker.telemetry.metrics import Metrics
from policy_broker_client.recordings import Recording
from policy_broker_client.spec import ActionSpec
from recording.game import Game, assert_only_true_stretches, found, in_order, played
from support.behaviors import ACTIONS, BALL
from support.broker import eventually
from support.playing import record


@pytest.fixture
def game(core):
    return Game(core.join(BALL, ACTIONS[BALL]).decide)


@pytest.fixture
def disk_answers(monkeypatch):
    """While this event is clear, a write hangs."""
    answers, append = threading.Event(), writer.Files.append
    answers.set()
    monkeypatch.setattr(writer.Files, "append", lambda *arguments: answers.wait() and append(*arguments))
    yield answers
    answers.set()


def assert_resumed(core, folder, game, reason):
    lost = core.dropped(reason)
    known = len(game.episodes)
    game.play(40)
    core.flush()
    episodes = list(Recording(folder).episodes("Ball"))
    assert_only_true_stretches(episodes, game)
    assert core.dropped(reason) == lost > 0
    assert core.metric("recording_written_records_total") + lost == sum(map(len, game.episodes))
    del game.episodes[:known]
    afterwards = played(game)
    assert in_order(map(found, episodes))[-10:] == afterwards[-10:]


def test_a_full_disk(core, folder, game, caplog):
    resource = pytest.importorskip("resource")
    game.play(10)
    core.flush()
    (file,) = folder.iterdir()
    before = file.read_bytes()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        # The kernel takes the start of a batch and refuses the rest: first in the old file, then in new ones.
        for room in (len(before) + 100, 100, 100):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
            game.play(3)
            core.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert [path.read_bytes() for path in folder.iterdir()] == [before]
    assert [entry.fields["reason"] for entry in caplog.records if entry.msg == "recording_dropped"] == ["write_failed"]
    assert_resumed(core, folder, game, "write_failed")


def test_a_nearly_full_disk_is_one_problem_until_the_drops_stop(core, folder, game, monkeypatch, caplog):
    def resumed():
        core.flush()
        return [entry.fields for entry in caplog.records if entry.msg == "recording_resumed"]

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder / "file"))

    caplog.set_level("INFO", "policy_broker")
    now = 0
    monkeypatch.setattr(backlog, "monotonic", lambda: now)
    for now in range(0, 30, 3):
        with monkeypatch.context() as patch:
            if now % 2:
                patch.setattr(writer._File, "append", full)
            game.play(5)
            assert not resumed()
    now += 60  # with no game playing, nothing shows that there is room again
    assert not resumed()
    (problem,) = core.broker.status()["problems"]
    lost = int(core.dropped("write_failed"))
    assert re.search(rf"dropped {lost} records \(\d\d%.*{os.strerror(errno.ENOSPC)}.*Free some space", problem)
    assert folder.name + os.sep not in problem

    game.play(5)
    assert not resumed()
    now += 60
    assert eventually(resumed) == [{"reason": "write_failed", "dropped": lost}]
    assert core.recorder.problems() == []


@pytest.mark.parametrize("reason", backlog.Drop)
def test_every_kind_of_drop_is_a_problem(reason):
    outcomes = backlog.Outcomes(Metrics())
    outcomes.dropped(reason, 3, "the cause")
    outcomes.written(1)
    (problem,) = outcomes.problems()
    assert re.fullmatch(r"The recording dropped 3 records \(75%.*: the cause\. [A-Z].*\.", problem)


def test_a_disk_that_hangs(core, folder, game, disk_answers, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 50_000)
    disk_answers.clear()
    game.play(100)
    disk_answers.set()
    core.flush()
    monkeypatch.undo()
    assert_resumed(core, folder, game, "queue_full")


@pytest.mark.parametrize("floats", [1, 2000])
def test_memory_stays_within_the_bound_while_the_disk_hangs(core, disk_answers, monkeypatch, floats):
    monkeypatch.setattr(backlog, "MAX_BACKLOG_BYTES", 300_000)
    player = core.join("Any?team=0", ActionSpec(2, (3,)))
    player.decide(record(0, np.ones(floats)))
    call = player.call_for(record(0, np.ones(floats)))
    core.flush()
    disk_answers.clear()
    tracemalloc.start()
    try:
        for _ in range(1500):
            core.call(call)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        disk_answers.set()
    assert core.dropped("queue_full") > 750
    assert held < 1.25 * 300_000


def test_a_disk_that_hangs_does_not_hold_up_the_shutdown(core, game, disk_answers, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "CLOSE_SECONDS", 0.1)
    disk_answers.clear()
    game.play(3)
    core.recorder.close()
    (entry,) = [entry for entry in caplog.records if entry.msg == "recording_abandoned"]
    assert entry.fields["records"] == sum(map(len, game.episodes))


def test_the_folder_is_deleted_under_the_broker(core, folder, game):
    game.play(10)
    core.flush()
    shutil.rmtree(folder)
    game.play(30)
    core.flush()
    episodes = list(Recording(folder).episodes("Ball"))
    assert_only_true_stretches(episodes, game)
    assert {episode.from_start for episode in episodes} == {True, False}
    assert core.metric("recording_dropped_records_total") == 0


def test_episodes_run_across_files_but_not_across_a_missing_one(core, folder, game, monkeypatch):
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 1)
    for _ in range(3):
        game.play(5)
        core.flush()
    whole = list(Recording(folder).episodes("Ball"))
    assert in_order(map(found, whole)) == played(game)
    sorted(folder.iterdir())[1].unlink()
    parted = list(Recording(folder).episodes("Ball"))
    assert_only_true_stretches(parted, game)
    assert 0 < sum(map(len, parted)) < sum(map(len, whole))


@pytest.mark.parametrize("remove", [os.unlink, lambda path: os.truncate(path, 0)], ids=["deleted", "emptied"])
@pytest.mark.parametrize("victim", [1, 3])
def test_a_file_that_goes_during_a_read_is_a_warning_and_a_gap(core, folder, game, monkeypatch, victim, remove):
    monkeypatch.setattr(writer, "MAX_FILE_BYTES", 1)
    for _ in range(4):
        game.play(15)
        core.flush()
    reading = Recording(folder).episodes("Ball")
    episodes = [next(reading)]
    remove(file := sorted(folder.iterdir())[victim])
    with pytest.warns(UserWarning, match=file.name):
        episodes += reading
    assert_only_true_stretches(episodes, game)
    assert list(map(found, episodes)) == list(map(found, Recording(folder).episodes("Ball")))
    whole = played(game)
    assert all(found(episode) in whole for episode in episodes if episode.complete)


def test_a_fault_of_the_recorder_costs_one_step(core, folder, game, monkeypatch):
    game.play(5)
    with monkeypatch.context() as patch:
        patch.setattr("policy_broker.recording.tracks.time_ns", None)
        game.play(1)
    assert_resumed(core, folder, game, "internal_error")


def test_a_step_that_the_session_gave_up_on_is_a_gap(core, folder):
    player = core.join(BALL, ACTIONS[BALL])
    for step in range(5):
        if step == 2:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("policy_broker.sessions.agents.Agents.follow", lambda *_: 1 / 0)
                player.decide(record(0, np.ones(4), reward=step))
        else:
            player.decide(record(0, np.ones(4), reward=step))
    core.flush()
    assert [episode.rewards.tolist() for episode in Recording(folder).episodes("Ball")] == [[1], [4]]
    assert core.dropped("internal_error") == 1
