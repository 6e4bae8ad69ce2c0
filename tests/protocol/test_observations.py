import imagecodecs
import numpy as np
import pytest

from policy_broker.protocol.decoding import ObservationDecoder
from policy_broker_client.player.observations import buffer, float_image, png_image, vector
from policy_broker_client.stubs.communicator_objects import unity_pb2 as unity
from policy_broker_client.wire.handshake import parse_version
from policy_broker_client.wire.limits import LimitError
from policy_broker_client.wire.png import SIGNATURE
from support.decoding import decode
from support.playing import record


def picture(*shape, seed=0):
    return (np.random.default_rng(seed).integers(0, 256, shape) / 255).astype(np.float32)


def decoded(observation, package="4.1.0", true_images=False):
    """Twice over, since the second step of a behavior takes the columnar path."""
    decoder = ObservationDecoder(package and parse_version(package), true_images)
    (first,), (second,) = (decode(decoder, [record(0, observation)]) for _ in range(2))
    assert not first.errors
    np.testing.assert_array_equal(first.tensors[0], second.tensors[0])
    return first.tensors[0][0]


def error_of(observation):
    (observed,) = decode(ObservationDecoder((4, 1, 0)), [record(0, observation)])
    return observed.errors[0]


def png_observation(shape, *files, mapping=()):
    return unity.ObservationProto(
        shape=shape,
        dimension_properties=[1, 2, 2],
        compression_type=unity.PNG,
        compressed_data=b"".join(files),
        compressed_channel_mapping=mapping,
    )


def png_file(planes, **options):
    return bytes(imagecodecs.png_encode(np.round(planes * 255).astype(np.uint8).transpose(1, 2, 0).copy(), **options))


@pytest.mark.parametrize("shape", [(3, 64, 84), (3, 3, 3), (1, 5, 7), (6, 8, 9), (4, 6, 5)])
@pytest.mark.parametrize("package", ["1.0.8", "2.0.1", "3.0.0-exp.1", "4.0.0", "4.1.0"])
@pytest.mark.parametrize("write", [png_image, float_image])
@pytest.mark.parametrize("hello_seen", [True, False])
def test_every_package_gives_the_same_true_image(shape, package, write, hello_seen):
    image = picture(*shape)
    known = package if hello_seen else None
    # With no hello, the setting alone says that the data is interleaved.
    true_images = hello_seen or package != "4.1.0"
    np.testing.assert_allclose(decoded(write(image, package), known, true_images), image, atol=1e-7)


@pytest.mark.parametrize("package", ["3.0.0", "4.0.0"])
def test_uncompressed_images_of_the_defective_packages_are_read_as_the_trainer_read_them(package):
    image = picture(3, 4, 5)
    scrambled = image.transpose(1, 2, 0).reshape(3, 4, 5)
    np.testing.assert_array_equal(decoded(float_image(image, package), package), scrambled)


def test_a_white_png_is_exactly_one():
    assert (decoded(png_image(np.ones((6, 4, 4)))) == 1.0).all()


def test_grey_is_the_plain_mean():
    image = picture(3, 4, 5)
    np.testing.assert_allclose(decoded(png_observation((1, 4, 5), png_file(image)))[0], image.mean(0), atol=1e-6)


def test_a_png_with_alpha_has_four_channels():
    image = picture(4, 4, 5)
    np.testing.assert_allclose(decoded(png_observation((4, 4, 5), png_file(image))), image, atol=1e-7)
    np.testing.assert_allclose(decoded(png_observation((3, 4, 5), png_file(image))), image[:3], atol=1e-7)


@pytest.mark.parametrize(("channels", "stacks"), [(1, 2), (3, 4), (4, 2), (6, 3)])
def test_stacked_frames_follow_the_channel_mapping(channels, stacks):
    image = picture(channels * stacks, 5, 6)
    np.testing.assert_allclose(decoded(png_image(image, stacks=stacks)), image, atol=1e-6)


@pytest.mark.parametrize(("channels", "stacks", "blanks"), [(6, 2, 1), (6, 3, 2), (6, 3, 1), (4, 3, 2), (9, 2, 1)])
def test_blank_frames_of_one_png_each_are_zeros_before_the_real_frames(channels, stacks, blanks):
    real = picture(channels * (stacks - blanks), 5, 6)
    expected = np.concatenate([np.zeros((channels * blanks, 5, 6)), real])
    observation = png_image(expected, stacks=stacks)
    real_files = png_image(real, stacks=stacks - blanks).compressed_data
    observation.compressed_data = png_file(np.zeros((3, 5, 6))) * blanks + real_files
    np.testing.assert_allclose(decoded(observation), expected, atol=1e-6)


def test_a_signature_among_the_pixels_does_not_split_a_file():
    pixels = np.frombuffer(SIGNATURE * 3, np.uint8).reshape(1, 8, 3).transpose(2, 0, 1) / 255
    file = png_file(pixels, level=0, filter=imagecodecs.PNG.FILTER.NONE)
    assert file.count(SIGNATURE) > 1
    np.testing.assert_allclose(decoded(png_observation((6, 1, 8), file, file)), np.concatenate([pixels] * 2), atol=1e-7)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (png_observation((3, 4, 5), png_file(picture(3, 9, 9))), "(9, 9), where (4, 5)"),
        (png_observation((3, 4, 5), png_file(picture(3, 4, 5))[:-20]), "cut short"),
        (png_observation((3, 4, 5), b"GIF89a"), "not a PNG"),
        (png_observation((6, 4, 5), png_file(picture(3, 4, 5))), "hold 3 channels, where 6"),
        (png_observation((6, 4, 5), png_file(picture(3, 4, 5)), mapping=range(6)), "hold 3 channels, where 6"),
        (png_observation((2, 4, 5), png_file(picture(3, 4, 5)), mapping=[0, 0, 5]), "does not describe 2 channels"),
        (png_observation((20,), png_file(picture(3, 4, 5))), "compression type 1 does not apply"),
        (unity.ObservationProto(shape=[3], float_data={"data": [1, 2]}), "[3], but 2 floats came"),
        (unity.ObservationProto(shape=[-1]), "the shape [-1]"),
    ],
)
def test_an_unreadable_observation_names_its_cause(observation, message):
    assert message in error_of(observation)


def test_a_huge_declared_image_is_refused_before_any_memory_is_taken():
    with pytest.raises(LimitError, match="pixels in an image"):
        error_of(png_observation((3, 30_000, 30_000), png_file(picture(3, 4, 5))))
    with pytest.raises(LimitError, match="decoded floats"):
        error_of(png_observation((1024, 4096, 4096), png_file(picture(3, 4, 5))))


def test_vectors_are_joined_in_wire_order_around_other_sensors():
    decoder = ObservationDecoder((4, 1, 0))
    sensors = vector([1, 2], "z"), buffer([[3, 4], [5, 6]]), vector([], "empty"), vector([7], "a")
    for _ in range(2):
        (observed,) = decode(decoder, [record(0, *sensors), record(1, *sensors)])
        assert observed.vectors.tolist() == [[1, 2, 7]] * 2
        assert observed.tensors[0].tolist() == [[[3, 4], [5, 6]]] * 2


def test_agents_whose_sensors_add_up_to_the_usual_are_not_taken_for_usual():
    decoder = ObservationDecoder((4, 1, 0))
    decode(decoder, [record(0, [1], [2]), record(1, [3], [4])])
    three, one = decode(decoder, [record(0, [1], [2], [3]), record(1, [4])])
    assert (three.vectors.tolist(), one.vectors.tolist()) == ([[1, 2, 3]], [[4]])


def test_compression_can_change_between_steps():
    decoder, image = ObservationDecoder((4, 1, 0)), picture(3, 4, 5)
    for write in (float_image, float_image, png_image, float_image):
        (observed,) = decode(decoder, [record(0, write(image, "4.1.0"))])
        np.testing.assert_allclose(observed.tensors[0][0], image, atol=1e-7)


def test_a_plain_camera_is_read_by_columns_from_its_second_step(monkeypatch):
    decoder, image = ObservationDecoder((4, 1, 0)), picture(3, 4, 5)
    records = [record(agent, [agent], png_image(image)) for agent in range(2)]
    decode(decoder, records)
    monkeypatch.delattr("policy_broker.protocol.decoding.Observation")
    (observed,) = decode(decoder, records)
    assert observed.vectors.tolist() == [[0], [1]]
    np.testing.assert_allclose(observed.tensors, [[image, image]], atol=1e-7)


def test_two_cameras_of_one_size_keep_their_places_when_their_compression_is_swapped():
    decoder, left, right = ObservationDecoder((4, 1, 0)), picture(3, 4, 5), picture(3, 4, 5, seed=1)
    for sensors in (png_image(left), right), (left, png_image(right)):
        (observed,) = decode(decoder, [record(0, *sensors)])
        np.testing.assert_allclose(observed.tensors, [[left], [right]], atol=1e-7)


def test_a_camera_that_was_plain_is_still_read_by_what_it_declares():
    image = picture(3, 4, 5)
    mapped, unknown, cut = (png_image(image) for _ in range(3))
    mapped.compressed_channel_mapping[:] = 2, 1, 0
    unknown.compression_type = 2
    cut.compressed_data = cut.compressed_data[:-20]

    def after_a_plain_step(observation):
        decoder = ObservationDecoder((4, 1, 0))
        decode(decoder, [record(0, png_image(image))])
        return decode(decoder, [record(0, png_image(image)), record(1, observation)])[-1]

    np.testing.assert_allclose(after_a_plain_step(mapped).tensors[0], [image, image[::-1]], atol=1e-7)
    assert "compression type 2" in after_a_plain_step(unknown).errors[0]
    assert list(after_a_plain_step(cut).errors) == [1]


def test_a_stack_that_moves_on_a_frame_each_step_is_read_in_full():
    decoder, films = ObservationDecoder((4, 1, 0)), [picture(18, 5, 6, seed=agent) for agent in range(2)]
    for start in range(0, 12, 3):
        stacks = [film[start : start + 9] for film in films]
        (observed,) = decode(decoder, [record(agent, png_image(each, stacks=3)) for agent, each in enumerate(stacks)])
        np.testing.assert_allclose(observed.tensors[0], stacks, atol=1e-7)


def test_a_changed_byte_in_a_png_is_noticed():
    file = bytearray(png_file(picture(3, 4, 5), level=0))
    file[-30] ^= 1
    assert "corrupt" in error_of(png_observation((3, 4, 5), bytes(file)))
