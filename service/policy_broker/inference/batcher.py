"""Batches the work of many threads with no timer and no thread of its own.

The thread that finds the policy free runs everything that is queued for it. A lone caller therefore never waits,
and under load each run takes whatever arrived during the one before, and what other threads are about to hand in.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from time import perf_counter, sleep

from policy_broker.inference.batch import Batch, Decisions, join_batches
from policy_broker.inference.interface import Policy

# Past this much input, joining batches costs more in copying than it saves.
_MAX_JOINED_FLOATS = 2**17
# A policy that ran for another caller this recently is under load.
_BUSY_SECONDS = 0.002
_MAX_YIELDS = 16
# A thread can use up its turn just short of the queue, so one yield that adds nothing proves little.
_FRUITLESS_YIELDS = 2
# On Windows, a sleep of no length is the yield.
_yield_processor = getattr(os, "sched_yield", partial(sleep, 0))


class Job:
    __slots__ = ("batch", "caller", "error", "result", "started", "submitted", "wake")

    def __init__(self, batch: Batch, caller: Hashable) -> None:
        self.batch = batch
        self.caller = caller
        self.submitted = self.started = perf_counter()
        self.result: Decisions | None = None
        self.error: Exception | None = None
        self.wake: threading.Lock | None = None


class Batcher:
    def __init__(self, policy: Policy, on_run: Callable[[int, float], None]) -> None:
        """`on_run` is told the rows and the seconds of each run."""
        self.policy = policy
        self._on_run = on_run
        self._queue: deque[Job] = deque()
        self._mutex = threading.Lock()
        self._running = False
        self._last_run_ended = 0.0
        # None after a run for several.
        self._last_caller: Hashable = None

    def submit(self, batch: Batch, caller: Hashable = 0) -> Job:
        """Nothing runs until somebody waits, so submit all that is at hand first."""
        job = Job(batch, caller)
        self._queue.append(job)
        return job

    def wait(self, job: Job) -> Decisions:
        """Raises what the policy raised."""
        while job.result is None:
            with self._mutex:
                if job.result is not None:
                    break
                if job.error is not None:
                    raise job.error
                wake = job.wake = threading.Lock() if self._running else None
                if wake:
                    wake.acquire()
                self._running = True
            if wake:
                wake.acquire()
            else:
                self._lead()
        return job.result

    def _lead(self) -> None:
        first = self._queue[0]
        if first.caller != self._last_caller and first.submitted - self._last_run_ended < _BUSY_SECONDS:
            self._let_others_join()
        jobs = self._take()
        try:
            self._run(jobs)
            self._last_run_ended = perf_counter()
            self._last_caller = first.caller if len(jobs) == 1 else None
        finally:
            with self._mutex:
                self._running = False
                # One of those still waiting must take over. A copy, since `submit` takes no lock.
                heir = [job for job in self._queue.copy() if job.wake][:1] if self._queue else ()
                for job in (*heir, *jobs):
                    if job.wake:
                        job.wake.release()
                        job.wake = None

    def _let_others_join(self) -> None:
        """Threads that are ready to run get the processor while they add work. With none, this returns at once."""
        fruitless = 0
        for _ in range(_MAX_YIELDS):
            queued = len(self._queue)
            _yield_processor()
            fruitless += len(self._queue) == queued
            if fruitless == _FRUITLESS_YIELDS:
                return

    def _take(self) -> list[Job]:
        queue = self._queue
        jobs = [queue.popleft()]
        if queue:
            floats = jobs[0].batch.floats
            while queue and (floats := floats + queue[0].batch.floats) <= _MAX_JOINED_FLOATS:
                jobs.append(queue.popleft())
        return jobs

    def _run(self, jobs: list[Job]) -> None:
        """Leaves every job with a result or an error: its thread would otherwise wait for good."""
        started = perf_counter()
        try:
            batch = jobs[0].batch if len(jobs) == 1 else join_batches([job.batch for job in jobs])
            decisions = self.policy.run(batch)
            self._on_run(len(batch), perf_counter() - started)
            end = 0
            for job in jobs:
                start, end = end, end + len(job.batch)
                job.started = started
                job.result = decisions if len(jobs) == 1 else decisions.take(slice(start, end))
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].error = error
            else:
                for job in jobs:  # so that only the caller at fault fails
                    self._run([job])
