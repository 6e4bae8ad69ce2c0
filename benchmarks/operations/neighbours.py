"""What other work in the same broker does to the latency of a light behavior."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.http2 import LoadError
from benchmarks.load import Crowd, Run, drive
from benchmarks.operations.scale import FRAME_SECONDS
from benchmarks.replies import check_broker
from benchmarks.report import Table, duration, verdict
from benchmarks.rounds import Effort
from benchmarks.script import write_script
from benchmarks.servers import on_server_cores, start_broker
from benchmarks.stand_ins import write_stand_in
from benchmarks.workloads import example
from support.broker import RunningBroker

# Four players that each decide on every one of Unity's 50 physics steps a second.
LIGHT = {"players": 4, "period": 0.02}
LOAD_PATIENCE_SECONDS = 30


def beside_a_camera_model(effort: Effort) -> Table:
    light_script, heavy_script = write_script(example("3DBall")), write_script(example("Visual3DBall"))
    seconds, alone, beside, heavy_run = effort.longer(2).seconds, Run(), Run(), Run()
    with (
        start_broker([light_script.scene, heavy_script.scene]) as broker,
        Crowd(broker.port, light_script, **LIGHT) as light,
        Crowd(broker.port, heavy_script, players=4) as heavy,
    ):
        drive([light, heavy], effort.seconds / 2)
        for _ in range(effort.rounds):
            alone += light.drive(seconds)
            light_round, heavy_round = drive([light, heavy], seconds)
            beside, heavy_run = beside + light_round, heavy_run + heavy_round
        check_broker(broker, light_script, alone + beside)
        check_broker(broker, heavy_script, heavy_run)
    return _table(alone, f"Beside 4 Visual3DBall players that fill the core ({heavy_run.rate:,.0f} steps/s)", beside)


def during_model_loads(effort: Effort) -> Table:
    script = write_script(example("3DBall"))
    alone, during = Run(), Run()
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "models")
        folder.mkdir()
        shutil.copy(script.scene.model, folder)
        large = write_stand_in("Large", Path(scratch))
        with on_server_cores():
            broker = RunningBroker("--models", folder)
        with broker, Crowd(broker.port, script, **LIGHT) as light:
            light.drive(effort.seconds / 2)
            for number in range(effort.rounds):
                alone += light.drive(effort.longer(2).seconds)
                name = f"Large{number}"

                def loaded(name: str = name) -> bool:
                    return f"event=model_loaded model={name}@" in broker.log

                shutil.copy(large, Path(scratch, name)).rename(folder / f"{name}.onnx")
                during += light.drive(LOAD_PATIENCE_SECONDS, until=loaded)
                if not loaded():
                    raise LoadError(f"the broker did not load {name}.onnx in {LOAD_PATIENCE_SECONDS} s")
            check_broker(broker, script, alone + during)
        megabytes = large.stat().st_size / 1e6
    wait = duration(during.seconds / effort.rounds)
    return _table(alone, f"From a {megabytes:.0f} MB model's arrival until it is loaded ({wait})", during)


def _table(alone: Run, label: str, disturbed: Run) -> Table:
    return [
        ["3DBall, 4 players at 50 steps a second", "p50", "p99", "Slowest", "p99 against alone", "p99 under 20 ms"]
    ] + [
        [
            name,
            *(duration(run.percentile(percent)) for percent in (50, 99, 100)),
            f"{run.percentile(99) / alone.percentile(99):.1f}x",
            verdict(run.percentile(99) < FRAME_SECONDS),
        ]
        for name, run in (("Alone", alone), (label, disturbed))
    ]
