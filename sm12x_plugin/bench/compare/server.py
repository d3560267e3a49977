"""An engine's server on a free port of this machine."""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sm12x_plugin.core.process import ProcessGroup

_SECONDS_TO_START = 7200
_SECONDS_TO_STOP = 30
_SECONDS_TO_ANSWER = 600
_LAST_LINES = 20
# A proxy is no way to this machine.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    def __init__(self, what: str, log: Path) -> None:
        lines = log.read_text(errors="replace").splitlines()[-_LAST_LINES:]
        super().__init__("\n".join([f"{what}. Its log ends:", *lines]))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        command = [*command, "--host", "127.0.0.1", "--port", str(port)]
        with log.open("w") as file:
            self._group = ProcessGroup(command, env=environment, stdout=file, stderr=file)

    def wait_until_ready(self, seconds: float = _SECONDS_TO_START) -> None:
        deadline = time.monotonic() + seconds
        while self._group.leader.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _opener.open(f"{self.url}/health", timeout=30):
                return
            time.sleep(0.5)
        raise ServerError("The server did not start", self.log)

    def ask(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            with _opener.open(request, timeout=_SECONDS_TO_ANSWER) as response:
                return json.load(response)
        except OSError as error:
            raise ServerError(f"The server failed on {path}: {error}", self.log) from error

    def close(self) -> None:
        """Stop the server and wait for the GPU. It is asked first, to free its shared memory."""
        leader, deadline = self._group.leader, time.monotonic() + _SECONDS_TO_STOP
        try:
            leader.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                leader.wait(_SECONDS_TO_STOP / 2)
        finally:
            self._group.close()
        with contextlib.suppress(ProcessLookupError):
            while time.monotonic() < deadline:
                os.killpg(leader.pid, 0)
                time.sleep(0.1)
