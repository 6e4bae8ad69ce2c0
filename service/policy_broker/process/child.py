"""The program of one worker process. It answers the supervisor's questions over a pipe, and ends when that closes."""

import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue

from policy_broker.process.worker import DRAINING, Worker
from policy_broker_client import logs
from policy_broker_client.errors import UserError


class Topic(Enum):
    """The supervisor sends a topic to ask about it. A worker sends pairs of a topic and a value."""

    METRICS = auto()
    STATUS = auto()
    STARTED = auto()
    NOT_READY_REASON = auto()
    SNAPSHOT = auto()
    FAILED = auto()


class _Child:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        # Two locks, since a report can wait for a stuck loop while the worker has to say that it is stuck.
        self._send_lock, self._report_lock = threading.Lock(), threading.Lock()
        self._stop: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe in a signal handler

    def run(self, arguments_file: int) -> None:
        with os.fdopen(arguments_file, "rb") as file:
            settings, hosts, port, number, snapshots = pickle.load(file)
        # It may come twice: from the supervisor, and from a service manager that signals every process.
        signal.signal(signal.SIGTERM, lambda *_: self._stop.put(None))
        logs.configure_logging(settings.log_level, worker=number)
        try:
            self._serve(Worker(settings, hosts, port, number), snapshots)
        except UserError as error:
            self._send(Topic.FAILED, str(error))
            sys.exit(1)

    def _serve(self, worker: Worker, snapshots: list[bytes]) -> None:
        worker.on_readiness = partial(self._send, Topic.NOT_READY_REASON)
        threading.Thread(target=self._answer, args=(worker,), name="supervisor", daemon=True).start()
        try:
            worker.start(snapshots, lambda *snapshot: self._send(Topic.SNAPSHOT, snapshot))
            snapshots.clear()
            self._report(worker, Topic.METRICS)
            self._send(Topic.STARTED)
            self._stop.get()
        finally:
            worker.stop()
        self._report(worker, Topic.METRICS)

    def _answer(self, worker: Worker) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    self._report(worker, self._pipe.recv())
        finally:
            # The supervisor is gone, and /readyz with it. Free the port for its successor without the usual delay.
            worker.set_readiness(DRAINING)
            self._stop.put(None)

    def _report(self, worker: Worker, topic: Topic) -> None:
        with self._report_lock:  # or an older count could follow a newer one
            self._send(topic, worker.collect() if topic is Topic.METRICS else worker.status())

    def _send(self, topic: Topic, value: object = None) -> None:
        with self._send_lock, suppress(OSError):
            self._pipe.send((topic, value))


def main() -> None:
    _Child(Connection(int(sys.argv[1]))).run(int(sys.argv[2]))
