"""How long a user waits for a command."""

import shutil
import subprocess
import sys
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.http2 import LoadError
from benchmarks.report import Table, duration
from benchmarks.rounds import Effort, median_seconds
from benchmarks.servers import on_server_cores, run_command, start_broker
from benchmarks.workloads import EXAMPLES, example
from support.broker import RunningBroker


def start_up(effort: Effort) -> Table:
    """Readiness is polled, so each time is up to 50 ms too long."""
    times: dict[int, list[float]] = {1: [], 40: []}
    with TemporaryDirectory() as scratch, on_server_cores():
        for count in times:
            Path(scratch, str(count)).mkdir()
            for number, name in zip(range(count), cycle(EXAMPLES)):
                shutil.copy(example(name).model, Path(scratch, str(count), f"{name}{number}.onnx"))
        for _ in range(effort.rounds):
            for count, taken in times.items():
                start = perf_counter()
                with RunningBroker("--models", Path(scratch, str(count))) as broker:
                    taken.append(perf_counter() - start)
                    if (loaded := broker.metric("model_loads_total", result="loaded")) != count:
                        raise LoadError(f"the broker loaded {loaded:.0f} of {count} models")
        (torch,) = median_seconds([_python("import torch")], effort.rounds)
    rows = {"Ready with 1 model": median(times[1]), "Ready with 40 models": median(times[40])}
    return _table("Start-up on one core", "python -c 'import torch'", torch, rows)


def help_and_status(effort: Effort) -> Table:
    with start_broker([example("3DBall")]) as broker:
        commands = {"--help": ["--help"], "status": ["status", "--metrics-port", broker.metrics_port]}
        calls = [partial(run_command, *arguments) for arguments in commands.values()]
        bare, *times = median_seconds([_python("pass"), *calls], effort.rounds)
        imports = [run_command(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr for arguments in commands.values()]
    table = _table("Command", "python -c pass", bare, dict(zip(commands, times, strict=True)))
    torch = ["Imports Torch", "", *("YES" if " torch\n" in listing else "no" for listing in imports)]
    return [[*row, cell] for row, cell in zip(table, torch, strict=True)]


def _python(code: str) -> partial:
    return partial(subprocess.run, [sys.executable, "-c", code], check=True)


def _table(title: str, baseline: str, baseline_seconds: float, rows: dict[str, float]) -> Table:
    return [[title, "Time", "Ratio"]] + [
        [name, duration(seconds), f"{seconds / baseline_seconds:.1f}x"]
        for name, seconds in {baseline: baseline_seconds, **rows}.items()
    ]
