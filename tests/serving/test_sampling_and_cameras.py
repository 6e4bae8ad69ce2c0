"""Sampled actions and images, through the socket."""

import numpy as np
import onnx
import pytest
from scipy import special, stats

from policy_broker_client.player.observations import float_image, png_image
from support.behaviors import assert_same, episode, point
from support.broker import RunningBroker
from support.graphs import write_mlp
from support.oracle import Oracle, open_session
from support.playing import EXCHANGE, actions_in, connect, decide, hello_bytes, raw_channel, record, step_bytes

CAMERA = (6, 8, 10)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for version in (2, 3):
        write_mlp(folder / f"Hybrid{version}.onnx", sensors=((4,),), continuous=2, branches=(210,), version=version)
    for name in ("AsTrained", "TrueImage"):
        write_mlp(folder / f"{name}.onnx", sensors=(CAMERA,))
    return folder


@pytest.fixture(scope="module")
def broker(models):
    behaviors = {
        "AsTrained": {"deterministic": True},
        "TrueImage": {"deterministic": True, "uncompressed_images": "true_image"},
    }
    with RunningBroker("--models", models, "--seed", 0, config={"behaviors": behaviors}) as running:
        yield running
        assert running.metric("fallback_actions_total") == 0


@pytest.mark.parametrize("version", [2, 3])
def test_100_000_samples_follow_the_model_and_avoid_its_masked_favourite(broker, models, version):
    key, path = f"Hybrid{version}?team=0", models / f"Hybrid{version}.onnx"
    oracle = Oracle(path)
    (scores,) = oracle.branch_scores(oracle.outputs([point(0)], None, None), None)
    kept = np.argsort(scores)[[0, 100, 200]]
    asking = record(0, point(0), forbidden=~np.isin(np.arange(210), kept))
    step = step_bytes({key: [asking] * 5000}, {key: oracle.actions})
    with raw_channel(broker.address) as channel:
        exchange = channel.unary_unary(EXCHANGE)
        exchange(hello_bytes())
        drawn = np.concatenate([actions_in(exchange(step), key) for _ in range(20)])
    counts = np.bincount(drawn[:, 2].astype(int), minlength=210)[kept]
    assert counts.sum() == 100_000
    assert stats.chisquare(counts, special.softmax(scores[kept].astype(float)) * 100_000).pvalue > 1e-6
    feeds = {"obs_0": np.tile(point(0), (5000, 1)), "action_masks": np.ones((5000, 210), np.float32)}
    (expected,) = open_session(onnx.load(path)).run(["continuous_actions"], feeds)
    assert (stats.ks_2samp(drawn[:, :2], expected).pvalue > 1e-7).all()


@pytest.mark.parametrize("package", ["2.0.1", "3.0.0", "4.0.0", "4.1.0"])
@pytest.mark.parametrize("behavior", ["AsTrained", "TrueImage"])
def test_a_camera_gives_the_action_of_the_image_that_the_model_should_see(broker, models, package, behavior):
    key, path = f"{behavior}?team=0", models / f"{behavior}.onnx"
    image = np.random.default_rng(0).integers(256, size=CAMERA).astype(np.float32) / 255
    scrambled = behavior == "AsTrained" and package in ("3.0.0", "4.0.0")
    as_floats = image.transpose(1, 2, 0).reshape(CAMERA) if scrambled else image
    cases = [
        (png_image(image, package), image),
        (png_image(image, package, stacks=2), image),
        (float_image(image, package), as_floats),
    ]
    with connect(broker, {key: Oracle(path).actions}, package_version=package) as player:
        for sent, seen in cases:
            for _ in range(2):  # the second step takes the quicker path
                assert_same(decide(player, key, record(0, sent)), episode(path, seen))
