import signal
import time
from collections.abc import Callable


def catch_stop_signals() -> Callable[[], None]:
    """From now on SIGTERM and Ctrl-C only take note; a second one ends the process. Returns the wait for the first."""
    caught = []

    def note(number: int, frame: object) -> None:
        caught.append(number)
        signal.signal(number, signal.SIG_DFL)

    def wait() -> None:
        while not caught:  # on Windows, no signal interrupts a wait on a lock
            time.sleep(0.1)

    signal.signal(signal.SIGINT, note)
    signal.signal(signal.SIGTERM, note)
    return wait
