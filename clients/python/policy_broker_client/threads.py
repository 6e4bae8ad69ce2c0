"""A thread pool for a gRPC server with many callers."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

IDLE_SECONDS = 30.0

P = ParamSpec("P")
T = TypeVar("T")
_Task = tuple[Future[Any], Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class CallThreads(ThreadPoolExecutor):
    """The thread that finished last gets the next call, and a thread that is not needed ends.

    The standard pool takes its threads in turn and keeps them for ever. After one burst, every call would then run on a
    stack that has left the cache, and each thread would hold on to the half megabyte that Torch gives it.
    """

    def __init__(self, most: int) -> None:
        super().__init__(most)
        self._most = self._unstarted = most
        self._idle: list[SimpleQueue[_Task]] = []
        self._backlog: deque[_Task] = deque()
        self._lock = threading.Lock()

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        task = future, fn, args, kwargs
        with self._lock:
            if self._idle:
                self._idle.pop().put(task)
            elif not (self._unstarted and self._start_thread(task)):
                self._backlog.append(task)
        return future

    def _start_thread(self, task: _Task) -> bool:
        inbox: SimpleQueue[_Task] = SimpleQueue()
        inbox.put(task)
        try:
            threading.Thread(target=self._work, args=(inbox,), name="call", daemon=True).start()
        except RuntimeError:  # the system allows no more. If `submit` raised, gRPC would stop serving for good.
            return False
        self._unstarted -= 1
        return True

    def _work(self, inbox: SimpleQueue[_Task]) -> None:
        while True:
            try:
                _run(*inbox.get(timeout=IDLE_SECONDS))
            except Empty:
                with self._lock:
                    if inbox.empty() and self._unstarted < self._most - 1:  # the last one stays
                        self._idle.remove(inbox)
                        self._unstarted += 1
                        return
                continue
            with self._lock:
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)


def _run(future: Future[T], function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
