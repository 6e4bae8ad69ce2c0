import re
import subprocess
import sys
from pathlib import Path

from support.broker import environment, free_port

EXAMPLE = Path(__file__).parents[2] / "clients" / "python" / "examples" / "closed_loop.py"


def test_the_return_rises_without_the_player_restarting():
    command = [sys.executable, EXAMPLE, "--port", str(free_port()), "--metrics-port", str(free_port())]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (_, before, _), (_, after, joins) = re.findall(r"(\S+): mean return (\S+) .* joined: (\d+)", result.stdout)
    assert float(before) < 0 < 0.3 < float(after)
    assert joins == "1"
