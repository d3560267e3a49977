"""What a server's worker knows as it decides its layers, and what its ranks have agreed on."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
import triton

from sm12x_plugin.autotune import card, jobs
from sm12x_plugin.autotune.group import SECONDS_TO_WAIT, Group
from sm12x_plugin.autotune.selfcheck import compile_plans
from sm12x_plugin.autotune.timing import name_race, race_sizes
from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.capability import Capability, Card, has_fp8
from sm12x_plugin.core.packages import installed_versions
from sm12x_plugin.core.spec import Spec, format_of
from sm12x_plugin.core.status import Status
from sm12x_plugin.core.text import markdown_table
from sm12x_plugin.core.tuning import FailedRace, Timing
from sm12x_plugin.core.worker import Failure, Worker, only_gpu
from sm12x_plugin.ops.base import Op, op_for
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.policy import decide, timings
from sm12x_plugin.policy.decide import Baseline, Decision, Use
from sm12x_plugin.policy.options import Options
from sm12x_plugin.runtime.device import device_of, interpreting, tuning_path
from sm12x_plugin.runtime.schedules import plans_in

# The ranks first meet as they begin to build the model, unless one lacks the plugin.
SECONDS_FOR_THE_ROLL_CALL = 120.0
_SECONDS_FOR_A_BASELINE = 180
# Each of these compiles one layer's kernels, on threads of its own.
_BACKGROUND = ThreadPoolExecutor(2)


class Serving(NamedTuple):
    """What the engine was started with."""

    # The most tokens in a batch.
    largest: int = 0
    # It allocates from a pool of its own, in which torch can neither free nor capture.
    is_pooled: bool = False
    # It has FlashInfer tune its kernels during the warm-up.
    autotunes: bool = False


class Task(NamedTuple):
    """Work that calls an engine's kernels, and so may have to wait for FlashInfer's autotuning."""

    must_wait: Callable[[], bool]
    run: Callable[[], object]


@dataclass
class Agreed:
    """What the ranks of a group have agreed on in this start."""

    group: Group
    # These two are the first rank's, as each host has a tuning file of its own.
    timings: list[Timing] = field(default_factory=list)
    failed_races: list[FailedRace] = field(default_factory=list)
    # Why the group runs none of our kernels.
    why_off: str | None = None
    # By `name_of`: the layers that were raced, each with the difference in results if any.
    raced: dict[str, str | None] = field(default_factory=dict)
    # By `name_of`: every rank's report of its checks.
    checked: dict[str, list[Any]] = field(default_factory=dict)


class Server(ABC):
    """One process of a running engine. An `index` is a GPU's, or None for the current one."""

    def __init__(self, engine: jobs.LayerLoader) -> None:
        self.engine, self.log = engine, engine.log
        # What `bind` has made, by the signature of a layer's calls and its baseline.
        self.layers: dict[Hashable, Any] = {}
        # By the address of a layer's experts, the largest batch that they have had.
        self.largest_batches: dict[int, int] = {}
        self.postponed: list[Task] = []
        self.has_autotuned = self._is_running_a_task = False
        # By the process group, which is None for a rank that is alone.
        self._agreed: dict[dist.ProcessGroup | None, Agreed] = {}
        # The timings that have decided layers, and how many of them the log has had.
        self._results: list[Timing] = []
        self._shown: int | None = None
        # The layers that `compile_ahead` has taken on.
        self._ahead: set[Spec] = set()
        self.status = Status()
        # Called whenever the status grows.
        self.on_status: Callable[[Status], None] = lambda status: None

    @abstractmethod
    def capability(self, index: int | None = None) -> Capability:
        """Return the compute capability of one of this process's GPUs."""

    @abstractmethod
    def options(self) -> Options | None:
        """Return what the user has asked of the plugin, or None while it is not enabled."""

    @abstractmethod
    def serving(self) -> Serving:
        """Return the engine's settings that bear on the check and the race."""

    def process_group(self) -> dist.ProcessGroup | None:
        """Return torch's process group of the ranks that hold the same layers, if there is one."""
        return None

    def why_unsupported(self) -> str | None:
        """Return why a setting of the engine's rules out all of our kernels, or None."""
        return None

    def leave(self, what: str, reason: object, level: int = logging.INFO, name: str = "") -> None:
        """Log and record that the engine keeps a kind of layer, which may have a `name_of`."""
        self.log(level, f"{self.engine.title}'s own kernel runs {what}: {reason}")
        self.record(self.status.declined, (name or what, str(reason)))

    def record(self, entries: list[Any], entry: Any) -> None:
        """Add an entry to one of the status's lists, unless it is there."""
        if entry not in entries:
            entries.append(entry)
            self.on_status(self.status)

    def decide(
        self, spec: Spec, baseline: Baseline | None = None, index: int | None = None
    ) -> Decision:
        """Decide a layer by the group's settings and timings, and so alike on every rank."""
        if (options := self.options()) is None:
            return Decision.of(Use.NEVER, "the plugin is not enabled")
        agreed, name = self.agreed(index), name_of(spec, baseline)
        if reason := agreed.why_off or agreed.raced.get(name):
            return Decision.of(Use.NEVER, reason)
        here = Card(self.capability(index), triton.__version__)
        decision = decide.decide(spec, here, options, baseline, agreed.timings, agreed.failed_races)
        if agreed.group.is_apart or name in agreed.raced or card.why_not_the_gpu():
            return decision._replace(needs_timing=False)
        return decision

    def compile_ahead(self, op: Op, baseline: Baseline, index: int | None = None) -> None:
        """At a first start, compile a layer's kernels in the background while the engine goes on.

        `op` need only resemble the layer's own, as the self-check compiles whatever is missing.
        """
        if op.spec not in self._ahead and self.decide(op.spec, baseline, index).needs_timing:
            self._ahead.add(op.spec)
            plans = plans_in(op.schedule(device_of(where := gpu(index))))
            _BACKGROUND.submit(compile_plans, op, where, plans)

    def race(
        self,
        spec: Spec,
        baseline: Baseline,
        index: int | None,
        measure: Callable[[], Timing | Failure],
    ) -> None:
        """Have the first rank `measure` while the others wait, and give all of them its result."""
        agreed, name = self.agreed(index), name_of(spec, baseline)
        group, agreed.raced[name] = agreed.group, None
        against = baseline.name or f"the {baseline.backend} backend"

        def take_part() -> Any:
            if not group.is_first:
                return None
            self.log(logging.INFO, f"timing {spec} against {against}")
            return msgspec.to_builtins(_measure_and_store(spec, baseline, gpu(index), measure))

        # All ranks have just met for this layer, so they wait in full even in a running server.
        if (answers := group.run(f"the race for {name}", take_part, SECONDS_TO_WAIT)) is None:
            return
        result = msgspec.convert(answers[0], Timing | Failure)
        if isinstance(result, Timing):
            agreed.timings.append(result)
        elif result.differs:
            agreed.raced[name] = result.reason
            declined = f"the plugin declines {spec}: {result.reason}. Please report this."
            self.log(logging.ERROR, declined)
            self.record(self.status.failed_checks, name)
        elif group.is_first:
            again = f"The next start tries again, unless {settings.DISABLE}={settings.RACE}"
            self.log(
                logging.WARNING,
                f"{spec} was not raced against {against}: {result.reason}. By default, "
                f"{self.decide(spec, baseline, index).why}. "
                f"{again if result.transient else 'Only sm12x tune tries again'}.",
            )

    def race_before_loading(self, spec: MoeSpec, baseline: Baseline, index: int | None) -> None:
        """Race experts whose weights the winner will lay out, unless that has been done.

        That takes a process of its own: an engine's settings are global, and its kernel may crash.
        """

        def measure() -> Timing | Failure:
            if spec.global_experts:
                return Failure("a made-up layer has no experts on other ranks", transient=True)
            job = spec, self.engine, baseline.backend, race_sizes(self.serving().largest)
            worker = Worker(jobs.ENVIRONMENT | only_gpu(gpu(index).index))
            with contextlib.closing(worker):
                return worker.call(jobs.race_baseline, *job, seconds=_SECONDS_FOR_A_BASELINE)

        if self.decide(spec, baseline, index).needs_timing:
            # That process finds our kernels in Triton's cache once it has imported the engine.
            self.compile_ahead(op_for(spec), baseline, index)
            self.race(spec, baseline, index, measure)
        self.note(self.decide(spec, baseline, index).timing)

    def run_postponed(self) -> None:
        """Do the work that may be done now, in the order in which it came on every rank."""
        if self._is_running_a_task:  # A block's baseline calls layers, which ask again.
            return
        self._is_running_a_task = True
        try:
            while self.postponed and not self.postponed[0].must_wait():
                self.postponed.pop(0).run()
        finally:
            self._is_running_a_task = False

    def note(self, timing: Timing | None) -> None:
        """Keep a timing for the log's table, which waits for the end of the warm-up."""
        if timing and timing not in self._results:
            self._results.append(timing)
            if self._shown is not None:
                self.show_results()

    def show_results(self) -> None:
        """Log a table of the timings that have decided layers since the last one."""
        rows = [row for timing in self._results[self._shown :] for row in timings.rows(timing)]
        self._shown = len(self._results)
        if rows and not (dist.is_initialized() and dist.get_rank()):
            title = "kernels by batch size, as measured on this card:"
            self.log(logging.INFO, "\n  ".join([title, *markdown_table(timings.HEADINGS, rows)]))

    def end_the_start(self) -> None:
        """Note that requests are coming, which a rank is not to keep waiting for long."""
        for agreed in self._agreed.values():
            agreed.group.is_serving = True
        self.show_results()
        self.status.rank = dist.get_rank() if dist.is_initialized() else 0

    def falls_short(self) -> bool:
        """Return whether the user requires our kernels, and no layer runs on them so far."""
        is_required = (options := self.options()) is not None and options.require
        return is_required and not any(layer.is_taken for layer in self.layers.values())

    def expect_to_serve(self) -> None:
        """Raise RuntimeError, with the reasons, if this worker `falls_short`."""
        if self.falls_short():
            reasons = "; ".join(dict.fromkeys(reason for _, reason in self.status.declined))
            raise RuntimeError(
                f"sm12x: {settings.REQUIRE} is set, and no layer runs on the plugin's kernels: "
                f"{reasons or 'none is in a format that they take on this card'}. "
                "sm12x doctor shows who would run each layer."
            )

    def agreed(self, index: int | None = None) -> Agreed:
        """Return what this rank's group has agreed on. The first call is their roll call."""
        group = self.process_group()
        # A model that is only built, on torch's fake group, has no other ranks to ask.
        if group is not None and (group.size() == 1 or dist.get_backend(group) == "fake"):
            group = None
        if group not in self._agreed:
            self._agreed[group] = self._call_the_roll(Group(group, self.log), index)
        return self._agreed[group]

    def _call_the_roll(self, group: Group, index: int | None) -> Agreed:
        options, stored = self.options(), tuning.UNTUNED
        own = {
            "capability": self.capability(index),
            "settings": options and options._replace(all_reduce=()),
            "versions": installed_versions("sm12x-plugin", "triton", "vllm", "sglang"),
        }
        if group.is_first and has_fp8(self.capability(index)):
            stored = (device := device_of(gpu(index))).tuning
            if unused := tuning.why_unused(tuning_path(device)):
                self.log(logging.WARNING, unused)
        races = msgspec.to_builtins((stored.timings, stored.failed_races))
        ranks: Any = group.gather("the roll call", (own, races), SECONDS_FOR_THE_ROLL_CALL)
        if ranks is None:
            return Agreed(group, why_off="a rank did not answer, and may lack the plugin")
        first, races = ranks[0]
        if differing := [what for what in own if any(r[what] != first[what] for r, _ in ranks)]:
            return Agreed(group, why_off=f"the ranks differ in {' and '.join(differing)}")
        return Agreed(group, *msgspec.convert(races, tuple[list[Timing], list[FailedRace]]))


def name_of(spec: Spec, baseline: Baseline | None) -> str:
    """Return what the ranks call a kind of layer, beside the engine's kernel for it."""
    return f"{spec.key} in {format_of(spec).name}" + (f" on {baseline.backend}" if baseline else "")


def gpu(index: int | None) -> torch.device:
    """Return the device on which this process runs kernels."""
    if interpreting():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def _measure_and_store(
    spec: Spec, baseline: Baseline, where: torch.device, measure: Callable[[], Timing | Failure]
) -> Timing | Failure:
    """Run a race, and store its timing, or a failure that the next start would meet again."""
    path = tuning_path(device_of(where))
    try:
        tuning.check_writable(path)
        if isinstance(result := measure(), Timing):
            tuning.save_race(path, spec, result)
        elif not (result.transient or result.differs):
            failed = FailedRace(**name_race(spec, baseline), reason=result.reason)
            tuning.save_race(path, spec, failed)
    except (OSError, tuning.NewerFormatError) as error:
        return Failure(f"its result could not be kept ({error})", transient=True)
    return result
