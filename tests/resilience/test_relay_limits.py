"""A step past a limit costs a relayed game that step's actions, and nothing else."""

import pytest

from policy_broker_client.spec import ActionSpec
from policy_broker_client.wire import limits
from policy_broker_client.wire.field_count import UNCOUNTED_BYTES
from resilience.parts import RunningRelay
from support.behaviors import ACTIONS, GRID, MEMORY, assert_same, episode, point
from support.broker import eventually
from support.playing import EXCHANGE, actions_in, hello_bytes, raw_channel, record, step_bytes

TOO_MANY = range(limits.MAX_AGENTS_PER_STEP + 1)
MASKED = record(1, point(0), forbidden=[1, 1, 0, 1, 0])


@pytest.fixture(scope="module")
def relay(replicas):
    # A step that was held would outlast its caller's patience.
    with RunningRelay(replicas[0], flags=["--wait", 600]) as running:
        yield running


@pytest.fixture
def exchange(relay):
    with raw_channel(relay.address) as channel:
        call = channel.unary_unary(EXCHANGE)
        call(hello_bytes(), 30)
        yield lambda *step: call(step_bytes(*step), 30)


@pytest.fixture
def keeps_memory(exchange, models, replicas):
    def remember(seed, brains=None):
        return actions_in(exchange({MEMORY: [record(0, point(seed))]}, brains), MEMORY)

    resets = replicas[0].metric("memory_resets_total")
    first = remember(1, {MEMORY: ACTIONS[MEMORY]})

    def check():
        assert_same(first + remember(2) + remember(3), episode(models / "Memory.onnx", *map(point, (1, 2, 3))))
        assert replicas[0].metric("memory_resets_total") == resets

    return check


@pytest.mark.parametrize("padding", [0, 2 * UNCOUNTED_BYTES], ids=["small", "too large to parse"])
def test_a_step_past_a_limit_gets_idle_actions_at_once_and_memory_is_kept(relay, exchange, keeps_memory, padding):
    before = len(relay.log)
    crowd = [record(number, [0.5]) for number in TOO_MANY]
    for _ in range(2):
        actions = actions_in(exchange({MEMORY: crowd}, {GRID: ACTIONS[GRID]}, bytes(padding)), MEMORY)
        assert actions == ([] if padding else [[0, 0, 0]] * len(crowd))
    keeps_memory()
    # No model serves Grid, and its branches were told only in the steps that were refused.
    assert actions_in(exchange({GRID: [MASKED]}), GRID) == [[2, 1]]
    (line,) = eventually(lambda: [line for line in relay.log[before:].splitlines() if "level=warning" in line])
    assert "event=idle_actions" in line
    assert "is past the limit of 50,000" in line


def test_a_behavior_whose_idle_actions_would_pass_a_limit_is_left_out(exchange, keeps_memory):
    brains = {"Wide?team=0": ActionSpec(2**18, ()), GRID: ACTIONS[GRID]}
    reply = exchange({"Wide?team=0": [record(number, [0.5]) for number in range(5)], GRID: [MASKED]}, brains)
    assert (actions_in(reply, "Wide?team=0"), actions_in(reply, GRID)) == ([], [[2, 1]])
    keeps_memory()


@pytest.mark.parametrize(
    "brains",
    [
        {"x" * (limits.MAX_BEHAVIOR_NAME_LENGTH + 1): ActionSpec(1, ())},
        {"Wide?team=0": ActionSpec(limits.MAX_ACTIONS + 1, ())},
    ],
)
def test_brain_parameters_past_a_limit_close_no_game(exchange, keeps_memory, brains):
    assert actions_in(exchange({GRID: [MASKED]}, brains | {GRID: ACTIONS[GRID]}), GRID) == [[2, 1]]
    keeps_memory()
