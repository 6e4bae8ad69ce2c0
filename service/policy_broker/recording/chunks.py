"""A step as the serving thread hands it over, in plain bytes, and many of them as one Arrow batch.

Whatever can wait is done for the whole batch, which costs a fraction of doing it between two replies.
"""

import math
import struct
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from policy_broker_client import tensor_names as names
from policy_broker_client.recordings.format import MODEL, Kind

pack_track = struct.Struct("<3q").pack
_TRACK = np.dtype([("track", "<i8"), ("player", "<i8"), ("team", "<i8")])
pack_record = struct.Struct("<ifif??").pack
# The same record, with zeros after the id and the reward.
pack_plain_record = struct.Struct("<if10x").pack
_RECORD_FIELDS = "agent", "reward", "group_id", "group_reward", "done", "max_step_reached"
_RECORD = np.dtype({"names": _RECORD_FIELDS, "formats": ("<i4", "<f4", "<i4", "<f4", "?", "?")})

# A plain tuple, since a named one is slow to build.
Chunk = tuple[
    bytes,  # the track
    int,  # the step's number
    int,  # the time, in nanoseconds
    bytes,  # by row: the record,
    bytes,  # `after_gap`, or nothing if no row is,
    bytes,  # the mask, as on the wire,
    bytes,  # the rank-1 sensors,
    Sequence[bytes | list[bytes]],  # and for each other sensor, the floats or the compressed messages
    Sequence[str],  # by action index: the model, or "" if idle,
    bytes,  # the continuous actions,
    bytes,  # the discrete actions,
    Sequence[bytes],  # and each of `Kind.extras`, or none of them
]


def as_batch(kind: Kind, schema: pa.Schema, chunks: Sequence[Chunk]) -> pa.RecordBatch:
    if not chunks:
        return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
    fields = list(chain.from_iterable(chunks))
    by_field: list[Any] = [fields[start :: len(chunks[0])] for start in range(len(chunks[0]))]
    tracks, steps, times, packed, after_gap, masks, vectors, tensors, models, continuous, discrete, extras = by_field
    track, records, rows = _joined(tracks, _TRACK), _joined(packed, _RECORD), _lengths(packed) // _RECORD.itemsize
    live = ~records["done"]

    columns: dict[str, Any] = {name: records[name] for name in _RECORD_FIELDS}
    columns |= {name: track[name].repeat(rows) for name in _TRACK.names or ()}
    columns["step"] = np.array(steps, np.int64).repeat(rows)
    columns["time"] = (np.array(times, np.int64) // 1000).repeat(rows)
    columns["after_gap"] = _spread(_joined(after_gap, np.bool_), (_lengths(after_gap) > 0).repeat(rows), 1)
    columns[names.ACTION_MASKS] = _joined(masks, np.uint8) == 0
    columns |= _sensor_columns(kind, _joined(vectors, np.float32).reshape(len(records), -1), tensors)
    columns[names.CONTINUOUS_ACTIONS] = _spread(_joined(continuous, np.float32), live, kind.continuous)
    columns[names.DISCRETE_ACTIONS] = _spread(_joined(discrete, np.int64).astype(np.int32), live, len(kind.branches))
    has_extras = live & (_lengths(extras) > 0).repeat(rows)
    for index, (name, shape) in enumerate(kind.extras.items()):
        values = _joined([each[index] for each in filter(None, extras)], np.float32)
        columns[name] = _spread(values, has_extras, math.prod(shape), np.nan)

    model_names, codes = _numbered(list(chain.from_iterable(models)))
    codes = _spread(codes, live, 1).ravel()
    columns["idle"] = (codes == 0) & live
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


def _spread(values: NDArray[Any], where: NDArray[np.bool_], width: int, filler: float = 0) -> NDArray[Any]:
    rows = np.full((len(where), width), filler, values.dtype)
    if width:  # whole rows as single items, which numpy moves several times faster
        item = f"V{width * values.itemsize}"
        rows.view(item)[:, 0][where] = values.view(item)
    return rows


def _numbered(models: list[str]) -> tuple[list[str], NDArray[np.int32]]:
    """The distinct names, with "" first, and each action's index among them."""
    if models and models[0] and models.count(models[0]) == len(models):
        return ["", models[0]], np.ones(len(models), np.int32)
    numbers = {name: number for number, name in enumerate(dict.fromkeys(["", *models]))}
    return list(numbers), np.fromiter(map(numbers.__getitem__, models), np.int32, len(models))


def _joined(parts: Sequence[bytes], dtype: Any) -> NDArray[Any]:
    return np.frombuffer(b"".join(parts), dtype)


def _lengths(parts: Sequence[Sequence[Any]]) -> NDArray[np.intp]:
    return np.fromiter(map(len, parts), np.intp, len(parts))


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
