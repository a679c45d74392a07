"""Write files so that, whenever the work stops, each is whole: the earlier one or the new one.

Only one file can be replaced in one step. For a model with a data file, that step is always the
model's. Data is written under a name that the model on disk does not use, and removed only when
that model no longer does.
"""

from __future__ import annotations

import errno
import itertools
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from modelkit.errors import StorageError
from modelkit.storage.files import PathLike, as_path, failing_as, is_stream
from modelkit.storage.load import data_locations

Chunks = Iterable[bytes | memoryview]

_STEM_BYTES = 240  # File systems take 255 bytes, and the names made here add up to 15.


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """A stream whose bytes become the file at `path` if the block ends without an error."""
    file = as_path(path)
    with failing_as(f"cannot write {file}"):
        if is_stream(file):
            with open(file, "ab") as stream:
                yield stream
            return
        file = file_to_replace(file)
        staged = file.with_name(f".{_stem(file)}.{os.urandom(4).hex()}.tmp")
        try:
            with _created(staged, _mode_of(file)) as stream:
                yield stream
            os.replace(staged, file)
        finally:
            staged.unlink(missing_ok=True)


def file_to_replace(file: Path, *, has_data: bool = False) -> Path:
    """A link is followed, unless that parts a model from its data, or leads into a cache."""
    if file.exists() and not file.is_file():
        raise StorageError("it is not a regular file")
    if not file.parent.exists():
        cause = f"{os.strerror(errno.ENOENT)}: the folder {file.parent} does not exist"
        raise FileNotFoundError(errno.ENOENT, cause)
    real = Path(os.path.realpath(file))
    # Hugging Face's cache names its blobs by their content, and shares them between projects.
    is_cached = "blobs" in (real.parent.name, real.parent.parent.name)
    if file.is_symlink() and (is_cached or (has_data and real.parent != file.parent.resolve())):
        return file
    if real.exists() and not os.access(real, os.W_OK):
        raise StorageError("it is read-only")
    return real


def own_data(path: Path) -> set[str]:
    """The data files that the model at `path` uses, and that a save there replaces or removes."""
    if not path.is_file() or not _named_for(path, os.listdir(path.parent)):
        return set()
    return _named_for(path, data_locations(path))


class Replacement:
    """One save to `path`. It owns the data files that the model there uses, and those it writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._staged = path.with_name(f".{_stem(path)}.tmp")
        # Lists the owned files while a save is under way, so the next can tidy up after a kill.
        self._journal = path.with_name(f".{_stem(path)}.saving")
        self._mode = _mode_of(path)
        self.in_use = own_data(path)
        self._owned = self.in_use | self._left_over()

    def data_names(self) -> Iterator[str]:
        """Names for the data, best first, without those of files that belong to something else."""
        stem = _stem(self._path)
        for number in itertools.count():
            name = f"{stem}.{number}.data" if number else f"{stem}.data"
            if name in self._owned or not os.path.lexists(self._path.with_name(name)):
                yield name

    def commit(self, model: Chunks, data_name: str = "", data: Chunks = ()) -> None:
        """Write the data, under a name that is not in use, and then swap the model in."""
        used = {data_name} - {""}
        self._owned |= used
        try:
            if self._owned:
                self._write(self._journal, [b"/".join(map(os.fsencode, sorted(self._owned)))])
            if data_name:
                self._write(self._path.with_name(data_name), data)
            self._write(self._staged, model)
            os.replace(self._staged, self._path)
        except BaseException:
            with suppress(OSError):  # An interrupt may come just after the swap, so look again.
                self._keep_only(own_data(self._path))
            raise
        with suppress(OSError):  # The model is saved. What cannot go now is still in the journal.
            self._keep_only(used)

    def _keep_only(self, in_use: set[str]) -> None:
        self.in_use = in_use
        self._staged.unlink(missing_ok=True)
        if self._owned - in_use:
            with _opened(self._path.parent) as folder:
                if folder is not None:
                    os.fsync(folder)  # The swap must reach the disk before the old data leaves it.
        for name in self._owned - in_use:
            self._path.with_name(name).unlink(missing_ok=True)
        self._journal.unlink(missing_ok=True)

    def _write(self, file: Path, chunks: Chunks) -> None:
        file.unlink(missing_ok=True)  # A loaded model may have mapped it, so never write into it.
        with _created(file, self._mode) as stream:
            stream.writelines(chunks)

    def _left_over(self) -> set[str]:
        if not self._journal.is_file():
            return set()
        return _named_for(self._path, os.fsdecode(self._journal.read_bytes()).split("/"))


@contextmanager
def replacing(path: Path) -> Iterator[Replacement]:
    """Start a save. Saves to one folder take turns, so that none tidies away another's files."""
    with _opened(path.parent) as folder:
        if sys.platform != "win32" and folder is not None:
            import fcntl

            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(folder, fcntl.LOCK_EX)
        yield Replacement(path)


@contextmanager
def _created(file: Path, mode: int | None) -> Iterator[BinaryIO]:
    """A new file, which has reached the disk when the block ends."""
    with open(file, "xb") as stream:
        if mode is not None:
            with suppress(PermissionError):  # Some file systems have no modes.
                file.chmod(mode)
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


@contextmanager
def _opened(folder: Path) -> Iterator[int | None]:
    """A descriptor for a folder, or None where it cannot be opened, as on Windows."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        yield None
        return
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _stem(path: Path) -> str:
    """How the names of a file's companions start. A model can only refer to one in UTF-8."""
    return os.fsencode(path.name)[:_STEM_BYTES].decode("utf-8", "ignore")


def _named_for(path: Path, names: Iterable[str]) -> set[str]:
    return set(filter(re.compile(re.escape(_stem(path)) + r"(\.\d+)?\.data").fullmatch, names))


def _mode_of(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) if path.exists() else None
