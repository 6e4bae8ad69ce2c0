"""What the broker remembers of agents and players stays bounded, and lasts through a pause."""

import gc
import weakref

import numpy as np

from policy_broker.sessions import conversation, registry
from policy_broker.sessions.agents import MAX_REMEMBERED_AGENTS
from policy_broker_client.serving import presence
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from support.behaviors import ACTIONS, MEMORY, assert_same, episode, point
from support.core import Call, Core, CorePlayer
from support.playing import GOODBYE, record


def test_short_episodes_with_new_ids_leave_nothing_behind(models):
    core = Core(models)
    player, template = core.join(MEMORY, ACTIONS[MEMORY]), record(0, point(0))
    for first in range(0, 100_000, 5000):
        ids = range(first, first + 5000)
        for done in (False, True):
            records = [unity.AgentInfoProto(id=agent, done=done, observations=template.observations) for agent in ids]
            core.call(player.call_for(*records))
    assert (core.metric("episodes_total"), core.metric("agents")) == (100_000, 0)
    session = weakref.ref(core.broker.registry.get(player.peer).sessions[MEMORY])
    gc.disable()
    try:
        core.call(Call(GOODBYE, player.peer))
        assert session() is None
    finally:
        gc.enable()


def test_agents_that_leave_without_a_word_are_forgotten_before_one_that_plays(models):
    core = Core(models)
    player, template = core.join(MEMORY, ACTIONS[MEMORY]), record(0, point(0))
    actions = []
    for first in range(1, MAX_REMEMBERED_AGENTS + 20_000, 20_000):
        ghosts = [
            unity.AgentInfoProto(id=agent, observations=template.observations) for agent in range(first, first + 20_000)
        ]
        actions.append(player.decide(template, *ghosts)[0])
        assert core.metric("agents") <= MAX_REMEMBERED_AGENTS
    assert core.metric("memory_resets_total", reason="forgotten") > 0
    assert_same(actions, episode(models / "Memory.onnx", *[point(0)] * len(actions)))


def test_a_paused_editor_leaves_the_gauge_resumes_with_its_memory_and_is_forgotten_in_the_end(models):
    core = Core(models)
    player = core.join(MEMORY, ACTIONS[MEMORY])

    def pause(seconds):
        core.broker.registry.get(player.peer).last_heard -= seconds
        core.sweep()

    actions = player.decide(record(0, point(0)))
    pause(registry.FORGOTTEN_SECONDS - 60)
    assert core.metric("players") == 0
    actions += player.decide(record(0, point(1)))
    assert core.metric("players") == 1
    assert_same(actions, episode(models / "Memory.onnx", point(0), point(1)))
    pause(registry.FORGOTTEN_SECONDS + 1)
    assert core.broker.status()["players"] == []


def test_a_new_game_that_gets_the_port_of_a_crashed_one_starts_afresh(models):
    core = Core(models)
    crashed = core.join(MEMORY, ACTIONS[MEMORY])
    first = crashed.decide(record(0, point(0)))
    core.broker.registry.get(crashed.peer).last_heard -= conversation.PORT_REUSE_SECONDS
    assert CorePlayer(core, crashed.peer, MEMORY, ACTIONS[MEMORY]).decide(record(0, point(0))) == first
    assert core.metric("players_left_total", reason="replaced") == 1


def scans(monkeypatch, is_open):
    """One peer falls silent. Returns the seconds at which connections were scanned, and when it counted as closed."""
    scanner, looks = presence.ConnectionScanner(), []
    monkeypatch.setattr(presence, "open_peers", lambda: looks.append(second) or {"peer"} if is_open(second) else set())
    for second in range(300):
        if scanner.closed({"peer": second + 0.1}):
            return looks, second
    return looks, None


def test_a_long_pause_is_checked_ever_less_often(monkeypatch):
    looks, closed = scans(monkeypatch, lambda _: True)
    assert (looks[:4], closed) == ([2, 5, 11, 23], None)
    assert np.diff(looks).max() <= presence.LONGEST_TRUST_SECONDS + 1


def test_one_scan_that_misses_a_live_player_keeps_it_and_two_do_not(monkeypatch):
    assert scans(monkeypatch, lambda second: second != 5)[1] is None
    assert scans(monkeypatch, lambda second: second < 5)[1] == 6
