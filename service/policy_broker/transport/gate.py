"""Holds calls while the broker starts and while it stops. Unity waits for any time, but quits on any failure."""

import threading
from collections.abc import Callable, Iterable


class Gate:
    def __init__(self) -> None:
        self.is_open = False
        self._opened = threading.Event()
        self._held: set[str] = set()
        self._arrival = threading.Condition()

    def open(self) -> None:
        self.is_open = True
        self._opened.set()

    def close(self) -> None:
        with self._arrival:
            self._held.clear()
        self._opened.clear()
        self.is_open = False

    def wait(self, peer: str) -> None:
        with self._arrival:
            self._held.add(peer)
            self._arrival.notify()
        self._opened.wait()

    def wait_until_holding(self, peers: Callable[[], Iterable[str]], timeout: float) -> None:
        """Asks for the peers anew at each arrival, since a hello that had just passed the gate adds one."""
        with self._arrival:
            self._arrival.wait_for(lambda: self._held.issuperset(peers()), timeout)
