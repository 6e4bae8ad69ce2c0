"""Starts the servers under test on cores apart from the load's, and reads what they cost."""

import os
import resource
import socket
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from subprocess import PIPE
from tempfile import TemporaryFile
from typing import NamedTuple

import psutil

from benchmarks.scene import Scene
from policy_broker_client.errors import UserError
from support.broker import RunningBroker, environment, eventually, free_port, run_cli

HERE = Path(__file__).parent


class Server(NamedTuple):
    process: subprocess.Popen
    port: int


@cache
def cores() -> list[int]:
    """Those that this process had at first. The last is for the load."""
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        raise UserError("The benchmarks pin the server and the load to a core each, so they need Linux and two cores.")
    return sorted(os.sched_getaffinity(0))


def become_the_load() -> None:
    os.sched_setaffinity(0, cores()[-1:])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


@contextmanager
def on_server_cores(count: int = 1) -> Iterator[None]:
    """Processes started inside are pinned from their first instruction, and size their thread pools to match."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores()[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def start_broker(
    scenes: Iterable[Scene], *flags: object, workers: int = 1, cores_a_worker: int = 1, **settings: object
) -> RunningBroker:
    """With default settings, but for the models, the flags and `settings`."""
    behaviors = {scene.behavior: {"model": str(scene.model)} for scene in scenes}
    with on_server_cores(workers * cores_a_worker):
        return RunningBroker("--workers", workers, *flags, config={"behaviors": behaviors, **settings})


@contextmanager
def listening(*command: object, beside_load: bool = False) -> Iterator[Server]:
    """Runs a server whose last argument is its port."""
    port, log = free_port(), TemporaryFile()  # noqa: SIM115 (closed with the process)
    with nullcontext() if beside_load else on_server_cores():
        process = subprocess.Popen([*map(str, command), str(port)], stdin=PIPE, stderr=log, env=environment())

    def answers() -> bool:
        if process.poll() is not None:
            log.seek(0)
            raise UserError(f"`{' '.join(process.args)}` stopped: {log.read().decode(errors='replace').strip()[-300:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with log, process:
        try:
            eventually(answers, timeout=120)
            yield Server(process, port)
        finally:
            process.kill()


def running_peer(python: Path, scene: Scene) -> AbstractContextManager[Server]:
    return listening(python, HERE / "peer" / "loop.py", scene.model)


def running_floor() -> AbstractContextManager[Server]:
    return listening(sys.executable, HERE / "floor.py")


def run_command(*arguments: object, **variables: str) -> subprocess.CompletedProcess:
    result = run_cli(*arguments, env=variables, timeout=600)
    if result.returncode:
        raise UserError(f"`policy-broker {arguments[0]}` failed: {result.stderr.strip()[-300:]}")
    return result


def family(server: Server | RunningBroker) -> list[psutil.Process]:
    parent = psutil.Process(server.process.pid)
    return [parent, *parent.children(recursive=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)
