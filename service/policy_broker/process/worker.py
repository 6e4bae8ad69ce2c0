"""One process that serves players: the core, its gRPC port, and the chores that keep both current."""

import gc
import math
import os
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client.metrics_core import Metric

from policy_broker.broker import Broker
from policy_broker.config.settings import Settings
from policy_broker.process.placement import Placement
from policy_broker.telemetry.metrics import Metrics
from policy_broker.transport.server import GrpcServer
from policy_broker_client import logs
from policy_broker_client.addresses import open_peers

MODEL_POLL_SECONDS = 0.5
SWEEP_SECONDS = 1.0
# A sweep costs more the more connections there are, and must not reach the slowest 1% of steps.
SWEEP_SHARE = 0.005
LONGEST_PAUSE_SECONDS = 10
# More than the calls in flight hold. At Python's 700, collections take 7% of a busy worker and free next to nothing.
YOUNG_OBJECTS = 10_000


class Worker:
    def __init__(self, settings: Settings, hosts: list[str], port: int, number: int = 0) -> None:
        """Listens at once. Calls wait until `start` has loaded the models. No two workers have the same number."""
        self.ready = False
        self._settings = settings
        self._number = number
        self._stopping = threading.Event()
        self._chores: list[threading.Thread] = []
        metrics = Metrics()
        self._recorder = None
        if settings.record:
            # Only a broker that records pays for pyarrow.
            from policy_broker.recording.recorder import FolderRecorder

            self._recorder = FolderRecorder(settings.record, metrics)
        self._broker = Broker(settings, metrics, self._recorder, number)
        threading.excepthook = self._exit_at_once
        self._server = GrpcServer(self._broker, hosts, port)

    def start(self) -> None:
        # Torch takes a second to import, and the port must be open before that.
        from policy_broker.compiler.loading import load_model, prepare_torch

        settings = self._settings
        loader = partial(load_model, device=settings.device, allow_pt2=settings.allow_pt2)
        torch_version = prepare_torch(settings.device)
        # Spares every later full collection a walk through Torch's objects, which would stall all players.
        gc.freeze()
        gc.set_threshold(YOUNG_OBJECTS)
        self._broker.start(loader, torch_version)
        placement = Placement(self._number, enabled=settings.pin_cores)

        def refresh_models() -> None:
            placement.free_this_thread()
            self._broker.refresh_models(loader)

        self._repeat("models", MODEL_POLL_SECONDS, refresh_models)
        self._repeat("placement", SWEEP_SECONDS, placement.review)
        self._repeat("old-models", SWEEP_SECONDS, self._broker.roster.tidy)
        self._repeat("players", SWEEP_SECONDS, partial(self._broker.roster.sweep, open_peers), SWEEP_SHARE)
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

    def _exit_at_once(self, death: threading.ExceptHookArgs) -> None:
        """If gRPC's receiving thread dies, as when memory runs out, the port stays open and every game freezes.
        No drain can then finish, but a process that has ended gets restarted."""
        try:
            logs.exception("thread_died", death.exc_value, thread=death.thread.name if death.thread else None)
            if self._recorder:
                self._recorder.close()
        finally:
            os._exit(1)

    def _repeat(self, name: str, seconds: float, chore: Callable[[], None], share: float = math.inf) -> None:
        """It pauses for longer than `seconds` if it would otherwise take more than `share` of a core."""

        def loop() -> None:
            used = 0.0
            while not self._stopping.wait(max(seconds, min(used / share, LONGEST_PAUSE_SECONDS))):
                started = time.thread_time()
                try:
                    chore()
                except Exception:
                    logs.exception("chore_failed", chore=name)
                used = time.thread_time() - started

        self._chores.append(threading.Thread(target=loop, name=name, daemon=True))
        self._chores[-1].start()
