"""`play` against a real broker's ports that are not for it."""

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
