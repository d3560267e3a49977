"""Runs dry runs in a process that imports the engine once, and forks for each command."""

import collections
import contextlib
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import re
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from types import FrameType
from typing import TYPE_CHECKING, Any

import regex

from sm12x_plugin.checkpoint import patterns
from sm12x_plugin.core import settings, worker
from sm12x_plugin.doctor.dry_run import errors
from sm12x_plugin.doctor.dry_run.outcome import Failure, Machine, Outcome, Request, Step
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.engines.hooks import features_of

if TYPE_CHECKING:
    from sm12x_plugin.doctor.dry_run.start import Driver

# For one batch of commands.
SECONDS = 300

# Live tensors are found among the objects that are not frozen, so only this module may freeze any.
_freeze = gc.freeze
# The modules that earlier forks had to import.
_imported = collections.deque[str]()

Attempt = Callable[["Driver", Machine, Request], Outcome]


class DryRunner:
    """Answers for one engine, on one kind of machine, under one set of variables."""

    def __init__(self, engine: Engine, machine: Machine, variables: Mapping[str, str]) -> None:
        self._engine, self._machine = engine, machine
        # With no card in sight, a call that escapes the fakes fails and takes no memory.
        hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
        self._worker = worker.Worker({**variables, **hidden})
        self.attempt: Attempt = attempt

    def run(self, *requests: Request) -> list[Outcome]:
        """Run the requests side by side."""
        call = self._engine, self._machine, self.attempt, requests
        found = self._worker.call(_run_in_forks, *call, seconds=SECONDS)
        if isinstance(found, worker.Failure):
            step = Step.BUILD if found.timed_out else Step.IMPORT
            return [Outcome(Failure(step, found.reason, is_refusal=False)) for _ in requests]
        return found

    def close(self) -> None:
        self._worker.close()


@functools.cache
def import_engine(engine: Engine, machine: Machine) -> "Driver":
    """Import the engine beside faked cards, and return its driver."""
    from sm12x_plugin.doctor.dry_run import card

    gc.disable()
    card.load_driver()
    card.fake_cuda(machine)
    driver = resolve_name(f"{__package__}.{engine.package}:DRIVER")
    driver.prepare(machine)
    # Each fork would read the engine's source again.
    for feature in features_of(engine):
        feature.why_off()
    vars(gc)["freeze"] = lambda: None
    return driver


def attempt(driver: "Driver", machine: Machine, request: Request) -> Outcome:
    """Start one rank, in a process that is of no use afterwards."""
    import torch

    from sm12x_plugin.doctor.dry_run import card
    from sm12x_plugin.doctor.dry_run.start import FinishedError, Start

    card.spare_the_host()
    card.fake_ranks()
    _limit_patterns()
    off = {*settings.disabled(), settings.RACE, settings.LINK_CHECK}
    os.environ[settings.DISABLE], before = ",".join(off), dict(os.environ)
    start = Start(machine, driver)
    outcome = start.outcome
    _copy_log(f"{driver.engine.package}.sm12x_plugin", outcome.log)
    with start.mode, torch.compiler.set_stance("force_eager"):
        try:
            driver.run(start, request)
        except FinishedError:
            pass
        except (Exception, SystemExit) as error:
            outcome.failure = errors.failure_of(error, start.step)
    outcome.variables = dict(sorted(os.environ.items() - before.items()))
    return outcome


def _run_in_forks(
    engine: Engine, machine: Machine, attempt: Attempt, requests: Sequence[Request]
) -> list[Outcome]:
    driver, context = import_engine(engine, machine), multiprocessing.get_context("fork")

    def run(request: Request, pipe: Connection) -> None:
        pipe.send((attempt(driver, machine, request), list(sys.modules)))
        os._exit(0)  # The engine's handlers for an exit would wait for ranks that do not exist.

    while _imported:
        with contextlib.suppress(Exception):  # The fork that needs it will have the error.
            importlib.import_module(_imported.popleft())
    _freeze()
    pipes, outcomes = [], []
    for request in requests:
        ours, theirs = context.Pipe(duplex=False)
        with theirs:
            context.Process(target=run, args=(request, theirs)).start()
        pipes.append(ours)
    for pipe in pipes:
        outcome = Outcome(Failure(Step.BUILD, "its process died", is_refusal=False))
        with pipe, contextlib.suppress(EOFError):
            outcome, modules = pipe.recv()
            _imported.extend(name for name in modules if name.partition(".")[0] in driver.reusable)
        outcomes.append(outcome)
    return outcomes


def _copy_log(logger: str, lines: list[str]) -> None:
    def note(record: logging.LogRecord) -> bool:
        lines.append(record.getMessage().removeprefix("sm12x: "))
        return False

    logging.getLogger(logger).setLevel(logging.INFO)
    logging.getLogger(logger).addFilter(note)


def _limit_patterns() -> None:
    """End a start in which one of a config's regular expressions would match for hours."""
    # The engines match each pattern against each layer, and would compile it every time.
    vars(re)["_MAXCACHE"], match = 2**16, regex.match

    def match_in_time(pattern: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = isinstance(pattern, str) and len(args) == 1 and not kwargs
        return patterns.match(pattern, *args) if is_plain else match(pattern, *args, **kwargs)

    regex.match = match_in_time
    last: Any = None

    def look(number: int, frame: FrameType | None) -> None:
        nonlocal last
        # Any other frame that was kept would keep its tensors alive, and counted.
        frame = frame if frame and frame.f_globals.get("__name__") == "re" else None
        if frame and frame is last:
            raise patterns.SlowPatternError(str(frame.f_locals.get("pattern")))
        last = frame

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, patterns.SECONDS_A_MATCH, patterns.SECONDS_A_MATCH)
