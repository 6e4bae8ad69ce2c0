import pytest

from recording.game import RecordingCore
from support.behaviors import write_ball, write_memory
from support.graphs import write_mlp


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_ball(folder / "Ball.onnx")
    write_memory(folder / "Memory.onnx")
    write_mlp(folder / "Grid.onnx", sensors=((4,),), continuous=0, branches=(3, 2))
    write_mlp(folder / "Choice.onnx", sensors=((4,),), continuous=0, branches=(5,))
    return folder


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "recording"


@pytest.fixture
def core(models, folder):
    with RecordingCore(models, folder) as running:
        yield running
