"""Arrays that keep their values: private copies, and maps of files whose change is noticed."""

from __future__ import annotations

import mmap
import os
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np

from modelkit.errors import StorageError, printable
from modelkit.protos.elements import Array

MAP_ABOVE = 2**20
"""A file of no more bytes than this is read into memory, where nothing can change it."""

_TICK = 0.02  # Longer than a step of the clock that Linux stamps files with.


class MappedFile:
    """The file behind a memory map, and its status when the map was first relied on."""

    def __init__(self, stream: BinaryIO) -> None:
        self._path, self._descriptor = os.path.abspath(stream.name), os.dup(stream.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        # A second write within one tick would leave the times as they are.
        if 0 <= (age := time.time() - self._status.st_ctime) < _TICK:
            time.sleep(_TICK - age)

    def has_changed(self) -> bool:
        old, new = self._status, os.fstat(self._descriptor)
        if (old.st_size, old.st_mtime_ns) != (new.st_size, new.st_mtime_ns):
            return True
        if old.st_ctime_ns == new.st_ctime_ns:
            return False
        # `cp -p` sets the time of a write back. Only a new name, mode or owner is as innocent.
        if _metadata(old) == _metadata(new) and self._is_at_its_path(new):
            return True
        self._status = new
        return False

    def require_unchanged(self) -> None:
        if self.has_changed():
            raise StorageError(
                f"{printable(self._path)} has changed since weights were mapped from it; "
                "load them again"
            )

    def _is_at_its_path(self, status: os.stat_result) -> bool:
        return os.path.exists(self._path) and os.path.samestat(status, os.stat(self._path))


_FILES: weakref.WeakKeyDictionary[Any, MappedFile] = weakref.WeakKeyDictionary()


class _Private(np.ndarray[Any, Any]):
    """The owner of a copy. Only read-only buffers of it are given out."""


def map_file(stream: BinaryIO) -> Array:
    """A file's bytes as read-only uint8, which `mapped_files` traces back to it."""
    memory = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    _FILES[memory] = MappedFile(stream)
    return np.frombuffer(memory, np.uint8)


def mapped_files(arrays: Iterable[Array]) -> set[MappedFile]:
    owners = (_memory_chain(array)[-1] for array in arrays) if _FILES else ()
    return {_FILES[owner] for owner in owners if isinstance(owner, mmap.mmap) and owner in _FILES}


def require_unchanged(arrays: Iterable[Array]) -> None:
    for file in mapped_files(arrays):
        file.require_unchanged()


def unchanging(array: Array) -> Array:
    """An array with these values that cannot change unnoticed: this one, or else a copy."""
    chain = _memory_chain(array)
    # An unpickled array may be a writeable view of `bytes`.
    is_frozen = not any(part.flags.writeable for part in chain if isinstance(part, np.ndarray))
    if is_frozen and (isinstance(chain[-1], bytes | _Private) or _is_watched(chain)):
        return array
    return _private_copy(array)


def detached(array: Array) -> Array:
    """A read-only array to give to a user. A change to a mapped file could not be refused there."""
    array = _private_copy(array) if mapped_files([array]) else array.view()
    array.flags.writeable = False
    return array


def _private_copy(array: Array) -> Array:
    # Of an axis that is broadcast, one row is enough.
    distinct = array[(*(slice(None if step else 1) for step in array.strides), ...)]
    copy = _Private(distinct.shape, array.dtype)
    copy[...] = distinct
    copy.flags.writeable = False
    # Behind a read-only buffer, no view of the copy can be made writeable again.
    sealed = np.frombuffer(copy.reshape(-1).view(np.uint8).data, array.dtype)
    return np.broadcast_to(sealed.reshape(copy.shape), array.shape)


def _is_watched(chain: list[Any]) -> bool:
    """Whether the memory is a read-only map of a known file. A large `np.memmap` makes it known."""
    memory = chain[-1]
    if not isinstance(memory, mmap.mmap) or not memoryview(memory).readonly:
        return False
    path = next((part.filename for part in chain if isinstance(part, np.memmap)), None)
    if path and memory not in _FILES and len(memory) > MAP_ABOVE:
        with suppress(OSError), open(path, "rb") as stream:
            if _inode_of(memory) == os.fstat(stream.fileno()).st_ino:  # The path may be reused.
                _FILES[memory] = MappedFile(stream)
    return memory in _FILES and not _FILES[memory].has_changed()


def _inode_of(memory: mmap.mmap) -> int | None:
    """Only Linux tells which file a map is of."""
    address = np.frombuffer(memory, np.uint8).ctypes.data
    with open("/proc/self/maps", "rb") as maps:
        for span, _, _, _, inode, *_ in map(bytes.split, maps):
            start, end = (int(part, 16) for part in span.split(b"-"))
            if start <= address < end:
                return int(inode)
    return None


def _metadata(status: os.stat_result) -> tuple[int, ...]:
    return status.st_nlink, status.st_mode, status.st_uid, status.st_gid


def _memory_chain(array: Array) -> list[Any]:
    """An array, what it is a view of, and so on to the owner of the memory."""
    chain: list[Any] = [array]
    # NumPy's stride tricks put a plain object with a `base` between two arrays.
    while (base := getattr(chain[-1], "base", getattr(chain[-1], "obj", None))) is not None:
        chain.append(base)
    return chain
