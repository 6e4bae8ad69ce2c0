"""Who plays which model of a split, and who is credited for it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from support.broker import RunningBroker
from support.graphs import write_constant
from support.playing import connect, decide, record
from support.unity_host import start_unity, unity_result

ONE = ActionSpec(1)


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    return {str(write_constant(folder / f"{value}.onnx", value)): 1 for value in (1, 2)}


@pytest.fixture(scope="module")
def broker(split):
    behaviors = {name: {"model": split, "split_by": name} for name in ("agent", "player")}
    with RunningBroker("--seed", 1, config={"behaviors": behaviors | {"group": {"model": split}}}) as running:
        yield running


def match(player, key, groups=((0, 1),)):
    """One step of play for each group's members, and then its end. Returns the actions of each group."""
    members = [(agent, number) for number, group in enumerate(groups, 1) for agent in group]
    actions = iter(decide(player, key, *(record(agent, [0], group_id=number) for agent, number in members)))
    decide(player, key, *(record(agent, [0], group_id=number, done=True, group_reward=1) for agent, number in members))
    return [{next(actions)[0] for _ in group} for group in groups]


def test_unitys_teammates_play_one_model_and_returns_are_reported_by_team(split, unity_host, tmp_path):
    with RunningBroker(config={"behaviors": {"Duel": {"model": split}}}) as broker:
        result = unity_result(start_unity(unity_host, "4.0.0", broker.port, tmp_path, "--courts", 4, "--steps", 600))
        matches, mixed = map(int, re.search(r"matches=(\d+) mixed=(\d+)", result["output"]).groups())
        assert (matches > 100, mixed) == (True, 0)
        counts = broker.samples("episode_group_return_count")
        assert {(each.labels["team"], each.labels["model"][0]) for each in counts} == {
            (t, m) for t in "01" for m in "12"
        }
        assert sum(each.value for each in counts) >= 4 * (matches - 4)
        # Team 0 has the advantage.
        assert (
            broker.metric("episode_group_return_sum", team="0")
            > 0
            > broker.metric("episode_group_return_sum", team="1")
        )


def test_by_agent_mixes_teammates_and_credits_only_the_groups_that_were_whole(broker):
    with connect(broker, {"agent?team=0": ONE}) as player:
        models = [match(player, "agent?team=0")[0] for _ in range(60)]
    whole = sum(len(each) == 1 for each in models)
    assert 10 < whole < 50
    assert broker.metric("episode_group_return_count", behavior="agent") == 2 * whole
    assert broker.metric("episode_return_count", behavior="agent") == 2 * 60


def test_a_group_with_an_idle_member_is_not_credited_and_one_that_is_joined_late_is(broker):
    key, unreadable = "group?team=5", unity.ObservationProto(shape=[1])
    ending = [record(agent, [0], group_id=1, done=True, group_reward=1) for agent in (0, 1)]
    with connect(broker, {key: ONE}) as player:
        decide(player, key, record(0, [0], group_id=1), record(1, unreadable, group_id=1))
        decide(player, key, *ending)
        assert broker.metric("episode_group_return_count", team="5") == 0
        decide(player, key, record(0, [0]))
        decide(player, key, record(0, [0], group_id=1), record(1, [0], group_id=1))
        decide(player, key, *ending)
        assert broker.metric("episode_group_return_count", team="5") == 2


def test_by_player_gives_a_whole_game_one_model(broker):
    keys, seen = ["player?team=0", "player?team=1"], []
    for _ in range(12):
        with connect(broker, dict.fromkeys(keys, ONE)) as player:
            groups = [each for key in keys * 3 for each in match(player, key, [(0, 1), (2, 3)])]
        seen.append(frozenset().union(*groups))
    assert set(seen) == {frozenset([1]), frozenset([2])}


@given(st.lists(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=6), max_size=12))
def test_members_that_come_and_go_join_the_model_of_their_group(broker, steps):
    key, playing = "group?team=0", {}
    with connect(broker, {key: ONE}) as player:
        for step in filter(None, steps):
            ended = {agent for agent, done in step if done}
            asking = list({agent for agent, done in step if not done})
            records = [record(agent, [0], group_id=1 + agent % 2, done=True) for agent in ended]
            actions = decide(player, key, *records, *(record(agent, [0], group_id=1 + agent % 2) for agent in asking))
            playing = {agent: model for agent, model in playing.items() if agent not in ended}
            playing |= {agent: action for agent, (action,) in zip(asking, actions, strict=True)}
            for group in (0, 1):
                assert len({model for agent, model in playing.items() if agent % 2 == group}) <= 1
