"""Compressed observations: PNG files back to back, decoded to the floats that `mlagents_envs` would give."""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from kornia_rs import io as image_io
from numpy.typing import NDArray

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEAD = struct.Struct(">I4s")
_CHUNK_OVERHEAD = 12  # length, type and checksum
# A file may have a few chunks of any size. Past those it must average this much; encoders write 8 KiB or more.
_SMALL_CHUNKS = 16
_BYTES_PER_CHUNK = 256
_IMAGE_HEAD = struct.Struct(">16xIIBB")
_COLOR_TYPE = slice(25, 26)
_COLOR_TYPES = {2: "rgb", 6: "rgba"}
# A frame of one channel takes a whole PNG, and none is more wasteful than that.
MOST_PLANES_PER_CHANNEL = 4
_FULL = np.float32(255)

Planes = NDArray[np.uint8]
Frames = Mapping[bytes, Planes]
_NO_FRAMES: Frames = {}


class BadImageError(ValueError):
    pass


def split_pngs(data: bytes, most: int) -> list[bytes]:
    """Returns up to `most` files. Only the chunk lengths tell where one ends: a signature may occur inside pixels."""
    files: list[bytes] = []
    end = 0
    while end < len(data) and len(files) < most:
        start, kind, chunks = end, b"", 0
        if not data.startswith(SIGNATURE, start):
            raise BadImageError(f"image {len(files) + 1} is not a PNG")
        pieces, kept_from = [], start
        end += len(SIGNATURE)
        while kind != b"IEND":
            if end + _CHUNK_OVERHEAD > len(data):
                raise BadImageError(f"PNG {len(files) + 1} is cut short")
            length, kind = _CHUNK_HEAD.unpack_from(data, end)
            if not kind.isalpha():
                raise BadImageError(f"PNG {len(files) + 1} is corrupt")
            if kind == b"iCCP":  # a colour profile changes no pixel, yet the decoder would inflate up to 64 MiB of it
                pieces.append(data[kept_from:end])
                kept_from = end + _CHUNK_OVERHEAD + length
            end += _CHUNK_OVERHEAD + length
            chunks += 1
            if chunks > _SMALL_CHUNKS and (chunks - _SMALL_CHUNKS) * _BYTES_PER_CHUNK > end - start:
                raise BadImageError(f"the chunks of PNG {len(files) + 1} average under {_BYTES_PER_CHUNK} bytes")
        files.append(b"".join([*pieces, data[kept_from:end]]))
    return files


def png_size(data: bytes) -> tuple[int, int] | None:
    """The height and width of the first file."""
    if len(data) < _IMAGE_HEAD.size:
        return None
    width, height, _, _ = _IMAGE_HEAD.unpack_from(data)
    return height, width


def decode_pngs(data: bytes, mapping: Sequence[int], out: NDArray[np.float32], known: Frames = _NO_FRAMES) -> Frames:
    """Fills `out`, which is [channels, height, width].

    Returns the decoded files. A stacked sensor sends all but the oldest again, so pass them back as `known`.
    """
    channels, size = len(out), (out.shape[1], out.shape[2])
    sources = _sources(tuple(mapping), channels)
    # With a mapping, one file too many is read so as to notice it. Without one, the rest is padding.
    files = split_pngs(data, len(mapping) // 3 + 1 if mapping else (channels + 2) // 3)
    frames = {file: known[file] if file in known else _decode(file, size).transpose(2, 0, 1).copy() for file in files}
    images = [frames[file] for file in files]
    found, wanted = sum(map(len, images)), len(mapping) or channels
    if mapping and found < wanted:
        images = _with_blank_frames(images, wanted)
    elif found < wanted or (mapping and found > wanted):
        raise BadImageError(f"its PNGs hold {found} channels, where {wanted} were expected")
    if channels == 1 and not mapping:
        sources = [list(range(found))]
    if sources is None:
        for image in images:
            np.divide(image[: len(out)], _FULL, out=out[: len(image)])
            out = out[len(image) :]
        return frames
    planes = np.concatenate(images)
    for channel, members in enumerate(sources):
        np.divide(planes[members].sum(axis=0, dtype=np.float32), _FULL * len(members), out=out[channel])
    return frames


def decode_unmapped(observations: Sequence[bytes], out: NDArray[np.float32]) -> None:
    """Fills `out`, which is [observations, channels, height, width], from a sensor that has no channel mapping."""
    size = out.shape[2], out.shape[3]
    if out.shape[1] in (1, 3) and {data[_COLOR_TYPE] for data in observations} == {b"\2"}:  # a camera: one division
        pixels = np.array([_decode(split_pngs(data, 1)[0], size) for data in observations]).transpose(0, 3, 1, 2)
        if out.shape[1] == 3:
            np.divide(pixels, _FULL, out=out)
        else:
            np.divide(np.add(pixels[:, 0], pixels[:, 1], dtype=np.uint16) + pixels[:, 2], 3 * _FULL, out=out[:, 0])
    else:
        for data, image in zip(observations, out, strict=True):
            decode_pngs(data, (), image)


@lru_cache(maxsize=64)
def _sources(mapping: tuple[int, ...], channels: int) -> list[list[int]] | None:
    """The PNG planes that are averaged into each channel, or None if the first planes are the channels."""
    if not mapping:
        return None
    if len(mapping) > MOST_PLANES_PER_CHANNEL * channels or set(mapping) - {-1} != set(range(channels)):
        raise BadImageError(f"the channel mapping {list(mapping[:48])} does not describe {channels} channels")
    sources: list[list[int]] = [[] for _ in range(channels)]
    for plane, channel in enumerate(mapping):
        if channel >= 0:
            sources[channel].append(plane)
    return None if all(members == [channel] for channel, members in enumerate(sources)) else sources


def _decode(file: bytes, size: tuple[int, int]) -> NDArray[np.uint8]:
    """[height, width, 3 or 4]"""
    # Checked first, so that a small file cannot unpack into a huge image.
    width, height, depth, color = _IMAGE_HEAD.unpack_from(file.ljust(_IMAGE_HEAD.size, b"\0"))
    if (height, width) != size:
        raise BadImageError(f"a PNG's height and width are {height, width}, where {size} were expected")
    if depth != 8 or color not in _COLOR_TYPES:
        raise BadImageError(f"a PNG has bit depth {depth} and colour type {color}, where 8-bit RGB was expected")
    try:
        pixels: NDArray[np.uint8] = image_io.decode_image_png_u8(file, size, _COLOR_TYPES[color])
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library has no class of its own, and a Rust panic is no Exception
        raise BadImageError(f"a PNG is corrupt: {error}") from error
    return pixels


def _with_blank_frames(images: list[Planes], planes: int) -> list[Planes]:
    """Early in an episode a stacked sensor sends one black PNG for each blank frame, however many a real frame takes.

    The message does not say how many frames there are, but whichever count fits gives the same result:
    the blanks come first, so the real files belong at the end.
    """
    files = planes // 3
    missing = files - len(images)
    leading_blanks = next((index for index, image in enumerate(images) if image.any()), len(images))
    if leading_blanks and planes % 3 == 0 and all(len(image) == 3 for image in images):
        for per_frame in range(2, files // 2 + 1):
            blanks, remainder = divmod(missing, per_frame - 1)
            if files % per_frame == 0 and remainder == 0 and blanks <= leading_blanks:
                return [images[0]] * missing + images
    raise BadImageError(f"its PNGs hold {sum(map(len, images))} channels, where {planes} were expected")
