"""A real relay, a network that can be broken, and a crowd of players."""

import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import psutil

from support.behaviors import ACTIONS, BALL, MEMORY, point
from support.broker import RunningServer, environment, eventually
from support.playing import connect, decide, record

RELAY = [sys.executable, "-m", "policy_broker_client", "relay"]


class RunningRelay(RunningServer):
    def __init__(self, *brokers, flags=(), env=None, port=0):
        super().__init__([*RELAY, "--port", port, *flags, *(f"--to={broker.address}" for broker in brokers)], env)
        (self.port,) = self._wait_for_ports(re.compile(r"event=ready address=\S*:(\d+)"))

    def __exit__(self, *_):
        self.kill()
        log = self.log
        print(log)
        assert "Traceback" not in log


def relay_error(*flags, env=None):
    command = [*RELAY, *map(str, flags)]
    result = subprocess.run(command, env=environment(**env or {}), capture_output=True, text=True, timeout=30)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    return line


class Cable:
    """Carries TCP to `broker`, which may be swapped. While that is None, it hangs up on every caller."""

    def __init__(self, broker):
        self.broker = broker
        self.lose_replies = False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._ends = []
        self._wiring = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _hang_up(self._listener)
        self.plug_into(None)

    def plug_into(self, broker):
        """Cuts the open connections."""
        with self._wiring:
            self.broker = broker
            _hang_up(*self._ends)
            self._ends, self.lose_replies = [], False

    def _accept(self):
        with self._listener:
            while near := self._next_caller():
                with self._wiring:
                    if self.broker:
                        far = socket.create_connection(("127.0.0.1", self.broker.port))
                        self._ends += [near, far]
                        threading.Thread(target=self._connect, args=(near, far), daemon=True).start()
                    else:
                        near.close()

    def _next_caller(self):
        with suppress(OSError):
            return self._listener.accept()[0]

    def _connect(self, near, far):
        """Only this thread closes the two, once both directions have ended: their numbers are reused at once."""
        with near, far, ThreadPoolExecutor(1) as pool:
            pool.submit(self._carry, near, far, replies=False)
            self._carry(far, near, replies=True)

    def _carry(self, source, sink, replies):
        with suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := source.recv(65536):
                if not (replies and self.lose_replies):
                    sink.sendall(data)
        _hang_up(source, sink)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


@contextmanager
def frozen(pid):
    """Its sockets stay open and silent, like those of a machine that has lost power."""
    process = psutil.Process(pid)
    process.send_signal(signal.SIGSTOP)
    eventually(lambda: process.status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def remember(player, *seeds):
    """One agent of the behavior that has memory takes a step for each seed."""
    return [decide(player, MEMORY, record(0, point(seed)))[0] for seed in seeds]


class Crowd:
    """Players that step until the block ends, one in ten with no pause. One that Unity would quit raises there."""

    def __init__(self, target, size, seconds=150):
        self.steps = [0] * size
        self.idle = 0
        self._stack = ExitStack()
        self._deadline = time.monotonic() + seconds
        players = [self._stack.enter_context(connect(target, ACTIONS)) for _ in range(size)]
        pool = self._stack.enter_context(ThreadPoolExecutor(size))
        self._games = [pool.submit(self._play, index, player) for index, player in enumerate(players)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._deadline = 0
        self._stack.close()
        assert not self.failures()

    def failures(self):
        return [game.exception() for game in self._games if game.done() and game.exception()]

    def see_everyone_step(self):
        before = self.steps.copy()
        eventually(lambda: self.failures() or all(now > then + 1 for now, then in zip(self.steps, before, strict=True)))
        assert not self.failures()

    def _play(self, index, player):
        observation = record(0, point(index))
        while time.monotonic() < self._deadline:
            self.idle += decide(player, BALL, observation) == [[0, 0]]
            self.steps[index] += 1
            if index % 10:
                time.sleep(0.1 + 0.005 * index)
