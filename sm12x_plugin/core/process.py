"""Runs another program so that it cannot outlive this process."""

import contextlib
import subprocess
from collections.abc import Sequence
from typing import Any

_SECONDS_TO_DIE = 30


class ProcessGroup:
    """A command and all that it starts, which end when this process does, even by SIGKILL."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self.leader = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, **options
        )
        # Its input ends with this process, and signals to our own group do not reach it.
        self._reaper = subprocess.Popen(
            ["sh", "-c", f"read line; kill -s KILL -- -{self.leader.pid} 2>/dev/null"],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def close(self) -> None:
        self._reaper.communicate(b"\n")
        # One that is stuck in the driver takes its signal only when it comes out.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.leader.wait(_SECONDS_TO_DIE)
