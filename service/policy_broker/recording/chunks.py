"""A step as the serving thread hands it over, in plain bytes, and many of them as one Arrow batch.

Everything that can wait is done for a whole batch at once. A *row* is a record; a *place* is one that is not done.
"""

import math
import struct
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from policy_broker_client import tensor_names as names
from policy_broker_client.recordings.format import MODEL, Kind

pack_head = struct.Struct("<6q").pack
_HEAD = np.dtype([(name, "<i8") for name in ("track", "step", "time", "player", "team", "rows")])
pack_record = struct.Struct("<ifif??").pack
_RECORD = np.dtype(
    [
        ("agent", "<i4"),
        ("reward", "<f4"),
        ("group_id", "<i4"),
        ("group_reward", "<f4"),
        ("done", "?"),
        ("max_step_reached", "?"),
    ]
)


class Chunk(NamedTuple):
    head: bytes
    # By row.
    records: bytes
    after_gap: bytes
    # As on the wire: non-zero forbids.
    masks: bytes
    vectors: bytes
    # For each sensor of a higher rank: the floats of all rows, or each row's compressed message.
    tensors: Sequence[bytes | list[bytes]]
    # By place. The model of an idle action is "".
    models: Sequence[str]
    continuous: bytes
    discrete: bytes
    # One for each of `Kind.extras`.
    extras: Sequence[bytes]


class Chunks:
    """Keeps only the fields, end to end. Thousands of waiting tuples would keep the garbage collector busy."""

    def __init__(self) -> None:
        self._fields: list[Any] = []
        self.append: Callable[[Chunk], None] = self._fields.extend

    def __len__(self) -> int:
        return len(self._fields) // len(Chunk._fields)

    def by_field(self) -> list[list[Any]]:
        stride = len(Chunk._fields)
        return [self._fields[start::stride] for start in range(stride)]


def as_batch(kind: Kind, schema: pa.Schema, chunks: Chunks) -> pa.RecordBatch:
    if not chunks:
        return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
    heads, packed, after_gap, masks, vectors, tensors, models, continuous, discrete, extras = chunks.by_field()
    head, records = _joined(heads, _HEAD), _joined(packed, _RECORD)
    count, live = len(records), np.flatnonzero(~records["done"])

    def by_row(values: NDArray[Any], width: int, filler: float = 0) -> NDArray[Any]:
        rows = np.full((count, width), filler, values.dtype)
        if width:  # whole rows as single items, which numpy moves several times faster
            item = f"V{width * values.itemsize}"
            rows.view(item)[live, 0] = values.view(item)
        return rows

    columns: dict[str, Any] = {name: records[name] for name in _RECORD.names or ()}
    columns |= {name: head[name].repeat(head["rows"]) for name in _HEAD.names or () if name != "rows"}
    columns["after_gap"] = _joined(after_gap, np.bool_)
    columns[names.ACTION_MASKS] = _joined(masks, np.uint8) == 0
    columns[names.CONTINUOUS_ACTIONS] = by_row(_joined(continuous, np.float32), kind.continuous)
    columns[names.DISCRETE_ACTIONS] = by_row(_joined(discrete, np.int64).astype(np.int32), len(kind.branches))
    for index, (name, shape) in enumerate(kind.extras.items()):
        columns[name] = by_row(_joined([each[index] for each in extras], np.float32), math.prod(shape), np.nan)
    columns |= _sensor_columns(kind, _joined(vectors, np.float32).reshape(count, -1), tensors)

    model_names, codes = _numbered(models)
    codes = by_row(codes, 1).ravel()
    columns["idle"] = (codes == 0) & ~records["done"]
    dictionary = _binary_array([name.encode() for name in model_names], pa.string(), np.int32)
    columns[MODEL] = pa.DictionaryArray.from_arrays(_array(codes, pa.int32()), dictionary)
    return pa.RecordBatch.from_arrays([_array(columns[field.name], field.type) for field in schema], schema=schema)


def _sensor_columns(kind: Kind, vectors: NDArray[np.float32], tensors: Sequence[Sequence[Any]]) -> dict[str, Any]:
    columns = {}
    by_sensor = ([each[position] for each in tensors] for position in range(len(tensors[0])))
    for index, (shape, png) in enumerate(zip(kind.sensors, kind.png, strict=True)):
        name = names.observation(index)
        if len(shape) == 1:
            columns[name], vectors = vectors[:, : shape[0]], vectors[:, shape[0] :]
        elif png:
            columns[name] = _binary_array(list(chain.from_iterable(next(by_sensor))), pa.large_binary(), np.int64)
        else:
            columns[name] = _joined(next(by_sensor), np.float32)
    return columns


def _numbered(models: Sequence[Sequence[str]]) -> tuple[list[str], NDArray[np.int32]]:
    """The distinct names, with "" first, and each place's index among them."""
    places = list(chain.from_iterable(models))
    if places and places[0] and places.count(places[0]) == len(places):
        return ["", places[0]], np.ones(len(places), np.int32)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(["", *places]))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, places), np.int32, len(places))


def _joined(parts: Sequence[bytes], dtype: Any) -> NDArray[Any]:
    return np.frombuffer(b"".join(parts), dtype)


# These build arrays from buffers because `pa.array` imports pandas wherever that is installed.
def _array(values: Any, arrow_type: pa.DataType) -> pa.Array:
    if isinstance(values, pa.Array):
        return values
    if pa.types.is_fixed_size_list(arrow_type):
        return pa.FixedSizeListArray.from_arrays(_array(values, arrow_type.value_type), type=arrow_type)
    data = np.packbits(values, bitorder="little") if pa.types.is_boolean(arrow_type) else np.ascontiguousarray(values)
    return pa.Array.from_buffers(arrow_type, values.size, [None, pa.py_buffer(data)])


def _binary_array(items: list[bytes], arrow_type: pa.DataType, offset_type: type[np.integer]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, items)], dtype=offset_type)
    return pa.Array.from_buffers(arrow_type, len(items), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(items))])
