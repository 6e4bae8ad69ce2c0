"""What recording costs a broker, and how long a recording takes to become a dataset."""

from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from benchmarks.http2 import LoadError
from benchmarks.load import Crowd
from benchmarks.replies import check_broker
from benchmarks.report import Table, duration, verdict
from benchmarks.rounds import Effort, alternate
from benchmarks.script import write_script
from benchmarks.servers import run_command, start_broker
from benchmarks.workloads import example

MOST_COST = 0.15
# Longer than the recorder holds anything back.
FLUSH_SECONDS = 2


def recording_cost(effort: Effort) -> Table:
    script = write_script(example("3DBall"))
    with (
        TemporaryDirectory() as folder,
        start_broker([script.scene]) as plain,
        start_broker([script.scene], "--record", folder) as recording,
        Crowd(plain.port, script, 32) as plain_crowd,
        Crowd(recording.port, script, 32) as recorded_crowd,
    ):
        # Turns are long, so that most of the writing falls within them.
        contenders = [(plain, plain_crowd), (recording, recorded_crowd)]
        (off, plain_run), (on, recorded_run) = alternate(contenders, effort.longer(8), rest=FLUSH_SECONDS)
        check_broker(plain, script, plain_run)
        check_broker(recording, script, recorded_run)
        written, decisions = recording.metric("recording_written_records_total"), recording.metric("decisions_total")
        if written < decisions:
            raise LoadError(f"the broker wrote only {written:,.0f} records for {decisions:,.0f} decisions")
    throughput_cost = 1 - on.steps_per_second / off.steps_per_second
    cpu_cost = 1 - off.cpu_seconds_per_decision / on.cpu_seconds_per_decision
    rates = [f"{timing.steps_per_second:,.0f}" for timing in (off, on)]
    cpu = [duration(timing.cpu_seconds_per_decision) for timing in (off, on)]
    return [
        ["3DBall, 32 players", "Not recording", "Recording", "Throughput lost", "15% or less"],
        ["Steps/s", *rates, f"{throughput_cost:.1%}", verdict(throughput_cost <= MOST_COST)],
        ["CPU/decision, with the writing left over", *cpu, f"{cpu_cost:.1%}", verdict(cpu_cost <= MOST_COST)],
    ]


def dataset(_: Effort) -> Table:
    """Each case runs once. Short episodes cost more, since Minari stores each episode apart."""
    from support.recordings import BEHAVIOR, write_synthetic_recording

    table = [["policy-broker dataset", "Episodes", "Time", "Steps/s"]]
    for steps, episode_length in ((100_000, 1000), (1_000_000, 1000), (1_000_000, 100), (1_000_000, 10)):
        with TemporaryDirectory() as scratch:
            recording = Path(scratch, "recording")
            episodes = write_synthetic_recording(recording, steps, episode_length)
            start = perf_counter()
            run_command("dataset", recording, "--behavior", BEHAVIOR, "--minari", Path(scratch, "bench-v0"))
            seconds = perf_counter() - start
        table.append([f"{steps:,} steps", f"{episodes:,}", duration(seconds), f"{steps / seconds:,.0f}"])
    return table
