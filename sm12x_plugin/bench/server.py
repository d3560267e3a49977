"""Starts an engine's server on a free port of this machine, and stops it again."""

import contextlib
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from sm12x_plugin.bench.client import Client, ServerError
from sm12x_plugin.commands.base import LOOPBACK, value_of
from sm12x_plugin.commands.serve import Command
from sm12x_plugin.core.process import ProcessGroup
from sm12x_plugin.core.secrets import Secrets

_SECONDS_TO_START = 7200
_SECONDS_TO_STOP = 30
_LAST_LINES = 20
_KEY = "VLLM_API_KEY"
# The flags with which a server could not be reached or asked, and why.
UNREACHABLE = {
    "--uds": "the server has to listen on a port",
    "--headless": "such a node takes no requests",
    "--skip-tokenizer-init": "the server is sent text",
}


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as free:
        return free.getsockname()[1]


class Server(Client):
    """A server that this process has started, whose output goes to the file `log`."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: Path,
        key: str | None = None,
    ) -> None:
        port, self.log = free_port(), log
        super().__init__(f"http://{LOOPBACK}:{port}", key)
        command = [*command, "--host", LOOPBACK, "--port", str(port)]
        with log.open("w") as file:
            self._group = ProcessGroup(command, env=environment, stdout=file, stderr=file)

    def wait_until_ready(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._group.leader.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ServerError):
                self.text("/health")
                return
            time.sleep(0.5)
        raise ServerError("The server did not start")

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


@contextlib.contextmanager
def running(command: Command, log: Path, key: str | None = None) -> Iterator[Server]:
    """Yield a command's server once it is ready. A ServerError then ends with the log's last lines.

    The log may stay behind and has the engine's arguments, so the secrets are taken out of it.
    """
    variables = {name: value for name, value in os.environ.items() if name != _KEY}
    variables |= {name: f"{LOOPBACK},{os.getenv(name, '')}" for name in ("no_proxy", "NO_PROXY")}
    variables |= command.variables
    key = value_of(command.arguments, "--api-key") or variables.get(_KEY) or key
    secrets = secrets_in(command)
    try:
        server = Server([*command.program, *command.arguments], variables, log, key)
    except OSError as error:
        raise ServerError(f"The server's program did not run\n{error}") from error
    try:
        with contextlib.closing(server):
            server.wait_until_ready(_SECONDS_TO_START)
            yield server
    except ServerError as error:
        last = log.read_text(errors="replace").splitlines()[-_LAST_LINES:]
        error.args = (secrets.scrub("\n".join([str(error), "Its log ends:", *last])),)
        raise
    finally:
        log.write_text(secrets.scrub(log.read_text(errors="replace")))


def secrets_in(command: Command) -> Secrets:
    """Return the secrets of a command, and those that it inherits."""
    secrets = Secrets()
    secrets.note_environment()
    secrets.hide_variables(dict(command.variables))
    secrets.hide_flags(command.arguments)
    return secrets


def plugins_lines(log: Path) -> list[str]:
    """Return the plugin's lines and the rows of its table, each once whatever the rank."""
    found = re.findall(r"sm12x: .*|  \|(?:[^|\n]+\|){5}", log.read_text(errors="replace"))
    return list(dict.fromkeys(found))
