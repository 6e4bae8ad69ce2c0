"""The program of one worker process. It answers the supervisor's questions over a pipe, and ends when that closes."""

import logging
import signal
import sys
import threading
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from queue import SimpleQueue

from policy_broker.process.worker import Worker
from policy_broker_client import logs
from policy_broker_client.errors import UserError


class Topic(Enum):
    """The supervisor sends a topic to ask about it. A worker sends pairs of a topic and what it has to say."""

    METRICS = auto()
    STATUS = auto()
    READY = auto()
    FAILED = auto()


class _Child:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._speaking = threading.Lock()
        self._stop: SimpleQueue[None] = SimpleQueue()  # unlike an Event, it is safe in a signal handler

    def run(self) -> None:
        settings, hosts, port, number = self._pipe.recv()
        # It may come twice: from the supervisor, and from a service manager that signals every process.
        signal.signal(signal.SIGTERM, lambda *_: self._stop.put(None))
        logs.configure_logging(logging.getLevelNamesMapping()[settings.log_level.upper()], worker=number)
        try:
            self._serve(Worker(settings, hosts, port, number))
        except UserError as error:
            self._tell(Topic.FAILED, str(error))
            sys.exit(1)

    def _serve(self, worker: Worker) -> None:
        threading.Thread(target=self._answer, args=(worker,), name="supervisor", daemon=True).start()
        try:
            worker.start()
            self._report(worker, Topic.METRICS)
            self._tell(Topic.READY)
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
            worker.ready = False
            self._stop.put(None)

    def _report(self, worker: Worker, topic: Topic) -> None:
        with self._speaking, suppress(OSError):  # counted under the lock, or an older count could follow a newer one
            self._pipe.send((topic, worker.collect() if topic is Topic.METRICS else worker.status()))

    def _tell(self, topic: Topic, text: str = "") -> None:
        with self._speaking, suppress(OSError):
            self._pipe.send((topic, text))


def main() -> None:
    with suppress(EOFError):
        _Child(Connection(int(sys.argv[1]))).run()
