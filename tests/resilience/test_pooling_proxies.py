"""A proxy that does not give each game its own connection is noticed in the handshake. Relayed games pass it."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from policy_broker_client.player.link import Refused
from resilience.parts import RunningRelay, remember
from support.behaviors import ACTIONS, BALL, assert_same, episode, point
from support.broker import RunningBroker, eventually, free_port
from support.playing import connect, decide, record

HAPROXY = """
global
    nbthread 1
listen pool
    mode http
    bind 127.0.0.1:{port} proto h2
    http-reuse always
    timeout client 1m
    timeout server 1m
    timeout connect 5s
    server broker {broker} proto h2
"""
NGINX = """
daemon off; master_process off; pid {folder}/pid; error_log stderr;
events {{}}
http {{ access_log off; server {{ listen 127.0.0.1:{port} http2; location / {{ grpc_pass grpc://{broker}; }} }} }}
"""


@contextmanager
def proxy(command, template, broker, folder):
    port = free_port()
    (folder / "proxy.conf").write_text(template.format(port=port, broker=broker.address, folder=folder))

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*command, folder / "proxy.conf"]) as process:
        try:
            eventually(listens)
            yield SimpleNamespace(address=f"127.0.0.1:{port}")
        finally:
            process.kill()


@pytest.fixture(scope="module")
def broker(models):
    with RunningBroker("--models", models, "--deterministic") as running:
        yield running


def assert_relayed_games_stay_apart(pool, models):
    with RunningRelay(pool) as relay, connect(relay, ACTIONS) as first, connect(relay, ACTIONS) as second:
        actions = remember(first, 0), remember(second, 5), remember(first, 1), remember(second, 6)
    assert_same(actions[0] + actions[2], episode(models / "Memory.onnx", point(0), point(1)))
    assert_same(actions[1] + actions[3], episode(models / "Memory.onnx", point(5), point(6)))


def test_haproxy_in_http_mode(program, broker, models, tmp_path):
    with proxy([program("haproxy"), "-db", "-f"], HAPROXY, broker, tmp_path) as pool:
        with connect(pool, ACTIONS) as first:
            actions = remember(first, 0)
            with ThreadPoolExecutor(1) as thread:
                second = thread.submit(connect, pool, ACTIONS)
                while not second.done():
                    decide(first, BALL, record(1, point(0)))
            with pytest.raises(Refused, match=r"several games use one connection.*policy-broker relay"):
                second.result()
            assert_same(actions + remember(first, 1), episode(models / "Memory.onnx", point(0), point(1)))
        assert_relayed_games_stay_apart(pool, models)


def test_nginx_grpc_pass(program, broker, models, tmp_path):
    with proxy([program("nginx"), "-c"], NGINX, broker, tmp_path) as pool:
        with pytest.raises(Refused, match=r"different connections.*policy-broker relay"):
            connect(pool, ACTIONS)
        assert_relayed_games_stay_apart(pool, models)
