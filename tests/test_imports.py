"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CLIENT, SERVER = ROOT / "clients/python/policy_broker_client", ROOT / "service/policy_broker"
NEVER = ["mlagents", "mlagents_envs", "onnxruntime"]
OUTER = [
    "grpc",
    "policy_broker_client.serving",
    *(f"policy_broker.{name}" for name in ("transport", "process", "broker")),
]
FORBIDDEN = {
    CLIENT: [*NEVER, "policy_broker"],
    CLIENT / "wire": ["grpc", "torch"],
    SERVER: NEVER,
    SERVER / "transport": ["torch"],
    SERVER / "protocol": [*OUTER, "torch"],
    SERVER / "sessions": [*OUTER, "torch", "threading", "policy_broker.recording"],
    SERVER / "recording": [*OUTER, "torch"],
    SERVER / "repository": [*OUTER, "policy_broker.sessions"],
    SERVER / "compiler": [*OUTER, "policy_broker.repository"],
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


def server_graph():
    """For each package or module at the top of the server, the others that it imports."""
    graph = {}
    for path in SERVER.rglob("*.py"):
        own = path.relative_to(SERVER).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports_of(path) if name.startswith("policy_broker.")}
        graph.setdefault(own, set()).update(used - {own})
    return graph


def test_the_servers_packages_form_no_cycle_and_telemetry_needs_none_of_them():
    graph = server_graph()
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("telemetry") < order.index("repository") < order.index("transport") < order.index("process")
    assert graph["telemetry"] == set()


def test_only_one_file_uses_each_private_api():
    sources = {path.name: path.read_text("utf-8") for root in (CLIENT, SERVER) for path in root.rglob("*.py")}
    assert [name for name, text in sources.items() if "cygrpc" in text or "_cy_" in text] == ["completion_queue.py"]
    assert [name for name, text in sources.items() if "ops.mkldnn" in text] == ["onednn.py"]
