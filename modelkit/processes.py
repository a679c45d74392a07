"""Child processes that end when their work or this process does, with all that they started."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any


class Child(subprocess.Popen[bytes]):
    """A process in a group of its own. Leaving a `with` block kills the group."""

    _lifeline = None

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        if sys.platform == "win32":
            super().__init__(command, **options)
            return
        theirs, ours = os.pipe()
        self._lifeline = open(ours, "wb")  # noqa: SIM115
        with open(theirs, "rb"):
            super().__init__(command, process_group=0, pass_fds=[theirs], **options)
            if sys.platform == "linux":
                import fcntl

                # The kernel kills the group when our end of the pipe closes, however we end.
                fcntl.fcntl(theirs, fcntl.F_SETOWN, -self.pid)
                fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)

    def kill(self) -> None:
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):  # All have ended.
                os.killpg(self.pid, signal.SIGKILL)
        super().kill()

    def __exit__(self, *error: Any) -> None:
        self.kill()
        if self._lifeline:
            self._lifeline.close()
        super().__exit__(*error)


def describe_ending(status: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return names.get(status, f"exit status {status}")
