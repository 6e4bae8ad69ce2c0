"""Observations against the layouts that Unity's packages write."""

import numpy as np
import pytest
from imagecodecs import png_decode

from policy_broker_client.demonstrations import read_demo
from policy_broker_client.player import observations

# Two channels, one row, three columns.
IMAGE = [[[0, 1, 2]], [[3, 4, 5]]]
PNG_END = b"IEND\xaeB`\x82"


def planes(observation):
    files = observation.compressed_data.split(PNG_END)[:-1]
    return np.concatenate([png_decode(file + PNG_END) for file in files], axis=-1).transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("version", "shape", "properties", "data"),
    [
        ("1.0.8", [1, 3, 2], [], [0, 3, 1, 4, 2, 5]),
        ("2.3.0-exp.3", [1, 3, 2], [2, 2, 1], [0, 3, 1, 4, 2, 5]),
        ("3.0.0-exp.1", [2, 1, 3], [1, 2, 2], [0, 3, 1, 4, 2, 5]),
        ("4.0.0", [2, 1, 3], [1, 2, 2], [0, 3, 1, 4, 2, 5]),
        ("4.0.1", [2, 1, 3], [1, 2, 2], [0, 1, 2, 3, 4, 5]),
    ],
)
def test_float_images_by_package(version, shape, properties, data):
    image = observations.float_image(IMAGE, version)
    assert (image.shape, image.dimension_properties, image.float_data.data) == (shape, properties, data)


@pytest.mark.parametrize(
    ("channels", "stacks", "sources", "mapping"),
    [
        (1, 1, [1, 1, 1], []),
        (4, 1, [1, 2, 3, 4, 0, 0], []),
        (2, 2, [1, 1, 1, 2, 2, 2], [0, 0, 0, 1, 1, 1]),
        (8, 2, [1, 2, 3, 4, 0, 0, 5, 6, 7, 8, 0, 0], [0, 1, 2, 3, -1, -1, 4, 5, 6, 7, -1, -1]),
    ],
)
def test_png_planes_and_mappings(channels, stacks, sources, mapping):
    pixels = np.arange(1, channels + 1).reshape(-1, 1, 1) * np.ones((2, 5)) / 255
    image = observations.png_image(pixels, stacks=stacks)
    assert planes(image)[:, 1, 4].tolist() == sources
    assert image.compressed_channel_mapping == mapping


def test_a_png_camera_equals_one_that_unity_recorded(corpus):
    recorded = next(read_demo(corpus / "demos" / "testhybridvis.demo").records()).agent_info.observations[0]
    ours = observations.png_image(planes(recorded) / 255, "3.0.0", recorded.name)
    assert np.array_equal(planes(ours), planes(recorded))
    ours.compressed_data = recorded.compressed_data
    assert ours == recorded


def test_a_buffer_is_row_major_with_a_variable_first_axis():
    buffer = observations.buffer([[1, 2], [3, 4], [0, 0]])
    assert (buffer.shape, buffer.dimension_properties, buffer.float_data.data) == ([3, 2], [4, 1], [1, 2, 3, 4, 0, 0])
