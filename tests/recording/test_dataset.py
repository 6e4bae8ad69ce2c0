"""The `dataset` command's mistakes and mishaps."""

import subprocess
import sys

import minari
import numpy as np
import pytest

from policy_broker_client.recordings import Recording, RecordingError, hdf5_trees
from policy_broker_client.recordings.to_minari import write_minari
from support.broker import run_cli
from support.recordings import BEHAVIOR, write_synthetic_recording


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("synthetic")
    write_synthetic_recording(folder, 2000, 5, players=3)
    return folder


def only_line(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def run_client(preamble, *arguments):
    program = f"{preamble}\nfrom policy_broker_client.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)


def test_many_short_episodes_keep_their_own_arrays(recording, tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_trees, "_MAX_REMEMBERED", 100)
    written = write_minari(Recording(recording), BEHAVIOR, tmp_path)
    dataset = minari.MinariDataset(tmp_path / "data")
    assert (written.steps, dataset.total_steps, dataset.total_episodes) == (2000, 2000, written.episodes)
    for ours, theirs in zip(Recording(recording).episodes(BEHAVIOR), dataset, strict=True):
        np.testing.assert_array_equal(theirs.rewards, ours.rewards)
        np.testing.assert_array_equal([theirs.terminations, theirs.truncations], ours.endings())
        assert [name.decode() for name in theirs.infos["model"]] == [*ours.models, ""]


def test_minari_can_copy_the_dataset_with_its_own_writer(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    write_synthetic_recording(tmp_path / ".recording", 50, 10, players=1)
    for name in ("a-v0", "b-v0"):
        write_minari(Recording(tmp_path / ".recording"), BEHAVIOR, tmp_path / name)
    both = minari.combine_datasets([minari.load_dataset("a-v0"), minari.load_dataset("b-v0")], "both-v0")
    assert sum(map(len, both)) == 100


def test_a_tilde_that_the_shell_left_is_the_home_folder(recording, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home = dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))
    assert run_cli("dataset", recording, "--behavior", BEHAVIOR, "--minari=~/ball-v0", env=home).returncode == 0
    assert [path.name for path in tmp_path.iterdir() if not path.name.startswith(".")] == ["ball-v0"]


def test_a_wrong_behavior(recording, tmp_path):
    result = run_cli("dataset", recording, "--behavior", "synthetic\x1b", "--minari", tmp_path / "out")
    assert only_line(result).endswith("has no behavior named 'synthetic\\x1b'; it has 'Synthetic'.")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "problem"), [(".", "holds no recorded"), ("absent", "is not a folder")])
def test_a_folder_that_is_no_recording(tmp_path, name, problem):
    (tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(RecordingError, match=f"{problem}.*serve --record"):
        Recording(tmp_path / name)


@pytest.mark.parametrize("module", ["minari", "pyarrow"])
def test_a_missing_extra(recording, tmp_path, module):
    arguments = "dataset", recording, "--behavior", BEHAVIOR, "--minari", tmp_path
    line = only_line(run_client(f"import sys; sys.modules['{module}'] = None", *arguments))
    assert f"Missing {module}: install Policy Broker with its `minari` extra" in line


def test_a_dataset_is_never_overwritten(recording, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "metadata.json").write_text("mine")
    with pytest.raises(RecordingError, match="already exists"):
        write_minari(Recording(recording), BEHAVIOR, tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ["mine"]


def test_an_interruption_leaves_nothing(recording, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_minari(Recording(recording), BEHAVIOR, tmp_path / "out", advance=interrupt)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("room", [20_000, 600_000])
def test_a_full_disk_is_one_line_and_leaves_nothing(recording, tmp_path, room):
    pytest.importorskip("resource")
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    result = run_client(limit, "dataset", recording, "--behavior", BEHAVIOR, "--minari", tmp_path / "out")
    assert "Cannot write the dataset" in only_line(result)
    assert not list(tmp_path.iterdir())


def test_progress_adds_up_to_the_recordings_size(recording, tmp_path):
    read = []
    write_minari(Recording(recording), BEHAVIOR, tmp_path, advance=read.append)
    assert sum(read) == Recording(recording).size(BEHAVIOR)


def test_a_terminal_gets_a_progress_bar(recording, tmp_path):
    terminal = {"TTY_COMPATIBLE": "1", "TERM": "xterm"}
    result = run_cli("dataset", recording, "--behavior", BEHAVIOR, "--minari", tmp_path, env=terminal)
    assert "Writing episodes" in result.stderr
    assert "100%" in result.stderr
