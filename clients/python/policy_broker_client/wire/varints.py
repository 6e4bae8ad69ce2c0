"""Protobuf's numbers and field headers, for the few messages that are written or walked by hand for speed."""

from google.protobuf.message import DecodeError


def varint(value: int) -> bytes:
    return b"%c" % value if value < 0x80 else b"%c%b" % (value & 0x7F | 0x80, varint(value >> 7))


def field_head(number: int, size: int) -> bytes:
    """What precedes `size` bytes of a length-delimited field."""
    return varint(number << 3 | 2) + varint(size)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends. Raises IndexError if the data ends first."""
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError("a number is too long")
