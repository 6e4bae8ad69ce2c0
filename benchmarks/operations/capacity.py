"""What one worker can do at its limit: the most paced players, and the gain from a second core."""

from benchmarks.load import Crowd
from benchmarks.operations.scale import DECISION_PERIOD, FRAME_SECONDS
from benchmarks.peer.environment import peer_python
from benchmarks.replies import check_broker
from benchmarks.report import Table, duration, verdict
from benchmarks.rounds import Effort, alternate
from benchmarks.script import write_script
from benchmarks.servers import cores, running_peer, start_broker
from benchmarks.workloads import CAMERA_EXAMPLES, example

# The least ratio of the paced players' steps a second to the peer's best rate.
PACED_TARGET = 5
# The search halves the range from no players to twice the target, so its first trial is the target itself.
TRIALS = 5


def most_paced_players(effort: Effort) -> Table:
    script = write_script(example("3DBall"))
    with running_peer(peer_python(), script.scene) as peer, Crowd(peer.port, script) as crowd:
        peer_rate = alternate([(peer, crowd)], effort)[0][0].steps_per_second
    head = ["3DBall, 10 steps a second", "Steps/s", "Peer steps/s", "Ratio", "p99", "p99 under 20 ms"]
    table = [[*head, "Broker CPU", "Load CPU"]]
    most, served, too_many = None, 0, 2 * (int(PACED_TARGET * peer_rate * DECISION_PERIOD) + 1)
    for _ in range(TRIALS):
        players = max(1, (served + too_many) // 2)
        with (
            start_broker([script.scene], max_players=players) as broker,
            Crowd(broker.port, script, players, DECISION_PERIOD) as crowd,
        ):
            ((timing, run),) = alternate([(broker, crowd)], effort.longer(2))
            if is_served := run.percentile(99) < FRAME_SECONDS:
                check_broker(broker, script, run)
        rate = players / DECISION_PERIOD
        figures = [f"{rate:,.0f}", f"{peer_rate:,.0f}", f"{rate / peer_rate:.2f}x", duration(run.percentile(99))]
        shares = [f"{timing.server_cpu_share:.0%}", f"{timing.generator_cpu_share:.0%}"]
        table.append([f"{players:,} players", *figures, verdict(is_served), *shares])
        if is_served:
            most, served = table[-1], players
        else:
            too_many = players
    met = verdict(served / DECISION_PERIOD >= PACED_TARGET * peer_rate)
    summary = f"The most: {served:,} players. {PACED_TARGET}x or more: {met}"
    return [*table, [summary, *(most[1:] if most else [""] * (len(table[0]) - 1))]]


def second_core(effort: Effort) -> Table:
    scenes = [example(name) for name in CAMERA_EXAMPLES]
    shared = ", one shared with the load" if len(cores()) == 2 else ""
    table = [["One worker", "Steps/s on one core", f"On two{shared}", "Ratio", "Broker CPU", "Load CPU"]]
    with start_broker(scenes) as narrow, start_broker(scenes, cores_a_worker=2) as wide:
        for script in map(write_script, scenes):
            for players in (1, 8):
                with Crowd(narrow.port, script, players) as first, Crowd(wide.port, script, players) as second:
                    (one, one_run), (two, two_run) = alternate([(narrow, first), (wide, second)], effort)
                check_broker(narrow, script, one_run)
                check_broker(wide, script, two_run)
                table.append(
                    [
                        f"{script.scene.behavior}, {players} player{'s' * (players > 1)}",
                        *(f"{timing.steps_per_second:,.0f}" for timing in (one, two)),
                        f"{two.steps_per_second / one.steps_per_second:.2f}x",
                        f"{two.server_cpu_share:.0%}",
                        f"{two.generator_cpu_share:.0%}",
                    ]
                )
    return table
