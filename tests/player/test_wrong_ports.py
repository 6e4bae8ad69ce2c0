"""`play` against a real broker's ports that are not for it."""

import socket
import threading
from contextlib import suppress

import pytest

from support.broker import RunningBroker, run_cli
from support.certificates import write_certificates


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    files = write_certificates(folder)
    with RunningBroker("--models", folder, "--tls-cert", files.chain, "--tls-key", files.key) as running:
        yield running


@pytest.mark.parametrize(("port", "text"), [("port", "use a relay with --tls"), ("metrics_port", "--metrics-port")])
def test_the_mistake_is_named(broker, port, text):
    result = run_cli("play", "--to", f"127.0.0.1:{getattr(broker, port)}")
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert text in line


def test_a_published_port_whose_broker_is_still_starting():
    def hang_up():
        with suppress(OSError):
            while True:
                listener.accept()[0].close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        threading.Thread(target=hang_up, daemon=True).start()
        result = run_cli("play", "--to", f"127.0.0.1:{listener.getsockname()[1]}")
    assert result.returncode == 1
    assert "still starting" in result.stderr
