"""Many players, and many agents in one step."""

from dataclasses import replace
from functools import partial

from benchmarks.load import Crowd
from benchmarks.replies import check_broker
from benchmarks.report import Table, duration, verdict
from benchmarks.rounds import Effort, alternate, median_seconds
from benchmarks.script import write_script
from benchmarks.servers import cores, start_broker
from benchmarks.workloads import example

DECISION_PERIOD = 0.1
FRAME_SECONDS = 0.02


def paced_players(effort: Effort) -> Table:
    script = write_script(example("3DBall"))
    table = [["3DBall, 10 steps a second", "Steps/s", "p50", "p99", "p99 under 20 ms", "Broker CPU", "Load CPU"]]
    for players, workers, paused in ((500, 1, 0), (400, 1, 1), (1000, 2, 0)):
        with (
            start_broker([script.scene], workers=workers) as broker,
            Crowd(broker.port, script, players, DECISION_PERIOD) as crowd,
            # Silence makes the broker look through its connections.
            Crowd(broker.port, script, paused),
        ):
            ((timing, run),) = alternate([(broker, crowd)], effort.longer(4))
            check_broker(broker, script, run)
        shared = ", sharing a core with the load" if workers >= len(cores()) else ""
        # Over every step of every round, so that a rare stall is not lost in a median.
        p50, p99 = run.percentile(50), run.percentile(99)
        table.append(
            [
                f"{players:,} players{' and a paused one' * paused}, {workers} worker{'s' * (workers > 1)}{shared}",
                f"{timing.steps_per_second:,.0f}",
                duration(p50),
                duration(p99),
                verdict(p99 < FRAME_SECONDS),
                f"{timing.server_cpu_share:.0%}",
                f"{timing.generator_cpu_share:.0%}",
            ]
        )
    return table


def scrape(effort: Effort) -> Table:
    script = write_script(example("3DBall"))
    paths = ["/metrics", "/status"]
    table = [["Scrape, with players connected and still", *(cell for path in paths for cell in (path, f"{path} size"))]]
    for players in (1, 1000):
        with start_broker([script.scene]) as broker, Crowd(broker.port, script, players) as crowd:
            check_broker(broker, script, crowd.drive(effort.seconds))
            times = median_seconds([partial(broker.get, path) for path in paths], 5 * effort.rounds)
            table.append([f"{broker.metric('players'):,.0f} connected"])
            for path, seconds in zip(paths, times, strict=True):
                table[-1] += [duration(seconds), f"{len(broker.get(path)[1]) / 1000:,.1f} kB"]
    return table


def large_step(effort: Effort) -> Table:
    """Time that grows with the number of agents, and no faster, gives a ratio of 10."""
    table = [["One step", "1,000 agents", "10,000 agents", "Ratio"]]
    scenes = [example("3DBall"), example("Hallway"), example("Walker")]
    with start_broker(scenes) as broker:
        for scene in scenes:
            scripts = [write_script(replace(scene, agents=agents)) for agents in (1000, 10_000)]
            with Crowd(broker.port, scripts[0]) as few, Crowd(broker.port, scripts[1]) as many:
                results = alternate([(broker, few), (broker, many)], effort)
            for script, (_, run) in zip(scripts, results, strict=True):
                check_broker(broker, script, run)
            small, large = (timing.p50_seconds for timing, _ in results)
            table.append([scene.behavior, duration(small), duration(large), f"{large / small:.1f}x"])
    return table
