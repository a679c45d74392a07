"""The child process that onnxruntime runs in, so that its crash or hang is only an error."""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelkit.errors import RunError
from modelkit.processes import Child, describe_ending
from modelkit.protos.elements import DTYPES, ELEMENT_NAMES, bit_width, is_numpy_own

FOREIGN = {code for code, dtype in DTYPES.items() if not is_numpy_own(dtype)}
"""The element types that onnxruntime does not pass as arrays."""


class PeerError(RunError):
    """A peer cannot load or run a model."""


class PeerCrashError(PeerError):
    """A peer's process died."""


class PeerTimeoutError(PeerError):
    """A peer did not answer in time."""


class Process:
    """A running `worker.py`. It serves one request at a time, from any thread."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # -P keeps this folder, whose modules have common names, off the path.
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        pipe = subprocess.PIPE
        self._child: Any = Child(command, stdin=pipe, stdout=pipe, stderr=self._log)
        self._owner = os.getpid()
        self._turn = threading.Lock()
        self._unwanted: list[int] = []
        atexit.register(self.stop)
        self._send((sys.path, {f"tensor({ELEMENT_NAMES[c]})": bit_width(c) for c in FOREIGN}))

    @property
    def is_alive(self) -> bool:
        """False after a fork too: the pipes are the parent's."""
        return self._owner == os.getpid() and self._child.poll() is None

    def ask(self, method: str, *arguments: Any, timeout: float) -> Any:
        """What a method of `worker.Sessions` returns. Raises `PeerError`."""
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self._child.kill()

        timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), give_up)
        with self._turn:
            timer.start()
            try:
                self._send((method, arguments))
                result, error = pickle.load(self._child.stdout)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                ending = self.stop(patience=5)
                if late.is_set():
                    raise PeerTimeoutError(
                        f"it hung, and was stopped after {timeout:.3g} seconds; "
                        "set a longer timeout if it needs more"
                    ) from None
                raise PeerCrashError(f"it crashed ({ending})") from None
            except BaseException:  # Its reply would be taken for that to the next request.
                self.stop()
                raise
            finally:
                timer.cancel()
                timer.join()
        self.drop()
        if error:
            raise PeerError(error)
        return result

    def drop(self, *keys: int) -> None:
        """Free sessions. The garbage collector may call this in the middle of a request."""
        self._unwanted += keys
        if self._unwanted and self.is_alive and self._turn.acquire(blocking=False):
            try:
                with suppress(OSError):
                    while self._unwanted:
                        self._send(("drop", (self._unwanted.pop(),)))
            finally:
                self._turn.release()

    def stop(self, patience: float = 0) -> str:
        """End the process, and say how it ended."""
        atexit.unregister(self.stop)
        if self._owner != os.getpid() or self._log.closed:
            return "it was stopped"
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(patience)
        self._child.kill()
        with suppress(OSError), self._child, self._log:
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([describe_ending(self._child.wait()), *last_words])

    def _send(self, message: object) -> None:
        pickle.dump(message, self._child.stdin, pickle.HIGHEST_PROTOCOL)
        self._child.stdin.flush()


_shared: list[Process] = []
_starting = threading.Lock()


def shared_process() -> Process:
    """The one process, which starts on first use and again after it has died."""
    with _starting:
        if _shared and not _shared[0].is_alive:
            _shared.pop().stop()
        if not _shared:
            _shared.append(Process())
        return _shared[0]
