"""The fast codec against protobuf's plain messages, and the parsers against damage."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from policy_broker.analytics.metrics import Metrics
from policy_broker.analytics.statistics import export_statistics
from policy_broker_client.player.observations import png_image
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire import side_channels
from policy_broker_client.wire.actions import ActionEncoder, idle_actions, step_reply
from policy_broker_client.wire.observations import ObservationDecoder
from policy_broker_client.wire.png import split_pngs
from support.damage import damaged
from support.decoding import decode
from support.playing import record

seeds = st.integers(0, 2**32 - 1)
action_specs = st.builds(
    ActionSpec,
    st.integers(0, 70),
    st.lists(st.sampled_from([1, 2, 5, 128, 129, 210, 16384, 16385]), max_size=5).map(tuple),
)
shapes = st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=3).map(tuple), max_size=4)
STACKED = png_image(np.random.default_rng(0).random((8, 5, 6)), stacks=2)


@given(st.text(), action_specs, st.lists(st.integers(1, 300), min_size=1, max_size=4), seeds, st.data())
def test_protobuf_reads_back_what_the_encoder_wrote(key, actions, counts, seed, data):
    version = data.draw(st.sampled_from([None, (1, 0, 0), (1, 2, 0), (1, 3, 0), (1, 5, 0)]))
    old, new = version is None or version < (1, 3), version is None or version >= (1, 3)
    encoder, rng = ActionEncoder(key, actions, version), np.random.default_rng(seed)
    for count in counts:
        continuous = rng.normal(size=(count, actions.continuous)).astype(np.float32)
        discrete = (rng.random((count, len(actions.branches))) * actions.branches).astype(np.int64)
        reply = step_reply([encoder.encode(continuous, discrete)])
        entries = unity.UnityMessageProto.FromString(reply).unity_input.rl_input.agent_actions[key].value
        assert len(reply) <= encoder.size(count)
        assert len(entries) == count
        for entry, values, indices in zip(entries, continuous.tolist(), discrete.tolist(), strict=True):
            assert (entry.continuous_actions, entry.discrete_actions) == ((values, indices) if new else ([], []))
            assert entry.vector_actions_deprecated == (values + indices if old else [])


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=6), min_size=1, max_size=4))
def test_the_idle_action_is_the_lowest_allowed_index(branches):
    actions = ActionSpec(2, tuple(map(len, branches)))
    continuous, discrete = idle_actions(actions, [b"".join(map(bytes, branches)), b""])
    assert not continuous.any()
    assert discrete.tolist() == [[0 if all(b) else b.index(False) for b in branches], [0] * len(branches)]


@given(st.lists(shapes, min_size=1, max_size=3), st.lists(st.lists(st.integers(0, 2), min_size=1), max_size=4), seeds)
def test_every_agent_gets_its_own_floats_whatever_the_mix_of_sensors(kinds, steps, seed):
    decoder, rng = ObservationDecoder((4, 1, 0)), np.random.default_rng(seed)
    for step in steps:
        sent = [[rng.random(shape, np.float32) for shape in kinds[kind % len(kinds)]] for kind in step]
        groups = decode(decoder, [record(row, *sensors) for row, sensors in enumerate(sent)])
        assert sorted(row for group in groups for row in group.rows) == list(range(len(sent)))
        for group in groups:
            assert not group.errors
            for index, row in enumerate(group.rows):
                assert group.vectors[index].tolist() == [x for s in sent[row] if s.ndim == 1 for x in s.tolist()]
                assert [t[index].tolist() for t in group.tensors] == [s.tolist() for s in sent[row] if s.ndim > 1]


@given(damaged(STACKED.compressed_data), st.just(None) | st.lists(st.integers(-2, 9), max_size=14))
def test_a_damaged_png_fails_only_its_own_agent(data, mapping):
    broken = unity.ObservationProto()
    broken.CopyFrom(STACKED)
    broken.compressed_data = data
    if mapping is not None:
        broken.compressed_channel_mapping[:] = mapping
    (alone,) = decode(ObservationDecoder((4, 0, 0)), [record(1, STACKED)])
    (both,) = decode(ObservationDecoder((4, 0, 0)), [record(1, STACKED), record(0, broken)])
    assert 0 not in both.errors
    np.testing.assert_array_equal(both.tensors[0][0], alone.tensors[0][0])
    assert ((both.tensors[0] >= 0) & (both.tensors[0] <= 1)).all()


@given(st.lists(st.integers(0, 3), max_size=6), st.integers(0, 7))
def test_pngs_split_where_they_were_joined(choices, most):
    files = [split_pngs(STACKED.compressed_data, 4)[choice] for choice in choices]
    assert split_pngs(b"".join(files), most) == files[:most]


@given(damaged(side_channels.statistic_frame(side_channels.Statistic("Lab/Wins", 2.0)) * 3))
def test_a_damaged_side_channel_never_costs_the_frames_before_it(data):
    metrics = Metrics()
    export_statistics(side_channels.statistic_frame(side_channels.Statistic("first frame", 1.5)) + data, metrics)
    assert metrics.registry.get_sample_value("policy_broker_game_statistic_last", {"key": "first frame"}) == 1.5
