"""The other ways into a broker: the relay, TLS and Act."""

import ssl
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import trustme

from benchmarks.load import Crowd
from benchmarks.replies import check_broker
from benchmarks.report import Table, duration
from benchmarks.rounds import Effort, alternate, median_seconds
from benchmarks.script import write_script
from benchmarks.servers import listening, start_broker
from benchmarks.workloads import example
from policy_broker_client import tensor_names
from policy_broker_client.client import Client
from support.broker import COMMAND


def relay_and_tls(effort: Effort) -> Table:
    """Each relay runs on the load's core, as it would run on the game's machine."""
    scenes = [example("3DBall"), example("Visual3DBall")]
    table = [["One player", "p50", "p99", "Added to p50"]]
    with ExitStack() as stack:
        enter = stack.enter_context
        folder = Path(enter(TemporaryDirectory()))
        authority, authority_file, own_file = trustme.CA(), folder / "authority.pem", folder / "broker.pem"
        authority.cert_pem.write_to_path(authority_file)
        authority.issue_cert("localhost", "127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own_file)
        plain = enter(start_broker(scenes))
        secure = enter(start_broker(scenes, "--tls-cert", own_file, "--tls-key", own_file))
        relay, secure_relay = (
            enter(listening(*COMMAND, "relay", "--to", *target, "--port", beside_load=True))
            for target in ([plain.address], [secure.address, "--ca-file", authority_file])
        )
        routes = {
            "direct": (plain, plain.port, None),
            "TLS": (secure, secure.port, ssl.create_default_context(cafile=authority_file)),
            "relay": (plain, relay.port, None),
            "relay with TLS": (secure, secure_relay.port, None),
        }
        for script in map(write_script, scenes):
            with ExitStack() as crowds:
                contenders = [
                    (broker, crowds.enter_context(Crowd(port, script, tls=tls)))
                    for broker, port, tls in routes.values()
                ]
                results = alternate(contenders, effort)
            for route, (broker, _), (timing, run) in zip(routes, contenders, results, strict=True):
                check_broker(broker, script, run)
                times = timing.p50_seconds, timing.p99_seconds, timing.p50_seconds - results[0][0].p50_seconds
                table.append([f"{script.scene.behavior}, {route}", *map(duration, times)])
    return table


def act(effort: Effort) -> Table:
    """Act's time includes the Python client's own work. The step's includes next to none for its player."""
    ball, walker = example("3DBall"), example("Walker")
    table = [["One caller", "Act through the Python client", "A player's step", "Ratio"]]
    with start_broker([ball, walker]) as broker, Client(broker.address) as client:
        for scene in (replace(ball, agents=1), ball, replace(walker, agents=512)):
            script = write_script(scene)
            observed = np.random.default_rng(0).random((scene.agents, *scene.sensors[0]), np.float32)
            ask = partial(client.act, scene.behavior, {tensor_names.observation(0): observed})
            with Crowd(broker.port, script) as crowd:
                run = crowd.drive(effort.seconds / 2)
                step = partial(crowd.players[0].connection.call, script.steps[-1])
                asking, stepping = median_seconds([ask, step], len(run.latencies) * effort.rounds)
            check_broker(broker, script, run)
            label = f"{scene.behavior} x{scene.agents}"
            table.append([label, duration(asking), duration(stepping), f"{asking / stepping:.2f}x"])
    return table
