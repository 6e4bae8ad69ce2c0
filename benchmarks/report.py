"""Results as tables."""

import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.comparison import Memory, Speed
from benchmarks.observations import corpus
from benchmarks.rounds import Effort
from benchmarks.servers import cores

Table = list[list[str]]


def describe_run(effort: Effort, models: Path | None) -> dict[str, object]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(cores()),
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "grpcio")},
        "models": str(models) if models else "corpus" if corpus() else "stand-ins",
        **effort._asdict(),
    }


def duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds >= 1 else (seconds * 1e3, "ms") if seconds >= 1e-3 else (seconds * 1e6, "µs")
    )
    return f"{value:.3g} {unit}" if abs(value) < 100 else f"{value:.0f} {unit}"


def verdict(met: bool) -> str:
    return "yes" if met else "NO"


def speed_table(results: Sequence[Speed]) -> Table:
    head = ["Workload", "Peer steps/s", "Broker steps/s", "Ratio", "Target", "Met", "p50", "p99"]
    head += ["CPU/decision", "Peer's", "Floor steps/s", "Broker CPU", "Load CPU"]
    return [head] + [
        [
            result.workload,
            f"{result.peer.steps_per_second:,.0f}",
            f"{result.broker.steps_per_second:,.0f}",
            f"{result.ratio:.2f}x",
            f"{result.target:g}x",
            verdict(result.met),
            duration(result.broker.p50_seconds),
            duration(result.broker.p99_seconds),
            duration(result.broker.cpu_seconds_per_decision),
            duration(result.peer.cpu_seconds_per_decision),
            f"{result.floor.steps_per_second:,.0f}",
            f"{result.broker.server_cpu_share:.0%}",
            f"{result.broker.generator_cpu_share:.0%}",
        ]
        for result in results
    ]


def memory_table(result: Memory) -> Table:
    return [
        ["Memory (PSS)", "Peer's processes", "Broker", "Ratio", "Target", "Met"],
        [
            result.workload,
            f"{result.peer_bytes / 1e6:,.0f} MB",
            f"{result.broker_bytes / 1e6:,.0f} MB",
            f"{result.ratio:.3f}",
            f"{result.target:g} or less",
            verdict(result.met),
        ],
    ]


def show(table: Table, markdown: bool) -> None:
    widths = [max(4, *map(len, column)) for column in zip(*table, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + (":" if markdown else "-") for width in widths[1:])]
    print()
    for first, *rest in [table[0], rule, *table[1:]]:
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        print(f"| {' | '.join(cells)} |" if markdown else "  ".join(cells), flush=True)
