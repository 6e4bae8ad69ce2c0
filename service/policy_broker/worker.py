"""One process that serves players: the core, its gRPC port, and the chores that keep both current."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from prometheus_client.metrics_core import Metric

from policy_broker.analytics.metrics import Metrics
from policy_broker.broker import Broker
from policy_broker.settings import Settings
from policy_broker.transport.server import GrpcServer
from policy_broker_client import logs
from policy_broker_client.addresses import open_peers

MODEL_POLL_SECONDS = 0.5
SWEEP_SECONDS = 1.0


class Worker:
    def __init__(self, settings: Settings, hosts: list[str], port: int, number: int = 0) -> None:
        """Listens at once. Calls wait until `start` has loaded the models. No two workers have the same number."""
        self.ready = False
        self._settings = settings
        self._number = number
        self._stopping = threading.Event()
        self._chores: list[threading.Thread] = []
        _take_turns_on_one_core()
        metrics = Metrics()
        self._recorder = None
        if settings.record:
            # Only a broker that records pays for pyarrow.
            from policy_broker.recording.recorder import FolderRecorder

            self._recorder = FolderRecorder(settings.record, metrics)
        self._broker = Broker(settings, metrics, self._recorder, number)
        self._server = GrpcServer(self._broker, hosts, port)

    def start(self) -> None:
        # Torch takes a second to import, and the port must be open before that.
        from policy_broker.models.loading import load_model, prepare_torch

        settings = self._settings
        seed = None if settings.seed is None else (settings.seed + self._number) % 2**32
        loader = partial(load_model, device=settings.device, seed=seed, allow_pt2=settings.allow_pt2)
        torch_version = prepare_torch(settings.device)
        # Spares every later full collection a walk through Torch's objects, which would stall all players.
        gc.freeze()
        self._broker.start(loader, torch_version)
        self._repeat("models", MODEL_POLL_SECONDS, partial(self._broker.refresh_models, loader))
        self._repeat("players", SWEEP_SECONDS, partial(self._broker.sweep_players, open_peers))
        self._server.open()
        self.ready = True

    def stop(self) -> None:
        """Reports not ready, gives load balancers time to notice, finishes the calls in flight and sends GOAWAY."""
        was_ready, self.ready = self.ready, False
        self._server.set_healthy(False)
        if was_ready:
            time.sleep(self._settings.drain_seconds)
        self._server.stop()
        self._stopping.set()
        for chore in self._chores:
            chore.join()
        self._broker.roster.close()
        if self._recorder:
            self._recorder.close()

    def collect(self) -> list[Metric]:
        return self._broker.collect()

    def status(self) -> dict[str, Any]:
        return self._broker.status()

    def _repeat(self, name: str, seconds: float, chore: Callable[[], None]) -> None:
        def loop() -> None:
            while not self._stopping.wait(seconds):
                try:
                    chore()
                except Exception:
                    logs.exception("chore_failed", chore=name)

        self._chores.append(threading.Thread(target=loop, name=name, daemon=True))
        self._chores[-1].start()


def _take_turns_on_one_core() -> None:
    """On one core a thread that wakes pushes out the one that woke it, finds the GIL taken, and sleeps again.

    That doubles the context switches of a step, and this policy turns it off. Threads started later inherit it.
    """
    if sys.platform == "linux" and len(os.sched_getaffinity(0)) == 1 and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
