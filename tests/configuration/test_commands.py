"""The commands, as a user types them."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.behaviors import write_ball
from support.broker import RunningBroker, free_port, run_cli


def one_line_of(result):
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


def test_a_missing_folder_suggests_its_neighbour(tmp_path):
    (tmp_path / "models").mkdir()
    assert "does not exist. Did you mean 'models'?" in one_line_of(run_cli("serve", "--models", tmp_path / "model"))


def test_the_folder_above_the_runs_suggests_one(tmp_path):
    (tmp_path / "run1").mkdir()
    (tmp_path / "run1" / "configuration.yaml").touch()
    assert one_line_of(run_cli("serve", "--models", tmp_path)).endswith(f"such as {tmp_path / 'run1'}")


def test_a_lone_file_that_can_never_be_served_ends_the_broker(tmp_path):
    (tmp_path / "Ball.nn").touch()
    result = run_cli("serve", "--models", tmp_path / "Ball.nn", "--port", 0, "--metrics-port", 0)
    assert one_line_of(result).endswith("serve the .onnx file from the same training run")


def test_check_suggests_the_neighbour_of_a_missing_model(tmp_path):
    (tmp_path / "Balance.onnx").touch()
    assert "Did you mean 'Balance.onnx'?" in one_line_of(run_cli("check", tmp_path / "balanse.onnx"))


def test_a_missing_config_file(tmp_path):
    assert "No such file" in one_line_of(run_cli("serve", "--config", tmp_path / "broker.yaml"))


def test_a_second_broker_on_either_port_exits_and_says_so(tmp_path):
    with RunningBroker("--models", tmp_path) as broker:
        assert "--port" in one_line_of(run_cli("serve", "--port", broker.port, "--metrics-port", 0))
        line = one_line_of(run_cli("serve", "--port", 0, "--metrics-port", broker.metrics_port))
        assert "in use" in line
        assert "--metrics-port" in line
        assert broker.stop() == 0


def test_status_with_no_broker():
    assert "no broker answers" in one_line_of(run_cli("status", "--metrics-port", free_port()))


@pytest.mark.parametrize("arguments", [["--help"], ["serve", "--help"], ["status", "--metrics-port", "1"]])
def test_light_commands_import_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "policy_broker", *arguments]
    imported = {
        line.split("|")[-1].strip()
        for line in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    }
    assert "typer" in imported
    assert not imported & {"torch", "grpc", "numpy", "onnx"}


def test_the_demo_shows_each_scenes_returns_whatever_is_set_for_serve():
    variables = {f"POLICY_BROKER_{name}": "other" for name in ("TOKEN", "TLS_CERT", "TLS_KEY", "MODELS")}
    result = run_cli("demo", "--port", 0, "--metrics-port", 0, "--seconds", 1, env=variables)
    assert (result.returncode, result.stderr) == (0, "")
    assert all(behavior in result.stdout for behavior in ("Balance", "MaskedGrid", "Corridor"))


def test_a_dataset_may_be_named_by_a_relative_path(tmp_path, monkeypatch):
    recording = Path(__file__).parents[1] / "recording" / "samples" / "v1"
    monkeypatch.chdir(tmp_path)
    result = run_cli("dataset", recording, "--behavior", "Seeker", "--minari", "seeker-v0")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "seeker-v0" / "data" / "metadata.json").exists()


def test_check_explains_a_model(tmp_path):
    write_ball(tmp_path / "Ball.onnx")
    result = run_cli("check", tmp_path / "Ball.onnx")
    assert result.returncode == 0
    assert all(part in result.stdout for part in ("Model version", "obs_0 [4]", "2 continuous", "Memory", "ms for 16"))


def test_check_compares_a_model_with_a_recording(corpus):
    hallway = corpus / "models" / "Hallway.onnx"
    assert "all 4,395 records" in run_cli("check", hallway, "--demo", corpus / "demos" / "ExpertHallway.demo").stdout
    line = one_line_of(run_cli("check", hallway, "--demo", corpus / "demos" / "ExpertPushBlock.demo"))
    assert all(part in line for part in ("obs_1", "[105]", "[3]"))


def test_a_folder_in_the_wrong_letter_case_is_pointed_out(tmp_path):
    (tmp_path / "results" / "ppo").mkdir(parents=True)
    if (tmp_path / "RESULTS").exists():
        pytest.skip("this file system ignores letter case")
    assert "Did you mean 'results'?" in one_line_of(run_cli("serve", "--models", tmp_path / "RESULTS" / "ppo"))
