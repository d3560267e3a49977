"""A process for work that may crash, hang or spoil its CUDA context, as a kernel on trial may."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeVar

from sm12x_plugin.core.process import ProcessGroup

Result = TypeVar("Result")


class Failure(NamedTuple):
    """Why a job has no result."""

    reason: str
    timed_out: bool = False
    # It came of the machine's memory or files, and says nothing of the work.
    transient: bool = False
    # Two kernels ran, and gave different results.
    differs: bool = False


class Worker:
    """Starts at its first call, and afresh after a call that raised, died or ran out of time."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._running: tuple[ProcessGroup, Connection] | None = None

    def call(
        self, function: Callable[..., Result], *args: Any, seconds: float = 300
    ) -> Result | Failure:
        group, pipe = self._running = self._running or self._start()
        try:
            pipe.send((function, args))
            late = Failure(f"it did not finish in {seconds:g} s", timed_out=True)
            returned, result = pipe.recv() if pipe.poll(seconds) else (False, late)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                group.leader.wait(5)
            status = group.leader.returncode
            returned, result = False, Failure(f"its process died, with status {status}")
        if not returned:
            self.close()
        return result

    def close(self) -> None:
        running, self._running = self._running, None
        for part in running or ():
            part.close()

    def _start(self) -> tuple[ProcessGroup, Connection]:
        """Start the process. `multiprocessing` would refuse in a worker, or rerun a script."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            group = ProcessGroup(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                env={**os.environ, **self._environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                pass_fds=[theirs.fileno()],
                # Engines log to standard output, and compilers dump whole programs.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        return group, ours


def only_gpu(index: int | None) -> dict[str, str]:
    """Return the variable with which a worker sees just this GPU of ours."""
    index, visible = index or 0, os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}


def serve(descriptor: int) -> None:
    pipe = Connection(descriptor)
    while True:
        try:
            function, args = pipe.recv()
            pipe.send((True, function(*args)))
        except (Exception, SystemExit) as error:
            pipe.send((False, failure_of(error)))
            return


def failure_of(error: BaseException) -> Failure:
    transient = isinstance(error, OSError | MemoryError) or "out of memory" in str(error).lower()
    return Failure(one_line(error), transient=transient)


def one_line(error: BaseException) -> str:
    """Return an error in one line. Triton's quote the kernel, so their cause is used."""
    while type(error).__name__ == "CompilationError" and error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return textwrap.shorten(f"{type(error).__name__}: {text}", 400, placeholder=" ...")
