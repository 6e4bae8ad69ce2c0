"""A thread pool for a gRPC server with many callers."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from time import monotonic
from typing import Any, ParamSpec, TypeVar

IDLE_SECONDS = 30.0

P = ParamSpec("P")
T = TypeVar("T")
_Task = tuple[Future[Any], Callable[..., Any], tuple[Any, ...], dict[str, Any]]
# None ends the thread.
_Inbox = SimpleQueue[_Task | None]


class CallThreads(ThreadPoolExecutor):
    """The thread that finished last gets the next call, and a thread that is not needed ends.

    The standard pool takes its threads in turn and keeps them for ever. After one burst, every call would then run on a
    stack that has left the cache, and each thread would hold on to the half megabyte that Torch gives it.
    """

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._unstarted = most
        # With the time since which each has been idle, the longest first.
        self._idle: deque[tuple[_Inbox, float]] = deque()
        self._backlog: deque[_Task] = deque()
        self._lock = threading.Lock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        task = future, fn, args, kwargs
        with self._lock:
            if self._idle:
                self._idle.pop()[0].put(task)
            elif not (self._unstarted and self._start_thread(task)):
                self._backlog.append(task)
        return future

    def _start_thread(self, task: _Task) -> bool:
        inbox: _Inbox = SimpleQueue()
        inbox.put(task)
        try:
            threading.Thread(target=self._work, args=(inbox,), name="call", daemon=True).start()
        except RuntimeError:  # the system allows no more. If `submit` raised, gRPC would stop serving for good.
            return False
        self._unstarted -= 1
        return True

    def _work(self, inbox: _Inbox) -> None:
        while task := inbox.get():
            _run(*task)
            del task  # it holds the request
            now = monotonic()
            with self._lock:
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                    continue
                self._idle.append((inbox, now))
                while now - self._idle[0][1] > IDLE_SECONDS:
                    self._idle.popleft()[0].put(None)
                    self._unstarted += 1


def _run(future: Future[T], function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
