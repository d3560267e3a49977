import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sm12x_plugin.core.worker import Failure, Worker


@pytest.fixture
def worker():
    with contextlib.closing(Worker({"GREETING": "hello"})) as started:
        yield started


def test_one_process_serves_until_a_call_fails(worker, capfd):
    first = worker.call(os.getpid)
    assert worker.call(os.getenv, "GREETING") == "hello"
    assert worker.call(os.write, 1, b"an engine's log") == 15
    assert worker.call(os.getpid) == first != os.getpid()
    assert worker.call(int, "x").reason.startswith("ValueError: invalid literal")
    assert worker.call(os.getpid) not in (first, os.getpid())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("call", "reason"),
    [((os._exit, 3), "its process died, with status 3"), ((sys.exit, 2), "SystemExit: 2")],
)
def test_a_death_is_a_failure_and_the_next_call_works(worker, call, reason):
    assert worker.call(*call) == Failure(reason)
    assert worker.call(abs, -1) == 1


def test_a_call_that_hangs_is_ended_with_what_it_started(worker, tmp_path):
    worker.call(os.getpid)
    command = ["sh", "-c", 'echo $$ > "$0"; exec sleep 60', tmp_path / "pid"]
    assert worker.call(subprocess.run, command, seconds=1).timed_out
    status = Path("/proc", (tmp_path / "pid").read_text().strip(), "status")
    time.sleep(0.5)
    assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_busy_worker_ends_with_its_command(ending):
    script = (
        "import os, time; from sm12x_plugin.core.worker import Worker; worker = Worker({}); "
        "print(worker.call(os.getpid), flush=True); worker.call(time.sleep, 60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as command:
        status = Path("/proc", command.stdout.readline().decode().strip(), "status")
        assert "zombie" not in status.read_text()
        command.send_signal(ending)
    time.sleep(0.5)
    assert not status.exists() or "zombie" in status.read_text()
