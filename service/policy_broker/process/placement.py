"""Keeps a worker's threads together on one quiet core. Linux only; elsewhere the system places them.

The threads share the GIL, so they gain little from more cores, and handing it from core to core can halve the
throughput. On one core, a thread that wakes would push out the one that woke it, find the GIL taken and sleep again;
the batch scheduling policy stops that.
"""

import os
import random
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from time import monotonic, process_time

import psutil

# How much less of a core other programs must take there, for a move to be worth it.
_QUIETER = 0.15


def choose_core(current: int, others_load: Mapping[int, float], chance: float) -> int:
    """`chance` is from 0 to 1: it keeps two workers from moving as one."""
    quieter = [core for core, load in others_load.items() if load < others_load[current] - _QUIETER]
    return min(quieter, key=others_load.__getitem__) if quieter and chance < 0.5 else current


class Placement:
    def __init__(self, worker: int, *, enabled: bool) -> None:
        self._cores: list[int] = []
        self._core = 0
        self._free_threads: set[int] = set()
        self._reviewed = monotonic(), process_time()
        # An operator's own choice of policy stands.
        if sys.platform == "linux" and enabled and os.sched_getscheduler(0) == os.SCHED_OTHER:
            self._cores = sorted(os.sched_getaffinity(0))
            self._move(self._cores[(os.getppid() + worker) % len(self._cores)])

    def free_this_thread(self) -> None:
        """For long work that should not hold up the calls."""
        if self._cores and threading.get_native_id() not in self._free_threads:
            self._free_threads.add(threading.get_native_id())
            self._place(threading.get_native_id(), None)

    def review(self) -> None:
        """Call every second or so, always from one thread."""
        if len(self._cores) < 2:
            return
        (then, used_then), (now, used) = self._reviewed, (monotonic(), process_time())
        self._reviewed = now, used
        busy = psutil.cpu_percent(percpu=True)
        if self._cores[-1] >= len(busy):  # a container can show other cores than it allows
            return
        others_load = {core: busy[core] / 100 for core in self._cores}
        others_load[self._core] -= (used - used_then) / (now - then)
        if (core := choose_core(self._core, others_load, random.random())) != self._core:
            self._move(core)

    def _move(self, core: int) -> None:
        self._core = core
        for _ in range(2):  # a thread may start from one that has not moved yet
            for thread in {thread.id for thread in psutil.Process().threads()} - self._free_threads:
                self._place(thread, core)

    def _place(self, thread: int, core: int | None) -> None:
        if sys.platform == "linux":
            with suppress(OSError):  # the thread has ended, or a sandbox forbids this
                os.sched_setaffinity(thread, self._cores if core is None else [core])
                os.sched_setscheduler(thread, os.SCHED_OTHER if core is None else os.SCHED_BATCH, os.sched_param(0))
