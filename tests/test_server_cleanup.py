"""A server that outlived its test would stay on the GPU, and spoil the next timing."""

import os
import select
import signal
import subprocess
import sys

import pytest

OWNER = """
import sys
from pathlib import Path
from tests.gpu.serving import Server

fifo, log = sys.argv[1:]
with_a_worker = 'exec >"$0"; sleep 60 & echo up; wait'
server = Server(["sh", "-c", with_a_worker, fifo], {}, Path(log))
input()
server.close()
print("closed", flush=True)
input()
"""


def next_output(fifo, seconds):
    """Empty once every process that held the FIFO has ended, and None if nothing happens."""
    return fifo.read(100) if select.select([fifo], [], [], seconds)[0] else None


@pytest.mark.parametrize("ending", ["close", "SIGTERM", "SIGKILL"])
def test_a_server_and_its_workers_end_with_their_owner(ending, tmp_path, pytestconfig):
    path = tmp_path / "fifo"
    os.mkfifo(path)
    with (
        open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as fifo,
        subprocess.Popen(
            [sys.executable, "-c", OWNER, path, tmp_path / "log"],
            cwd=pytestconfig.rootpath,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        ) as owner,
    ):
        assert next_output(fifo, 120) == b"up\n"
        assert next_output(fifo, 0.5) is None
        if ending == "close":
            owner.stdin.write(b"\n")
            assert owner.stdout.readline() == b"closed\n"
        else:
            os.killpg(owner.pid, signal.Signals[ending])
        assert next_output(fifo, 10) == b""
        owner.kill()
