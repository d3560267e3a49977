"""Lets the ranks that hold the same layers reach one verdict, on one host or several.

They meet in the store of the engine's own process group, and not in a collective. A rank that never
comes would hang a collective, and one that comes late would be paired with the wrong call.
"""

import contextlib
import json
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from sm12x_plugin.core.text import Log

Answer = TypeVar("Answer")

# A rank may be this far behind the others, as it loads its weights or builds a kernel.
SECONDS_TO_WAIT = 900.0
# Once the server runs, a layer's first batch may reach one data-parallel rank and not the others.
SECONDS_WHILE_SERVING = 20.0
# For a step that all ranks begin together.
SECONDS_FOR_THE_OTHERS = 60.0
_SECONDS_BETWEEN_LOOKS = 0.01


def gather(
    process_group: dist.ProcessGroup, key: str, own: object, seconds: float, missing: Any
) -> list[Any]:
    """Return every rank's answer, with `missing` for a rank that gave none in time.

    The first rank to stop waiting writes the list, so a late rank gets the same one as the others.
    """
    store = dist.PrefixStore(f"sm12x/{key}", process_group.get_group_store())
    ranks, deadline = list(map(str, range(process_group.size()))), time.monotonic() + seconds
    store.set(ranks[process_group.rank()], json.dumps(own))
    # `store.wait` would hold the connection, which torch's other threads share.
    while not (store.check(ranks) or store.check(["all"]) or time.monotonic() > deadline):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    answers = [json.loads(store.get(rank)) if store.check([rank]) else missing for rank in ranks]
    return json.loads(store.compare_set("all", "", json.dumps(answers)))


def ask_all(process_group: dist.ProcessGroup, step: str, own: object) -> list[Any]:
    """Return every rank's answer. For a rank that gives none, it is a sentence that says so."""
    silence = "the plugin did not answer, and may be missing or set otherwise"
    return gather(process_group, step, own, SECONDS_FOR_THE_OTHERS, silence)


class Group:
    """This rank's view of its group. Every rank takes the same steps, in the same order."""

    def __init__(self, process_group: dist.ProcessGroup | None, log: Log) -> None:
        """Join a process group, which is None for a rank that is alone."""
        self._process_group, self._log, self._steps = process_group, log, 0
        self.is_first = process_group is None or process_group.rank() == 0
        # The ranks no longer meet, so none may do what the others would have to know of.
        self.is_apart = False
        self.is_serving = False

    def gather(self, step: str, own: Answer, seconds: float | None = None) -> list[Answer] | None:
        """Return every rank's answer, as JSON carries it. Once one rank has missed a step, None."""
        if self._process_group is None:
            return [own]
        if self.is_apart:
            return None
        self._steps += 1
        seconds = seconds or (SECONDS_WHILE_SERVING if self.is_serving else SECONDS_TO_WAIT)
        found = gather(self._process_group, f"step/{self._steps}", [step, own], seconds, None)
        step = next(answer[0] for answer in found if answer)
        for rank, answer in enumerate(found):
            if answer is None or answer[0] != step:
                problem = f"went on to {answer[0]}" if answer else f"took over {seconds:g} s"
                self.is_apart = True
                self._log(
                    logging.WARNING if self.is_first else logging.DEBUG,
                    f"rank {rank} {problem} while the others waited for {step}. From here on, "
                    "no kernels are timed, and all ranks go by the defaults.",
                )
                return None
        return [answer for _, answer in found]

    def run(
        self, step: str, work: Callable[[], Answer], seconds: float | None = None
    ) -> list[Answer] | None:
        """Do `work` on every rank, and gather its results. A rank that raises tells the others."""
        try:
            own = work()
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # The store may be what failed.
                self.gather(f"stop with {type(error).__name__}", None, _SECONDS_BETWEEN_LOOKS)
            raise
        return self.gather(step, own, seconds)

    def first(self, step: str, own: str | None) -> str | None:
        """Return the first reason that any rank has."""
        return next(filter(None, self.gather(step, own) or [own]), None)
