import json
import os
import shutil
import unicodedata
from pathlib import Path

import pytest

from policy_broker.repository.discovery import ANY_BEHAVIOR, discover


def write(folder, ages):
    """`ages` gives each file's age in seconds."""
    for name, age in ages.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
        os.utime(folder / name, (2e9 - age, 2e9 - age))


def best(source):
    return {behavior: files[0].path.name for behavior, files in discover(source).items()}


def test_a_folder_of_models_goes_by_their_names(tmp_path):
    names = ["My Behavior", "Ball-2", "v1.5 (final)", "Мяч", "Café"]
    write(tmp_path, {f"{unicodedata.normalize('NFD', name)}.onnx": 0 for name in names})
    write(tmp_path, {"Ball-2.onnx.meta": 0, ".Ball.onnx": 0, "notes.txt": 0, "Ball-2.pt": -5})
    assert set(best(tmp_path)) == set(names)
    assert best(tmp_path)["Ball-2"] == "Ball-2.onnx"


def test_a_run_in_training_gives_the_checkpoint_written_last(tmp_path):
    write(tmp_path, {"A-B/A-B-900.onnx": 300, "A-B/A-B-100.onnx": 10, "A-B/A-B-200.pt": 0, "A-B/checkpoint.pt": 0})
    assert best(tmp_path) == best(tmp_path / "A-B") == {"A-B": "A-B-100.onnx"}


def test_checkpoints_of_one_moment_go_by_number(tmp_path):
    write(tmp_path, {"A/A-99.onnx": 0, "A/A-100.onnx": 0})
    assert best(tmp_path) == {"A": "A-100.onnx"}


def test_the_final_model_leads_until_training_resumes(tmp_path):
    write(tmp_path, {"A/A-100.onnx": 201, "A.onnx": 200})
    assert best(tmp_path) == {"A": "A.onnx"}
    write(tmp_path, {"A/A-200.onnx": 19})
    assert best(tmp_path) == {"A": "A-200.onnx"}


def test_a_copy_of_a_finished_run_still_gives_the_final_model(tmp_path):
    write(tmp_path, {"A/A-100.onnx": 10, "A/A-200.onnx": 11, "A.onnx": 12, "run_logs/training_status.json": 0})
    listed = [{"file_path": rf"results\old\A\A-{step}.onnx"} for step in (100, 200)]
    (tmp_path / "run_logs/training_status.json").write_text(json.dumps({"A": {"checkpoints": listed}, "metadata": {}}))
    write(tmp_path, {"run_logs/training_status.json": 13})
    assert best(tmp_path) == {"A": "A.onnx"}
    write(tmp_path, {"A.onnx": 9000})  # rolled back to an old checkpoint, with its old time
    assert best(tmp_path) == {"A": "A.onnx"}
    write(tmp_path, {"A/A-150.onnx": -500})  # trained again under the same run id
    assert best(tmp_path) == {"A": "A-150.onnx"}


def test_a_behaviors_folder_can_be_named_by_a_dot(tmp_path, monkeypatch):
    write(tmp_path, {"A/A-100.onnx": 0})
    monkeypatch.chdir(tmp_path / "A")
    assert best(Path()) == {"A": "A-100.onnx"}


@pytest.mark.parametrize("file", ["A.onnx", "A/A-100.onnx"])
def test_one_file_of_a_run_finds_its_configuration(tmp_path, file):
    write(tmp_path, {file: 0, "configuration.yaml": 0})
    assert discover(tmp_path / file)[ANY_BEHAVIOR][0].configuration == tmp_path / "configuration.yaml"


def test_real_results_folders(corpus, tmp_path):
    run = shutil.copytree(corpus / "runs" / "ppo", tmp_path / "ppo", copy_function=shutil.copy)
    assert best(run) == {"Seeker": "Seeker.onnx", "My Behavior": "My Behavior.onnx"}
    assert set(best(corpus / "runs" / "RollerBall")) == {"RollerBall"}
