"""On Windows, output into a pipe or a file is encoded in the system's code page."""

from support.behaviors import write_ball
from support.broker import RunningBroker, run_cli


def test_a_name_outside_the_code_page_is_escaped(tmp_path):
    write_ball(tmp_path / "敵.onnx")
    with RunningBroker("--models", tmp_path) as broker:
        for command in (["status", "--metrics-port", broker.metrics_port], ["check", tmp_path / "敵.onnx"]):
            result = run_cli(*command, env={"PYTHONIOENCODING": "cp1252"})
            assert (result.returncode, result.stderr) == (0, "")
            assert r"\u6575" in result.stdout
