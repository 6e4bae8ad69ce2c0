"""A thread pool for a gRPC server with many callers."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from time import monotonic, sleep
from typing import Any

IDLE_SECONDS = 30.0
# With this many calls running, more threads would only fight over the GIL, so new calls queue. But if the queue stands
# still, the running calls are waiting for something, and the queued ones get threads of their own.
BUSY_THREADS = 64
STALLED_SECONDS = 0.05

_Task = Callable[[], object]
# None ends the thread.
_Inbox = SimpleQueue[_Task | None]


class CallThreads(ThreadPoolExecutor):
    """The thread that finished last gets the next call, and a thread that is not needed ends.

    The standard pool takes its threads in turn and keeps them for ever. After one burst, every call would then run on a
    stack that has left the cache, and each thread would hold on to the half megabyte that Torch gives it.
    """

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._most = most
        self._busy = 0
        self._accepted: Future[Any] = Future()
        self._accepted.set_result(None)
        # With the time since which each has been idle, the longest first.
        self._idle: deque[tuple[_Inbox, float]] = deque()
        self._backlog: deque[_Task] = deque()
        self._lock = threading.Lock()
        self._has_backlog = threading.Condition(self._lock)
        threading.Thread(target=self._watch, name="call-queue", daemon=True).start()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """The future says only that the call was accepted. gRPC's tasks return nothing and catch their own errors,
        and it watches a future only to enforce `maximum_concurrent_rpcs`, so do not set that."""
        with self._lock:
            self._backlog.append(partial(fn, *args, **kwargs))
            self._dispatch(min(BUSY_THREADS, self._most))
            if self._backlog:
                self._has_backlog.notify()
        return self._accepted

    def _watch(self) -> None:
        while True:
            with self._lock:
                first = self._has_backlog.wait_for(lambda: self._backlog)[0]
            sleep(STALLED_SECONDS)
            with self._lock:
                if self._backlog and self._backlog[0] is first:
                    self._dispatch(self._most)
            del first  # it holds a request

    def _dispatch(self, most_busy: int) -> None:
        while self._backlog and self._busy < most_busy and (inbox := self._free_thread()):
            self._busy += 1
            inbox.put(self._backlog.popleft())

    def _free_thread(self) -> _Inbox | None:
        if self._idle:
            return self._idle.pop()[0]
        inbox: _Inbox = SimpleQueue()
        try:
            threading.Thread(target=self._work, args=(inbox,), name="call", daemon=True).start()
        except RuntimeError:  # the system allows no more. If `submit` raised, gRPC would stop serving for good.
            return None
        return inbox

    def _work(self, inbox: _Inbox) -> None:
        while task := inbox.get():
            task()
            del task  # it holds the request
            with self._lock:
                now = monotonic()
                if self._backlog and self._busy <= BUSY_THREADS:
                    inbox.put(self._backlog.popleft())
                    continue
                self._busy -= 1
                self._idle.append((inbox, now))
                while now - self._idle[0][1] > IDLE_SECONDS:
                    self._idle.popleft()[0].put(None)
