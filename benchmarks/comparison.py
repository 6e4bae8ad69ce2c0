"""The broker against the peer, in speed and in memory."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from benchmarks.load import Crowd
from benchmarks.replies import check_broker, idle_share
from benchmarks.rounds import Effort, Timing, alternate
from benchmarks.scene import Scene
from benchmarks.script import write_script
from benchmarks.servers import Server, family, running_floor, running_peer, start_broker
from benchmarks.workloads import Workload
from support.broker import RunningBroker

MEMORY_PLAYERS = 32
MEMORY_TARGET = 0.2


@dataclass(frozen=True)
class Speed:
    workload: str
    target: float
    ratio: float
    met: bool
    peer: Timing
    broker: Timing
    floor: Timing


@dataclass(frozen=True)
class Memory:
    workload: str
    peer_bytes: int
    broker_bytes: int
    ratio: float
    target: float
    met: bool


def compare_speed(workloads: list[Workload], peer_python: Path, effort: Effort) -> Iterator[Speed]:
    for players, grouped in groupby(workloads, lambda workload: workload.players):
        group = list(grouped)
        with start_broker(workload.scene for workload in group) as broker, running_floor() as floor:
            for workload in group:
                script = write_script(workload.scene)
                with (
                    running_peer(peer_python, workload.scene) as peer,
                    # The peer is at its best with one player.
                    Crowd(peer.port, script) as peer_crowd,
                    Crowd(broker.port, script, players) as broker_crowd,
                    Crowd(floor.port, script, players) as floor_crowd,
                ):
                    contenders = [(peer, peer_crowd), (broker, broker_crowd), (floor, floor_crowd)]
                    (theirs, their_run), (ours, our_run), (limit, _) = alternate(contenders, effort)
                check_broker(broker, script, our_run, idle_share(script, their_run))
                ratio = ours.steps_per_second / theirs.steps_per_second
                yield Speed(workload.name, workload.target, ratio, ratio >= workload.target, theirs, ours, limit)


def compare_memory(scene: Scene, peer_python: Path, effort: Effort) -> Memory:
    """Each side is measured with its players connected, after they have played, and while the other is not running."""
    script = write_script(scene)
    with ExitStack() as stack:
        peers = [stack.enter_context(running_peer(peer_python, scene)) for _ in range(MEMORY_PLAYERS)]
        for peer in peers:
            run = stack.enter_context(Crowd(peer.port, script)).drive(effort.seconds / 5)
        theirs, peer_idle_share = _resident(peers), idle_share(script, run)
    with start_broker([scene]) as broker, Crowd(broker.port, script, MEMORY_PLAYERS) as crowd:
        check_broker(broker, script, crowd.drive(effort.seconds * effort.rounds), peer_idle_share)
        ours = _resident([broker])
    name = f"{scene.behavior} x{scene.agents}, {MEMORY_PLAYERS} players"
    return Memory(name, theirs, ours, ours / theirs, MEMORY_TARGET, ours / theirs <= MEMORY_TARGET)


def _resident(servers: list[Server] | list[RunningBroker]) -> int:
    """As PSS, which shares a library out among the processes that map it. RSS would count it once in each."""
    return sum(process.memory_full_info().pss for server in servers for process in family(server))
