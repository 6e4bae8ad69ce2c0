"""Compressed observations: PNG files back to back, decoded to the floats that `mlagents_envs` would give."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from imagecodecs import PngError, png_decode
from numpy.typing import NDArray

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_HEAD = struct.Struct(">I4s")
_CHUNK_OVERHEAD = 12  # length, type and checksum
_IMAGE_HEAD = struct.Struct(">16xIIBB")
_RGB = 2
_FULL = np.float32(255)


class BadImageError(ValueError):
    pass


def split_pngs(data: bytes, most: int) -> list[bytes]:
    """Returns up to `most` files. Only the chunk lengths tell where one ends: a signature may occur inside pixels."""
    files: list[bytes] = []
    end = 0
    while end < len(data) and len(files) < most:
        start, kind = end, b""
        if not data.startswith(SIGNATURE, start):
            raise BadImageError(f"image {len(files) + 1} is not a PNG")
        end += len(SIGNATURE)
        while kind != b"IEND":
            if end + _CHUNK_OVERHEAD > len(data):
                raise BadImageError(f"PNG {len(files) + 1} is cut short")
            length, kind = _CHUNK_HEAD.unpack_from(data, end)
            if not kind.isalpha():
                raise BadImageError(f"PNG {len(files) + 1} is corrupt")
            end += _CHUNK_OVERHEAD + length
        files.append(data[start:end])
    return files


def png_size(data: bytes) -> tuple[int, int] | None:
    """The height and width of the first file."""
    if len(data) < _IMAGE_HEAD.size:
        return None
    width, height, _, _ = _IMAGE_HEAD.unpack_from(data)
    return height, width


def decode_pngs(data: bytes, mapping: Sequence[int], out: NDArray[np.float32]) -> None:
    """Fills `out`, which is [channels, height, width]."""
    channels, height, width = out.shape
    sources = _sources(tuple(mapping), channels)
    wanted = (len(mapping) or channels + 2) // 3
    files = split_pngs(data, wanted + 1)
    if len(files) < wanted:
        files_or_blanks = _pad_blank_frames(files, tuple(mapping), wanted, (height, width))
    elif len(files) > wanted and mapping:
        raise BadImageError(f"the channel mapping describes {wanted} PNGs and more came")
    else:
        files_or_blanks = list(files[:wanted])
    planes = np.empty((3 * wanted, height, width), np.uint8)
    for index, file in enumerate(files_or_blanks):
        planes[3 * index : 3 * index + 3] = _decode_rgb(file, (height, width)).transpose(2, 0, 1) if file else 0
    if sources is None:
        np.divide(planes[:channels], _FULL, out=out)
        return
    for channel, members in enumerate(sources):
        np.divide(planes[members].sum(axis=0, dtype=np.float32), _FULL * len(members), out=out[channel])


@lru_cache(maxsize=64)
def _sources(mapping: tuple[int, ...], channels: int) -> list[list[int]] | None:
    """The PNG planes that are averaged into each channel, or None if the first planes are the channels."""
    if not mapping:
        return [[0, 1, 2]] if channels == 1 else None
    # A frame of one channel takes a whole PNG, so a channel never has more than three planes to itself.
    if len(mapping) % 3 or len(mapping) > 3 * channels or set(mapping) - {-1} != set(range(channels)):
        raise BadImageError(f"the channel mapping {list(mapping[:48])} does not describe {channels} channels")
    sources: list[list[int]] = [[] for _ in range(channels)]
    for plane, channel in enumerate(mapping):
        if channel >= 0:
            sources[channel].append(plane)
    return None if all(members == [channel] for channel, members in enumerate(sources)) else sources


def _decode_rgb(file: bytes, size: tuple[int, int]) -> NDArray[np.uint8]:
    # Checked first, so that a small file cannot unpack into a huge image.
    if (found := png_size(file)) != size:
        raise BadImageError(f"a PNG's height and width are {found}, and its observation declares {size}")
    _, _, depth, color = _IMAGE_HEAD.unpack_from(file)
    if (depth, color) != (8, _RGB):
        raise BadImageError(f"a PNG has bit depth {depth} and colour type {color}, where ML-Agents sends 8-bit RGB")
    try:
        pixels: NDArray[np.uint8] = png_decode(file)
    except (PngError, ValueError) as error:
        raise BadImageError(f"a PNG is corrupt: {error}") from error
    return pixels[..., :3]  # a transparent colour adds a fourth plane


def _pad_blank_frames(files: list[bytes], mapping: tuple[int, ...], wanted: int, size: tuple[int, int]) -> list[bytes]:
    """Early in an episode a stacked sensor sends one black PNG for each blank frame, however many a real frame takes.

    The message does not say how many frames there are, but whichever count fits gives the same result:
    the blanks come first, so the real files belong at the end.
    """
    missing = wanted - len(files)
    for per_frame in range(2, wanted // 2 + 1) if mapping else ():
        blanks, remainder = divmod(missing, per_frame - 1)
        if wanted % per_frame or remainder or blanks * per_frame > wanted:
            continue
        if not any(_decode_rgb(file, size).any() for file in files[:blanks]):
            return [b""] * missing + files
    raise BadImageError(f"the observation needs {wanted} PNGs and {len(files)} came")
