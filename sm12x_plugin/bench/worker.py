"""A process for work that may crash, hang or spoil its CUDA context, as a kernel on trial may."""

import contextlib
import multiprocessing
import os
import signal
import textwrap
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

Result = TypeVar("Result")


class Failure(NamedTuple):
    reason: str
    timed_out: bool = False


class Worker:
    """Starts at its first call, and afresh after a call that raised, died or ran out of time."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(
        self, function: Callable[..., Result], *args: Any, seconds: float = 300
    ) -> Result | Failure:
        process, pipe = self._running = self._running or self._start()
        try:
            pipe.send((function, args))
            late = Failure(f"it did not finish in {seconds:g} s", timed_out=True)
            returned, result = pipe.recv() if pipe.poll(seconds) else (False, late)
        except (EOFError, OSError):
            process.join(5)
            returned, result = False, Failure(f"its process died, with status {process.exitcode}")
        if not returned:
            self.close()
        return result

    def close(self) -> None:
        running, self._running = self._running, None
        if running and (process := running[0]).pid:
            # With its group go the compilers that it started.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._environment))
        process.start()
        theirs.close()
        return process, ours


def _serve(pipe: Connection, environment: Mapping[str, str]) -> None:
    os.setsid()
    os.environ.update(environment)
    # Engines log to standard output, which is the report's, and compilers dump whole programs.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    while True:
        try:
            function, args = pipe.recv()
            pipe.send((True, function(*args)))
        except (Exception, SystemExit) as error:
            pipe.send((False, Failure(one_line(error))))
            return


def one_line(error: BaseException) -> str:
    """Triton's errors quote the kernel, and have the point in the one that caused them."""
    while type(error).__name__ == "CompilationError" and error.__cause__:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)
    return textwrap.shorten(f"{type(error).__name__}: {text}", 400, placeholder=" ...")
