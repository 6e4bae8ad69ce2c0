from hypothesis import given
from hypothesis import strategies as st

from policy_broker_client.relay.specs import Specs, is_step
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects.unity_pb2 import UnityRLInitializationOutputProto
from policy_broker_client.stubs.communicator_objects.views_pb2 import Rows
from policy_broker_client.wire.handshake import read_action_spec
from support.playing import hello_bytes, record, step_bytes

ACTIONS = st.builds(ActionSpec, st.integers(0, 5), st.lists(st.integers(1, 300), max_size=3).map(tuple))
BRAINS = st.dictionaries(st.sampled_from(["A?team=0", "B?team=1", "é?team=0"]), ACTIONS)
# Sizes on both sides of each width of a length.
STEPS = st.dictionaries(st.text(max_size=5), st.sampled_from([0, 1, 20, 30, 4000, 4100, 600_000]), max_size=2).map(
    lambda sizes: {key: [record(1, [0.5] * size)] for key, size in sizes.items()}
)


@given(STEPS, BRAINS)
def test_a_step_is_known_by_its_first_bytes(records, brains):
    assert is_step(step_bytes(records, brains))
    assert not is_step(hello_bytes())


@given(STEPS, st.lists(BRAINS, min_size=1, max_size=3))
def test_a_resumed_step_is_unchanged_but_for_every_brain_so_far(records, history):
    specs, known = Specs(hello_bytes()), {}
    for brains in history:
        request = step_bytes(records, brains)
        specs.learn(request)
        known |= brains
    resumed = Rows.FromString(specs.with_brains(request)).output
    assert resumed.step == Rows.FromString(request).output.step
    sent = UnityRLInitializationOutputProto.FromString(resumed.initialization).brain_parameters
    assert {brain.brain_name: read_action_spec(brain) for brain in sent} == known
