"""Replace a model and its data so that, whenever the work stops, the model on disk loads.

Only one file can be replaced in one step, and that step is always the model's. Data is written
under a name that the model on disk does not use, and removed only when that model no longer does.
"""

from __future__ import annotations

import itertools
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modelkit.errors import ModelkitError
from modelkit.storage.load import external_tensors, read_proto, reference_of

Chunks = Iterable[bytes | memoryview]


class Replacement:
    """One save to `path`. It owns the data files that the model there uses, and those it writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._staged = path.with_name(f".{path.name[:200]}.tmp")
        # Lists the owned files while a save is under way, so the next can tidy up after a kill.
        self._journal = path.with_name(f".{path.name[:200]}.saving")
        self._mode = _mode_of(path)
        self.in_use = self._data_in_use()
        self._owned = self.in_use | self._left_over()

    def data_names(self) -> Iterator[str]:
        """Names for the data, best first, without those of files that belong to something else."""
        for number in itertools.count():
            name = f"{self._path.name}.{number}.data" if number else f"{self._path.name}.data"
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
                self._keep_only(self._data_in_use())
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
        with open(file, "xb") as stream:
            if self._mode is not None:
                with suppress(PermissionError):  # Some file systems have no modes.
                    file.chmod(self._mode)
            for chunk in chunks:
                stream.write(chunk)
            stream.flush()
            os.fsync(stream.fileno())

    def _data_in_use(self) -> set[str]:
        if not self._path.exists() or not self._named_for_model(os.listdir(self._path.parent)):
            return set()
        try:
            model, _ = read_proto(self._path)
        except ModelkitError:
            return set()
        locations = (reference_of(tensor)["location"] for tensor in external_tensors(model))
        return self._named_for_model(os.path.normpath(os.fsdecode(name)) for name in locations)

    def _left_over(self) -> set[str]:
        if not self._journal.is_file():
            return set()
        return self._named_for_model(os.fsdecode(self._journal.read_bytes()).split("/"))

    def _named_for_model(self, names: Iterable[str]) -> set[str]:
        pattern = re.compile(re.escape(self._path.name) + r"(\.\d+)?\.data")
        return set(filter(pattern.fullmatch, names))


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


def _mode_of(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) if path.exists() else None
