"""Other programs that the plugin runs."""

import contextlib
import csv
import subprocess
from collections.abc import Sequence
from typing import Any

_SECONDS_TO_ANSWER, _SECONDS_TO_DIE = 30, 30


def ask_nvidia_smi(fields: str) -> list[list[str]]:
    """A row for each card. Raises OSError. CUDA would keep memory that a server counts on."""
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        lines = subprocess.check_output(query, text=True, timeout=_SECONDS_TO_ANSWER).splitlines()
    except (OSError, subprocess.SubprocessError) as error:
        raise OSError(f"it needs an NVIDIA GPU, and nvidia-smi failed: {error}") from error
    return list(csv.reader(lines, skipinitialspace=True))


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
