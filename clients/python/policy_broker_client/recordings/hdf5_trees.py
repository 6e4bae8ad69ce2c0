"""Writes very many small trees of arrays into one HDF5 file.

The cost lies in the number of HDF5 objects, not in their bytes. So this uses h5py's low-level calls, and a small
array or group that equals a recent one becomes a hard link to it, which readers cannot tell from a copy.
"""

import os
import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5g, h5p, h5s, h5t
from numpy.typing import NDArray

Tree = Mapping[str, "NDArray[Any] | Tree"]

_MAX_SHARED_BYTES = 4096
_MAX_REMEMBERED = 4096
_IMAGES_RANK = 4


@contextmanager
def tree_writer(path: Path) -> Iterator["TreeWriter"]:
    """Raises OSError for any failure of the disk, which h5py reports under several types."""
    try:
        with closing(TreeWriter(path)) as writer:
            yield writer
    except (RuntimeError, ValueError, KeyError) as error:
        if number := re.search(r"errno = (\d+)", str(error)):
            raise OSError(int(number[1]), str(error)) from error
        raise


class TreeWriter:
    def __init__(self, path: Path) -> None:
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_libver_bounds(h5f.LIBVER_V18, h5f.LIBVER_V110)
        access.set_fclose_degree(h5f.CLOSE_STRONG)
        # With these buffers, a full disk fails a write while its array is being closed, and HDF5 then crashes.
        access.set_sieve_buf_size(0)
        access.set_cache(0, 0, 0, 0)
        self._file = h5py.File(h5f.create(os.fsencode(path), h5f.ACC_EXCL, fapl=access))
        # The path in the file of each recent array or group, by its contents.
        self._recent: dict[Hashable, bytes] = {}
        self._root = self._file["/"].id
        self._dataset_options = h5p.create(h5p.DATASET_CREATE)
        self._dataset_options.set_obj_track_times(False)

    def add(self, name: str, tree: Tree, attributes: Mapping[str, int]) -> None:
        if len(self._recent) > _MAX_REMEMBERED:
            self._recent.clear()
        group = h5g.create(self._root, name.encode())
        for key, value in attributes.items():
            number = h5a.create(group, key.encode(), h5t.STD_I64LE, _space(()))
            number.write(np.array(value, np.int64), h5t.NATIVE_INT64)
        self._fill(group, name.encode(), tree)

    def close(self) -> None:
        self._file.close()

    def _fill(self, group: Any, path: bytes, tree: Tree) -> None:
        for key, value in tree.items():
            name, contents = key.encode(), _contents(value)
            if twin := self._recent.get(contents):
                group.links.create_hard(name, self._root, twin)
                continue
            if isinstance(value, np.ndarray):
                self._write(group, name, value)
            else:
                self._fill(h5g.create(group, name), path + b"/" + name, value)
            if contents:
                self._recent[contents] = path + b"/" + name

    def _write(self, group: Any, name: bytes, array: NDArray[Any]) -> None:
        if array.ndim == _IMAGES_RANK and array.size:
            h5py.Group(group).create_dataset(name, data=array, chunks=True, compression="gzip", compression_opts=1)
            return
        if array.dtype.hasobject:
            array = np.array([text.encode() for text in array.tolist()])
        kind = _type(array.dtype)
        dataset = h5d.create(group, name, kind, _space(array.shape), self._dataset_options)
        dataset.write(h5s.ALL, h5s.ALL, np.ascontiguousarray(array), kind)


def _contents(value: "NDArray[Any] | Tree") -> Hashable:
    """None if it is too large to be worth remembering."""
    if not isinstance(value, np.ndarray):
        members = tuple(map(_contents, value.values()))
        return None if None in members else (tuple(value), members)
    if value.nbytes > _MAX_SHARED_BYTES:
        return None
    return value.dtype, value.shape, tuple(value.tolist()) if value.dtype.hasobject else value.tobytes()


@lru_cache(maxsize=1024)
def _space(shape: tuple[int, ...]) -> Any:
    return h5s.create_simple(shape)


@lru_cache(maxsize=64)
def _type(dtype: np.dtype[Any]) -> Any:
    return h5t.py_create(dtype)
