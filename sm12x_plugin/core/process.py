"""A command and all that it starts, which end when this process does, even by SIGKILL."""

import subprocess
from collections.abc import Sequence
from typing import Any


class ProcessGroup:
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
        self.leader.wait()
