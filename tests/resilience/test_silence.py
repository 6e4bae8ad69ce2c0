"""Games that are frozen, slow or gone, and an event loop that stops turning."""

import random
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.http2 import Connection, grpc_message
from resilience.parts import RunningRelay
from resilience.test_restarts import RESTARTS, haproxy, rolling_restarts, start_pair
from support.behaviors import ACTIONS, BALL, MEMORY, assert_same, episode, point
from support.broker import READY, RunningBroker, RunningServer, eventually, free_port
from support.playing import EXCHANGE, actions_in, connect, decide, hello_bytes, raw_channel, record, step_bytes

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
# A broker whose loop hangs in its first step, with shorter limits.
STUCK_BROKER = """
import time
from policy_broker.cli import main
from policy_broker.process import worker
from policy_broker.sessions.pending_step import PendingStep
worker.UNHEALTHY_SECONDS, worker.FATAL_SECONDS = 1, 5
PendingStep.route = lambda self: time.sleep(600)
main()
"""


def silent_game(port):
    """Reads nothing between its calls, and so answers no ping, like a game that is stopped in a debugger."""
    connection = Connection(port, None)
    connection.call(grpc_message(hello_bytes()))
    return connection


def test_a_game_that_is_frozen_for_70_seconds_keeps_its_memory(models):
    def step(game, seed):
        # A request this large makes gRPC ping, to measure the connection.
        records = {MEMORY: [record(agent, point(seed)) for agent in range(2000)]}
        return actions_in(bytes(game.call(grpc_message(step_bytes(records, ACTIONS)))), MEMORY)[:1]

    with RunningBroker("--models", models, "--deterministic") as broker, RunningRelay(broker) as relay:
        games = [silent_game(broker.port), silent_game(relay.port)]
        before = [step(game, 0) for game in games]
        for game in games:  # each freezes with a reply on its way that fills its buffer
            game.send(grpc_message(step_bytes({BALL: [record(9999, point(0))] * 40_000}, ACTIONS)))
            while game.unsent:
                game.flush()
        time.sleep(70)
        assert broker.metric("players") == 2
        for game, first in zip(games, before, strict=True):
            eventually(game.receive)
            assert_same(first + step(game, 1), episode(models / "Memory.onnx", point(0), point(1)))
            game.socket.close()


@linux_only
def test_the_system_probes_idle_connections_so_that_a_dead_machine_is_dropped(models):
    with RunningBroker("--models", models) as broker, socket.create_connection(("127.0.0.1", broker.port)) as peer:
        ends = f":{broker.port:04X}", f":{peer.getsockname()[1]:04X}"

        def timers():
            rows = [
                line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines()
            ]
            return [row[5].split(":") for row in rows if row[1].endswith(ends[0]) and row[2].endswith(ends[1])]

        # Timer 2 is keep-alive, and counts down in hundredths of a second.
        eventually(lambda: [(kind, int(left, 16) <= 3000) for kind, left in timers()] == [("02", True)], timeout=5)


def test_a_silent_peer_does_not_keep_a_broker_from_stopping(models):
    with RunningBroker("--models", models) as broker:
        game = silent_game(broker.port)
        broker.process.send_signal(signal.SIGTERM)
        assert broker.process.wait(9) == 0  # Docker kills it after 10 s
        game.socket.close()


@pytest.mark.timeout(300 * RESTARTS)
def test_rolling_restarts_close_none_of_200_players_that_decide_seldom(program, models):
    flags, finished = ("--models", models), []

    def play(player, pace):
        time.sleep(pace.uniform(0, 3))
        while not finished:
            assert decide(player, BALL, record(0, point(0))) != [[0, 0]]
            time.sleep(pace.uniform(1.6, 3))

    with ExitStack() as stack:
        brokers = start_pair(stack, flags)
        proxy = stack.enter_context(haproxy(program("haproxy"), brokers))
        players = [stack.enter_context(connect(proxy, ACTIONS)) for _ in range(200)]
        with ThreadPoolExecutor(len(players)) as pool:
            games = [pool.submit(play, player, random.Random(number)) for number, player in enumerate(players)]
            try:
                eventually(lambda: sum(broker.metric("decisions_total") for broker in brokers) > 2 * len(players))
                for _ in rolling_restarts(stack, brokers, flags):
                    time.sleep(1.5)  # for HAProxy to see the new broker
            finally:
                finished.append(True)
        assert [game.exception() for game in games if game.exception()] == []
        for broker in brokers:
            broker.kill()


@linux_only
def test_a_broker_starts_just_after_its_supervisor_was_killed(models):
    flags = "--models", models, "--workers", 2
    with RunningBroker(*flags, port=free_port()) as old, connect(old, ACTIONS) as player:
        decide(player, BALL, record(0, point(0)))
        old.kill()
        with RunningBroker("--models", models, port=old.port) as new:
            assert decide(player, BALL, record(0, point(0))) != [[0, 0]]
            assert new.metric("players") == 1


def test_a_loop_that_stops_turning_fails_the_health_checks_and_ends_the_process(models):
    broker = RunningBroker.__new__(RunningBroker)
    command = [sys.executable, "-c", STUCK_BROKER, "serve", "--models", models, "--port", 0, "--metrics-port", 0]
    RunningServer.__init__(broker, command, None)
    broker.port, broker.metrics_port = broker._wait_for_ports(READY)
    with broker, raw_channel(broker.address) as channel:
        assert broker.get("/healthz")[0] == 200
        step = channel.unary_unary(EXCHANGE).future(step_bytes({BALL: [record(0, point(0))]}))
        eventually(lambda: broker.get("/healthz")[0] == 503)
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert (health.status, broker.get("/readyz")[0], broker.get("/metrics")[0]) == (health.NOT_SERVING, 503, 200)
        assert broker.process.wait(60) == 1
        assert "has not turned" in broker.log
        assert step.exception(30)
