"""The fast codec against protobuf's plain messages, and the parsers against damage."""

import struct
import zlib
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import numpy as np
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from policy_broker.protocol.decoding import ObservationDecoder
from policy_broker.telemetry.metrics import Metrics
from policy_broker.telemetry.statistics import export_statistics
from policy_broker_client.player.observations import float_image, png_image
from policy_broker_client.spec import ActionSpec
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire import side_channels
from policy_broker_client.wire.actions import ActionEncoder, idle_actions, step_reply
from policy_broker_client.wire.field_count import count_fields
from policy_broker_client.wire.png import SIGNATURE, BadImageError, decode_pngs, split_pngs
from support.damage import damaged
from support.decoding import decode
from support.playing import record, step_bytes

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


image_shapes = st.sampled_from([(3, 2, 4), (3, 4, 2), (1, 2, 4), (6, 2, 2), (4, 3, 1), (24,), (2, 3), (0,)])


def png_with(image, **fields):
    observation = png_image(image)
    for name in fields:
        observation.ClearField(name)
    observation.MergeFrom(unity.ObservationProto(**fields))
    return observation


WRITERS = (
    png_image,
    partial(float_image, package_version="4.1.0"),
    partial(png_with, compressed_channel_mapping=[2, 1, 0]),
    partial(png_with, compressed_data=b""),
    partial(png_with, compressed_data=SIGNATURE),
    partial(png_with, compression_type=2),
)


@given(st.lists(image_shapes, min_size=1, max_size=4), seeds, st.data())
def test_columns_give_what_the_records_give_however_the_cameras_change(sensors, seed, data):
    writers = st.lists(st.sampled_from(WRITERS), min_size=len(sensors), max_size=len(sensors))
    usual, rng = data.draw(writers), np.random.default_rng(seed)

    def agent(number, writers):
        arrays = [rng.random(shape) for shape in sensors]
        return record(number, *(write(x) if x.ndim == 3 else x for x, write in zip(arrays, writers, strict=True)))

    decoder = ObservationDecoder((4, 1, 0))
    for _ in range(3):
        kinds = data.draw(st.lists(st.just(usual) | st.permutations(usual) | writers, min_size=1, max_size=3))
        decode(decoder, [agent(0, usual)])
        records = [agent(number, kind) for number, kind in enumerate(kinds)]
        by_records = decode(ObservationDecoder((4, 1, 0)), records)
        for found, expected in zip(decode(decoder, records), by_records, strict=True):
            assert (list(found.rows), found.errors) == (list(expected.rows), expected.errors)
            np.testing.assert_equal([found.vectors, *found.tensors], [expected.vectors, *expected.tensors])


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


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


chunk_kinds = st.sampled_from(
    [b"IHDR", b"PLTE", b"IDAT", b"tRNS", b"acTL", b"fcTL", b"fdAT", b"iCCP", b"sBIT", b"iTXt"]
)
small_numbers = st.lists(st.integers(0, 6), max_size=7).map(lambda numbers: struct.pack(f">{len(numbers)}I", *numbers))
chunks = st.builds(chunk, chunk_kinds, st.builds(bytes.__add__, small_numbers, st.binary(max_size=6)))


@given(st.sampled_from([2, 6]), st.integers(0, 1), st.lists(chunks, max_size=3), damaged(bytes(120)))
def test_a_png_with_true_checksums_and_odd_contents_is_read_or_refused(color, interlaced, extras, rows):
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 6, 5, 8, color, 0, 0, interlaced))
    file = b"".join([SIGNATURE, head, *extras, chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")])
    out = np.full((3, 5, 6), np.nan, np.float32)
    with suppress(BadImageError):
        decode_pngs(file, (), out)
        assert ((out >= 0) & (out <= 1)).all()


def test_a_colour_profile_never_reaches_the_decoder():
    (file,) = split_pngs(STACKED.compressed_data, 1)
    profile = chunk(b"iCCP", b"sRGB\0\0" + zlib.compress(bytes(2**20)))
    assert split_pngs((file[:33] + profile + file[33:]) * 2, 2) == [file] * 2


STEP = step_bytes(
    {"A": [record(-1, [1, 2], STACKED, forbidden=[1, 0], reward=1)] * 2}, {"A": ActionSpec(1, (2,))}, b"x"
)


@given(request_bytes=damaged(STEP))
@patch("policy_broker_client.wire.field_count.UNCOUNTED_BYTES", 0)
def test_the_census_passes_whatever_protobuf_could_have_written(request_bytes):
    with suppress(DecodeError):
        count_fields(request_bytes)
    try:
        message = unity.UnityMessageProto.FromString(request_bytes)
    except DecodeError:
        return
    message.DiscardUnknownFields()
    count_fields(message.SerializeToString())


@given(st.lists(st.integers(0, 3), max_size=6), st.integers(0, 7))
def test_pngs_split_where_they_were_joined(choices, most):
    files = [split_pngs(STACKED.compressed_data, 4)[choice] for choice in choices]
    assert split_pngs(b"".join(files), most) == files[:most]


@given(damaged(side_channels.statistic_frame(side_channels.Statistic("Lab/Wins", 2.0)) * 3))
def test_a_damaged_side_channel_never_costs_the_frames_before_it(data):
    metrics = Metrics()
    export_statistics(side_channels.statistic_frame(side_channels.Statistic("first frame", 1.5)) + data, metrics)
    assert metrics.last_statistics.labels("first frame").value == 1.5
