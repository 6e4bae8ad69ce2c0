import pytest

from policy_broker.compiler.loading import load_model, prepare_torch


@pytest.fixture(scope="session", autouse=True)
def _prepared_torch():
    prepare_torch("cpu")


@pytest.fixture
def load(tmp_path):
    return lambda graph, **options: load_model(graph.save(tmp_path / "model.onnx"), **options)
