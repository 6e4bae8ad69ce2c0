"""The distributions, built as for a release: each wheel from its sdist."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.broker import RunningBroker, environment

ROOT = Path(__file__).parents[1]


def unpacked_wheel(project, folder):
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, project], check=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    return unpacked_wheel(ROOT, tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return unpacked_wheel(ROOT / "clients" / "python", tmp_path_factory.mktemp("client"))


def test_each_wheel_holds_its_packages_and_the_licence(server, client):
    for site, packages in ((server, {"policy_broker", "policy_broker_client"}), (client, {"policy_broker_client"})):
        (metadata,) = site.glob("*.dist-info")
        assert {path.name for path in site.iterdir()} == {*packages, metadata.name}
        assert (metadata / "licenses" / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


def test_one_wheel_serves_its_bundled_policies_to_the_other(server, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with RunningBroker(env={"PYTHONPATH": str(server)}) as broker:
        command = [sys.executable, "-m", "policy_broker_client", "play", "--to", broker.address, "--steps", "20"]
        subprocess.run(command, env=environment(PYTHONPATH=str(client)), check=True)
        assert server.parent.name in broker.log  # in the paths of the models that it loaded
        for behavior in ("Balance", "MaskedGrid", "Corridor"):
            assert broker.metric("decisions_total", behavior=behavior) > 0
        assert broker.metric("fallback_actions_total") == 0
