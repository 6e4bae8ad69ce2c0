"""The commands in docs/remote-players.md, moved to loopback and free ports."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from resilience.parts import RunningRelay
from support.broker import RunningBroker, run_cli

PAGE = Path(__file__).parents[2] / "docs" / "remote-players.md"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_example_carries_a_player_to_the_broker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```sh\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    script = re.sub(r"broker\.example\.com|0\.0\.0\.0", "localhost", "".join(blocks))
    openssl, serve, relay = re.split(r"policy-broker (?:serve|relay --port 5004 --to localhost:5004)", script)
    subprocess.run(["sh", "-ec", openssl], check=True)
    with (
        RunningBroker(*shlex.split(serve)) as broker,
        RunningRelay(SimpleNamespace(address=f"localhost:{broker.port}"), flags=shlex.split(relay)) as running,
    ):
        assert run_cli("play", "--to", running.address, "--steps", 5).returncode == 0
        assert broker.metric("decisions_total") > 0
