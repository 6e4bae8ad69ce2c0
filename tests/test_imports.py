"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CLIENT, SERVER = ROOT / "clients/python/policy_broker_client", ROOT / "service/policy_broker"
NEVER = ["mlagents", "mlagents_envs", "onnxruntime"]
OUTER = ["grpc", "policy_broker.transport", "policy_broker.broker", "policy_broker.process.worker"]
FORBIDDEN = {
    CLIENT: [*NEVER, "policy_broker"],
    CLIENT / "wire": ["grpc", "torch"],
    SERVER: NEVER,
    SERVER / "transport": ["torch"],
    SERVER / "sessions": [*OUTER, "torch", "policy_broker.recording"],
    SERVER / "telemetry": [*OUTER, "torch", "policy_broker.sessions"],
    SERVER / "recording": [*OUTER, "torch"],
    SERVER / "repository": [*OUTER, "policy_broker.sessions"],
    SERVER / "inference": [*OUTER, "policy_broker.sessions", "policy_broker.telemetry"],
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN, ids=lambda folder: folder.name)
def test_a_layer_imports_nothing_above_it(folder):
    imports = [(path.name, name) for path in folder.rglob("*.py") for name in imports_of(path)]
    assert imports
    banned = tuple(f"{package}." for package in FORBIDDEN[folder])
    assert [(file, name) for file, name in imports if f"{name}.".startswith(banned)] == []
