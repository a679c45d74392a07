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
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from modelkit.errors import StorageError
from modelkit.storage.files import PathLike, as_path, failing_as, is_hub_blob, is_stream
from modelkit.storage.load import data_locations

Chunks = Iterable[bytes | memoryview]

_STEM_BYTES = 240  # File systems take 255 bytes, and the names made here add up to 15.


@contextmanager
def writing(path: PathLike, like: Path | None = None) -> Iterator[BinaryIO]:
    """A stream whose bytes become the file at `path` if the block ends without an error.

    It has the owner and mode of the file that it replaces, or else of the file `like`.
    """
    file = as_path(path)
    with failing_as(f"cannot write {file}"):
        if is_stream(file):
            with open(file, "ab") as stream:
                yield stream
            return
        file = file_to_replace(file)
        staged = file.with_name(f".{_stem(file)}.{os.urandom(4).hex()}.tmp")
        try:
            with _created(staged, like if like and not file.exists() else file) as stream:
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
    is_cached = is_hub_blob(real)
    if file.is_symlink() and (is_cached or (has_data and real.parent != file.parent.resolve())):
        return file
    if real.exists() and not os.access(real, os.W_OK):
        raise StorageError("it is read-only")
    return real


def own_data(path: Path) -> set[str]:
    """The data files that a save to `path` replaces or removes: those that only its model uses."""
    if not path.is_file() or not _named_for(path, os.listdir(path.parent)):
        return set()
    return _unshared(path, _named_for(path, data_locations(path)))


def other_users(path: Path, names: set[str]) -> dict[str, Path]:
    """For each of these data files that a model beside `path` uses, one such model."""
    wanted = {os.path.realpath(path.parent / name): name for name in names}
    ours = {*wanted, *map(os.path.realpath, (path, *working_files(path)))}
    users: dict[str, Path] = {}
    for other in path.parent.iterdir() if wanted else ():
        if os.path.realpath(other) not in ours:
            used = (os.path.realpath(path.parent / name) for name in data_locations(other))
            users |= {wanted[real]: other for real in used if real in wanted}
    return users


class Replacement:
    """One save to `path`. It owns the data files of `own_data`, and those that it writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._staged, self._journal = working_files(path)
        self._owned = own_data(path) | _unshared(path, self._left_over())

    def data_names(self) -> Iterator[str]:
        """Names for the data, best first, without those of files that belong to something else."""
        stem = _stem(self._path)
        for number in itertools.count():
            name = f"{stem}.{number}.data" if number else f"{stem}.data"
            if name in self._owned or not os.path.lexists(self._path.with_name(name)):
                yield name

    def commit(self, model: Chunks, data_name: str = "", data: Chunks = (), like: str = "") -> None:
        """Write the data, under a name that is not in use, and then swap the model in.

        The data gets the owner and mode of the data file `like`, or else of the model.
        """
        used = _named_for(self._path, [data_name])
        self._owned |= used
        try:
            if self._owned:
                names = b"/".join(map(os.fsencode, sorted(self._owned)))
                self._write(self._journal, [names], self._path)
            if data_name:
                earlier = self._path.parent / like
                peer = earlier if earlier.is_file() else self._path
                self._write(self._path.parent / data_name, data, peer)
            self._write(self._path, model, self._path)
        except BaseException:
            with suppress(OSError):  # An interrupt may come just after the swap, so look again.
                self._keep_only(data_locations(self._path))
            raise
        with suppress(OSError):  # The model is saved. What cannot go now is still in the journal.
            self._keep_only(used)

    def _keep_only(self, in_use: set[str]) -> None:
        self._staged.unlink(missing_ok=True)
        if self._owned - in_use:
            with _opened(self._path.parent) as folder:
                if folder is not None:
                    os.fsync(folder)  # The swap must reach the disk before the old data leaves it.
        for name in self._owned - in_use:
            self._path.with_name(name).unlink(missing_ok=True)
        self._journal.unlink(missing_ok=True)

    def _write(self, file: Path, chunks: Chunks, peer: Path) -> None:
        self._staged.unlink(missing_ok=True)
        with _created(self._staged, peer) as stream:
            stream.writelines(chunks)
        os.replace(self._staged, file)  # A loaded model may have mapped the earlier one.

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
def _created(file: Path, peer: Path) -> Iterator[BinaryIO]:
    """A new file with the owner and mode of any `peer`. It is on the disk when the block ends."""
    status = peer.stat() if peer.exists() else None
    with open(file, "xb", opener=partial(os.open, mode=0o600 if status else 0o666)) as stream:
        if status and sys.platform != "win32":
            for user in (-1, status.st_uid):  # Only root may give a file away.
                with suppress(OSError):
                    os.chown(file, user, status.st_gid)
            with suppress(PermissionError):  # Some file systems have no modes.
                shutil.copystat(peer, file)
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


def _unshared(path: Path, names: set[str]) -> set[str]:
    return names - other_users(path, names).keys()


def working_files(path: Path) -> tuple[Path, Path]:
    """Where a save stages each file, and its journal.

    That lists the files that it owns, so that the next save can tidy up after a kill.
    """
    return path.with_name(f".{_stem(path)}.tmp"), path.with_name(f".{_stem(path)}.saving")
