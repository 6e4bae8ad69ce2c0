import tempfile
import warnings
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policy_broker.recording import backlog
from policy_broker_client.recordings import Recording, RecordingError, episodes, files
from recording.game import Game, RecordingCore, assert_only_true_stretches, found, in_order, played
from support.behaviors import ACTIONS, BALL, MEMORY

seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module")
def sample(models, tmp_path_factory):
    """One file of many batches, from three players who share their agents' ids."""
    folder = tmp_path_factory.mktemp("sample")
    with RecordingCore(models, folder) as core:
        games = [Game(core.join(MEMORY, ACTIONS[MEMORY]).decide, (3,), seed) for seed in range(3)]
        for _ in range(6):
            for game in games * 4:
                game.play(1)
            core.flush()
    (file,) = folder.iterdir()
    return file, games


def read_copy(data):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "copy.arrows").write_bytes(data)
        try:
            return list(Recording(scratch).episodes("Memory"))
        except RecordingError:
            return []


@given(block=st.integers(1000, 50_000), held=st.sampled_from([0, 2000, 10**9]))
def test_the_readers_memory_limits_change_nothing(sample, block, held):
    file, games = sample
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BLOCK_BYTES", block)
        patch.setattr(episodes, "MAX_HELD_BYTES", held)
        assert in_order(map(found, Recording(file.parent).episodes("Memory"))) == played(*games)


@given(share=st.floats(0, 1))
def test_a_torn_file_gives_its_whole_batches_with_no_complaint(sample, share):
    file, games = sample
    data = file.read_bytes()
    with warnings.catch_warnings(action="error", category=files.DamagedFileWarning):
        survivors = read_copy(data[: round(share * len(data))])
    assert_only_true_stretches(survivors, *games)
    assert survivors or share < 0.4


@given(share=st.floats(0, 0.99), noise=st.binary(min_size=1, max_size=16))
def test_a_damaged_file_raises_nothing_but_a_plain_error(sample, share, noise):
    data = bytearray(sample[0].read_bytes())
    start = round(share * len(data))
    data[start : start + len(noise)] = noise
    with warnings.catch_warnings(action="ignore"):
        assert all(len(episode) > 0 for episode in read_copy(data))


@given(seed=seeds, plan=st.lists(st.sampled_from(["usual", "usual", "lost", "mixed", "changing"]), max_size=12))
def test_no_loss_or_change_of_sensors_makes_a_false_transition(models, seed, plan):
    with tempfile.TemporaryDirectory() as folder:
        with RecordingCore(models, Path(folder)) as core:
            game = Game(core.join(BALL, ACTIONS[BALL]).decide, seed=seed).play(3)
            sizes = {"mixed": lambda agent: 4 + agent % 2, "changing": lambda _: game.random.integers(4, 6)}
            for event in plan:
                with pytest.MonkeyPatch.context() as patch:
                    if event == "lost":
                        patch.setattr(backlog, "MAX_BACKLOG_BYTES", 0)
                    game.play(2, sizes.get(event, lambda _: 4))
        recording = Recording(folder)
        kept = [
            episode for n in range(len(list(Path(folder).iterdir()))) for episode in recording.episodes("Ball", n + 1)
        ]
    assert_only_true_stretches(kept, game)
    if "lost" not in plan:
        pairs = [pair for moments in game.episodes for pair in pairwise(moments)]
        assert sum(map(len, kept)) == sum(len(before.values) == len(after.values) for before, after in pairs)
