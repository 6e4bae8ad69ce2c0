"""How the command line takes signals. It imports little, since it must be in place before the slow imports."""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def quiet_interrupts() -> Iterator[None]:
    """Around a whole program: Ctrl-C ends it with no traceback."""
    signal.signal(signal.SIGTERM, _exit_now)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, _exit_now)


def catch_stop_signals() -> Callable[[], None]:
    """For a server. Returns the wait for SIGTERM or Ctrl-C; a second one ends the process.

    SIGHUP is ignored, also by child processes, so that a closed terminal does not close the games.
    """
    caught = []

    def note(number: int, frame: object) -> None:
        caught.append(number)
        for each in _STOP_SIGNALS:
            signal.signal(each, _exit_now)

    def wait() -> None:
        while not caught:  # on Windows, no signal interrupts a wait on a lock
            time.sleep(0.1)

    for each in _STOP_SIGNALS:
        signal.signal(each, note)
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    return wait


def _exit_now(number: int, frame: object) -> None:
    """In place of the default action, which the kernel does not apply to a container's process 1."""
    os._exit(128 + number)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Inside an import, a library may swallow KeyboardInterrupt, report a broken install, or abort."""
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            _exit_now(number, frame)
        frame = frame.f_back
    raise KeyboardInterrupt
