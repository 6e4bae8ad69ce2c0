"""The broker and the relay as processes: an unread log, signals, and being process 1."""

import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from support.behaviors import ACTIONS, BALL, write_ball
from support.broker import COMMAND, RunningBroker, environment, free_port
from support.playing import connect, decide, record

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and pipes")
FREE_PORTS = ["--port", 0, "--metrics-port", 0]
NOBODY = f"127.0.0.1:{free_port()}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_ball(folder / "Ball.onnx")
    return folder


@pytest.fixture(scope="module")
def broker(models):
    with RunningBroker("--models", models) as running:
        yield running


@pytest.fixture(params=["broker", "workers", "relay"])
def command(request, models):
    if request.param == "relay":
        return [*COMMAND, "relay", "--port", 0, "--to", request.getfixturevalue("broker").address]
    return [*COMMAND, "serve", "--models", models, *FREE_PORTS, "--workers", 1 + (request.param == "workers")]


@contextmanager
def started(*command, **variables):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        list(map(str, command)),
        env=environment(**variables),
        text=True,
        preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGHUP)],
        **pipes,
    ) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    each.kill()


def read_until(process, pattern):
    return next(match for line in process.stderr if (match := re.search(pattern, line)))


def wait_until_ready(process):
    return SimpleNamespace(address=f"127.0.0.1:{read_until(process, 'event=ready address=[^ ]*:([0-9]+)')[1]}")


def is_served(player):
    return decide(player, BALL, record(0, [1, 2, 3, 4])) != [[0, 0]]


def test_games_go_on_while_nobody_reads_the_log(command):
    import fcntl

    with started(*command) as process:
        server = wait_until_ready(process)
        fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, 4096)
        for _ in range(64):
            with connect(server, ACTIONS) as player:
                assert is_served(player)
        process.terminate()
        assert process.wait(30) == 0


FLOOD = """
import sys, warnings
from policy_broker_client import logs
logs.configure_logging()
state = ["before"]
logs.info("first", state=state)
state[0] = "after"
for number in range({lines}):
    logs.info("line", number=number, text="x" * {length})
warnings.warn("from a library")
print(logs.dropped_lines(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize(("lines", "length"), [(20_000, 1), (200, 100_000)])
def test_dropped_lines_are_counted_and_reported_once_the_pipe_moves(lines, length):
    with started(sys.executable, "-c", FLOOD.format(lines=lines, length=length)) as process:
        assert int(process.stdout.readline()) > lines / 2
        assert "before" in process.stderr.readline()
        accounted, numbers = 0, []
        while accounted < lines + 1:
            line = process.stderr.readline()
            report = re.search(r"level=warning event=log_lines_dropped lines=(\d+)$", line)
            accounted += int(report[1]) if report else 1
            numbers += map(int, re.findall(r"^time=\S+ level=info event=line number=(\d+) text=x+$", line))
        assert numbers == sorted(set(numbers)) != []
        assert process.communicate("")[1] == ""
        assert accounted == lines + 1


def test_a_log_whose_reader_has_gone_is_counted_as_dropped():
    program = "from policy_broker_client import logs; logs.configure_logging(); input(); logs.info('lost')"
    with started(sys.executable, "-c", f"{program}; logs.flush(); print(logs.dropped_lines())") as process:
        process.stderr.close()
        print(file=process.stdin, flush=True)
        assert (process.stdout.read(), process.wait()) == ("1\n", 0)


def test_games_go_on_after_sighup(command):
    with started(*command) as process, connect(wait_until_ready(process), ACTIONS) as player:
        for each in [process, *psutil.Process(process.pid).children()]:
            each.send_signal(signal.SIGHUP)
        assert all(is_served(player) for _ in range(20))
        process.terminate()
        assert process.wait(30) == 0


INTERRUPT_AN_IMPORT = """
import runpy, signal, sys
_, package, module, *sys.argv[1:] = sys.argv
sys.addaudithook(lambda event, args: event == "import" and args[0] == module and signal.raise_signal(signal.SIGINT))
runpy.run_module(package, run_name="__main__")
"""


@pytest.mark.parametrize(
    ("package", "module", "arguments"),
    [
        ("policy_broker", "typer", ["serve", *FREE_PORTS]),
        ("policy_broker", "numpy", ["serve", *FREE_PORTS]),
        ("policy_broker", "torch", ["demo", *FREE_PORTS]),
        ("policy_broker_client", "typer", ["relay", "--port", 0, "--to", NOBODY]),
        ("policy_broker_client", "numpy.exceptions", ["play", "--to", NOBODY]),
    ],
)
def test_ctrl_c_during_an_import_is_quiet(package, module, arguments):
    with started(sys.executable, "-c", INTERRUPT_AN_IMPORT, package, module, *arguments) as process:
        log = process.communicate(timeout=120)[1]
        assert [line for line in log.splitlines() if "level=info" not in line] == []
        assert process.returncode in (0, 130)


@pytest.mark.parametrize("second", [signal.SIGINT, signal.SIGTERM])
def test_as_process_1_a_second_signal_ends_a_drain(models, program, second):
    unshare = [program("unshare"), "--user", "--map-root-user", "--pid", "--fork"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    serve = [*COMMAND, "serve", "--models", models, *FREE_PORTS]
    with started(*unshare, *serve, POLICY_BROKER_DRAIN_SECONDS="600") as process:
        wait_until_ready(process)
        (first,) = psutil.Process(process.pid).children()
        first.send_signal(second)
        read_until(process, "event=draining")
        first.send_signal(second)
        assert process.wait(10) == 128 + second
