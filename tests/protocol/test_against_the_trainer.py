"""Decoded observations equal those of the real mlagents_envs 1.1.0."""

import subprocess
from pathlib import Path

import numpy as np

from benchmarks.peer.environment import peer_python
from policy_broker.protocol.decoding import ObservationDecoder
from policy_broker_client.demonstrations import read_demo
from policy_broker_client.player.observations import float_image, png_image
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from support.decoding import decode
from support.playing import record


def made_up_records():
    """The sensors that no recording has."""
    rng = np.random.default_rng(0)
    for channels, stacks in [(1, 1), (1, 3), (3, 4), (4, 2), (5, 1), (6, 2)]:
        images = rng.random((2, channels * stacks, 9, 7))
        yield f"png {channels}x{stacks}", [record(0, png_image(image, stacks=stacks)) for image in images]
    yield "floats", [record(0, float_image(rng.random((3, 9, 7)), "4.0.0"))]


def in_the_trainers_terms(records):
    """1.1.0 takes every image for channels-first. For the older recordings, say what their own trainer was told:
    a PNG's shape is redeclared, and floats come back pixel by pixel, to be transposed."""
    copies = [unity.AgentInfoProto.FromString(each.SerializeToString()) for each in records]
    interleaved = set()
    for index, observation in (pair for each in copies for pair in enumerate(each.observations)):
        if len(observation.shape) == 3 and observation.shape[2] == 3 and observation.compressed_data:
            observation.shape[:] = [3, *observation.shape[:2]]
        elif len(observation.shape) == 3 and observation.shape[2] == 3:
            interleaved.add(index)
    return copies, interleaved


def test_every_recording_and_every_kind_of_image(corpus, tmp_path):
    demos = sorted((corpus / "demos").glob("*.demo"))
    assert len(demos) == 10
    cases = {path.stem: [pair.agent_info for pair in read_demo(path).records()] for path in demos}
    cases = {name: [each for each in records if not each.done] for name, records in cases.items()}
    cases.update(made_up_records())
    output, interleaved = unity.UnityRLOutputProto(), {}
    for name, records in cases.items():
        copies, interleaved[name] = in_the_trainers_terms(records)
        output.agentInfos[name].value.extend(copies)
    (tmp_path / "records").write_bytes(output.SerializeToString())
    script = Path(__file__).with_name("trainer_decoding.py")
    subprocess.run([peer_python(), script, tmp_path / "records", tmp_path / "decoded.npz"], check=True)

    with np.load(tmp_path / "decoded.npz") as trainer:
        for name, records in cases.items():
            expected = [trainer[f"{name}/{index}"] for index in range(len(records[0].observations))]
            expected = [x.transpose(0, 3, 1, 2) if i in interleaved[name] else x for i, x in enumerate(expected)]
            vectors = np.concatenate([np.empty((len(records), 0)), *(x for x in expected if x.ndim == 2)], axis=1)
            decoder = ObservationDecoder(package=None)
            for _ in range(2):  # record by record, then by columns
                (observed,) = decode(decoder, records)
                np.testing.assert_array_equal(observed.vectors, vectors, err_msg=name)
                for ours, theirs in zip(observed.tensors, [x for x in expected if x.ndim > 2], strict=True):
                    np.testing.assert_allclose(ours, theirs, atol=2e-7, err_msg=name)
