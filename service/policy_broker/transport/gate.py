"""Holds calls while the broker starts and while it stops. Unity waits for any time, but quits on any failure."""

import threading


class Gate:
    def __init__(self) -> None:
        self.is_open = False
        self._held = 0
        self._changed = threading.Condition()

    def open(self) -> None:
        with self._changed:
            self.is_open = True
            self._changed.notify_all()

    def close(self) -> None:
        self.is_open = False

    def wait(self) -> None:
        with self._changed:
            self._held += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.is_open)
            self._held -= 1

    def wait_until_holding(self, calls: int, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._held >= calls, timeout)
