"""Takes turns between contenders, so that a slow spell of the machine falls on all of them alike."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from time import sleep
from timeit import timeit
from typing import NamedTuple

from benchmarks.load import Crowd, Run
from benchmarks.servers import Server, cpu_seconds, family
from support.broker import RunningBroker

# The peer drops a connection that leaves a ping unanswered for a minute, as one does during the others' turns.
LONGEST_TURN_SECONDS = 10


class Effort(NamedTuple):
    seconds: float
    rounds: int

    def longer(self, factor: float) -> "Effort":
        return Effort(min(self.seconds * factor, LONGEST_TURN_SECONDS), self.rounds)


@dataclass(frozen=True)
class Timing:
    """The rate and the latencies are medians over the rounds. The shares are of one core, over all rounds."""

    steps_per_second: float
    p50_seconds: float
    p99_seconds: float
    cpu_seconds_per_decision: float
    server_cpu_share: float
    generator_cpu_share: float
    rates_by_round: list[float]


def alternate(
    contenders: list[tuple[Server | RunningBroker, Crowd]], effort: Effort, rest: float = 0
) -> list[tuple[Timing, Run]]:
    """Warms each up. Gives each one's figures, and all its rounds as one run.

    A `rest` after each turn lets a server finish its background work, which then counts in its CPU time.
    """
    runs: list[list[Run]] = [[] for _ in contenders]
    cpu = [0.0 for _ in contenders]
    families = [family(server) for server, _ in contenders]
    for _, crowd in contenders:
        crowd.drive(effort.seconds / 2)
    sleep(rest)
    for _ in range(effort.rounds):
        for index, (_, crowd) in enumerate(contenders):
            before = cpu_seconds(families[index])
            runs[index].append(crowd.drive(effort.seconds))
            sleep(rest)
            cpu[index] += cpu_seconds(families[index]) - before
    return [_summarize(runs[i], cpu[i], crowd.script.scene.agents) for i, (_, crowd) in enumerate(contenders)]


def _summarize(runs: list[Run], cpu: float, agents: int) -> tuple[Timing, Run]:
    whole, rates = sum(runs, Run()), [run.rate for run in runs]
    timing = Timing(
        steps_per_second=median(rates),
        p50_seconds=median(run.percentile(50) for run in runs),
        p99_seconds=median(run.percentile(99) for run in runs),
        cpu_seconds_per_decision=cpu / (len(whole.latencies) * agents),
        server_cpu_share=cpu / whole.seconds,
        generator_cpu_share=whole.generator_seconds / whole.seconds,
        rates_by_round=rates,
    )
    return timing, whole


def median_seconds(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """Of each call, made in turn."""
    times = [[timeit(call, number=1) for call in calls] for _ in range(rounds)]
    return [median(column) for column in zip(*times, strict=True)]
