"""Whatever one player sends, it gets a well-formed reply or a clear refusal, and its neighbour notices nothing."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policy_broker.errors import RefusalError
from policy_broker_client.player.observations import png_image
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire.limits import LimitError
from support.behaviors import ACTIONS, GRID, MEMORY, assert_same, episode, point
from support.core import Call, Core
from support.damage import damaged
from support.playing import GOODBYE, actions_in, hello_bytes, record, step_bytes

SOUND_STEP = step_bytes(
    {
        MEMORY: [record(0, point(0), done=True, reward=1), record(0, point(1), forbidden=[0, 1, 0])],
        GRID: [record(1, png_image([[[0.5]]] * 3), point(2))],
    },
    ACTIONS,
    side_channel=bytes(20),
)
floats = st.floats(width=32)
sensors = st.lists(floats, min_size=4, max_size=4) | st.builds(
    unity.ObservationProto,
    shape=st.lists(st.integers(-1, 5), max_size=4),
    compression_type=st.integers(0, 2),
    float_data=st.builds(unity.ObservationProto.FloatData, data=st.lists(floats, max_size=6)),
)
records = st.builds(
    lambda agent, observed, **fields: record(agent, *observed, **fields),
    st.integers(-1, 3),
    st.lists(sensors, min_size=1, max_size=1) | st.lists(sensors, max_size=3),
    forbidden=st.lists(st.booleans(), min_size=3, max_size=3) | st.lists(st.booleans(), max_size=5),
    done=st.booleans(),
    reward=floats,
)


@pytest.fixture(scope="module")
def core(models):
    return Core(models)


@pytest.fixture(scope="module")
def beside_a_neighbour(core, models):
    """Runs a call in one batch with a sound player's, whose action is checked."""
    neighbour, expected = core.join(MEMORY, ACTIONS[MEMORY]), episode(models / "Memory.onnx", point(5))

    def run(call):
        reply, own = core.exchange([call, neighbour.call_for(record(0, point(4), done=True), record(0, point(5)))])
        assert_same(actions_in(own, MEMORY), expected)
        assert core.metric("fallback_actions_total", reason="internal_error") == 0
        return reply

    return run


def start_afresh(core):
    core.call(Call(GOODBYE, "fuzzed"))
    core.call(Call(hello_bytes(), "fuzzed"))


@given(st.lists(damaged(SOUND_STEP) | damaged(hello_bytes()) | st.binary(), max_size=4))
def test_damaged_bytes(core, beside_a_neighbour, requests):
    start_afresh(core)
    for request in requests:
        reply = beside_a_neighbour(Call(request, "fuzzed"))
        assert (
            isinstance(reply, RefusalError | LimitError)
            or unity.UnityMessageProto.FromString(reply).header.status == 200
        )


@given(st.lists(st.lists(records, max_size=6), max_size=4))
def test_every_record_that_is_not_done_gets_one_allowed_action(core, beside_a_neighbour, steps):
    start_afresh(core)
    for step in steps:
        actions = actions_in(beside_a_neighbour(Call(step_bytes({MEMORY: step}, ACTIONS), "fuzzed")), MEMORY)
        for asked, (first, second, index) in zip([each for each in step if not each.done], actions, strict=True):
            assert abs(first) <= 1
            assert abs(second) <= 1
            mask = asked.action_mask
            assert index in range(3)
            assert len(mask) != 3 or all(mask) or not mask[index]
