"""The game goes on, the loss is counted, and what is left is true."""

import shutil
import threading
import tracemalloc

import numpy as np
import pytest

from policy_broker.recording import backlog, recorder, writer
from policy_broker_client.recordings import Recording
from policy_broker_client.spec import ActionSpec
from recording.game import Game, assert_only_true_stretches, found, in_order, played
from support.behaviors import ACTIONS, BALL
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


def test_a_fault_of_the_recorder_costs_one_step(core, folder, game, monkeypatch):
    game.play(5)
    with monkeypatch.context() as patch:
        patch.setattr("policy_broker.recording.tracks.pack_record", None)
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
