"""Binds a layer to its kernels: the self-check, the comparison, the race and the decision.

A model's like layers share one `BoundLayer`, so only the first of them goes through this.
"""

import contextlib
import itertools
import logging
import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sm12x_plugin.autotune import faults, timing
from sm12x_plugin.autotune.layer_bench import LayerBench
from sm12x_plugin.autotune.selfcheck import self_check
from sm12x_plugin.autotune.server import Server, Task, name_of
from sm12x_plugin.autotune.timing import DisagreementError, NoVerdictError
from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.core.spec import Plan, Spec
from sm12x_plugin.core.status import Served
from sm12x_plugin.core.worker import Failure
from sm12x_plugin.ops.base import Op, Rows, op_for, tensors_in
from sm12x_plugin.ops.table import TableOp
from sm12x_plugin.policy.decide import ANY_SIZE, Baseline, Decision, Use, has_fallback
from sm12x_plugin.policy.options import setting_without
from sm12x_plugin.runtime.arguments import UnsupportedError, UnsupportedValueError
from sm12x_plugin.runtime.device import device_of, interpreting, tuning_path
from sm12x_plugin.runtime.schedules import Schedule, plan_at

# The baseline's kernel, as a function of an op's weights and batch.
EngineKernel = Callable[[Any, Rows], Rows]
# By batch size, a variant that passed and when it runs.
Table = Schedule[tuple[Plan | None, Use]]
# By batch size, whether a rank has a variant that passed.
Usable = list[tuple[int, bool]]

_TO_THE_ENGINE: Table = ((ANY_SIZE, (None, Use.NEVER)),)
_TOKENS_TO_COMPARE = 4
_NO_MEMORY = "too little of the GPU's memory is free"


class Offer(NamedTuple):
    """A layer that an engine's adapter offers to our kernels."""

    # Validates the layer's first call and returns its op. Raises UnsupportedError.
    describe: Callable[[], Op]
    format: WeightFormat | None
    baseline: Baseline | None = None
    kernel: EngineKernel | None = None
    # The baseline clips its inputs at this value from the checkpoint, as NVFP4 kernels do.
    largest_input: float | None = None
    # Returns why we would misread the layer, where comparing the kernels cannot show that; or None.
    trial: Callable[[], str | None] | None = None


class DeclinedError(Exception):
    """Says that our kernels are not to run a layer, and at which level to log that."""

    def __init__(self, why: str, level: int = logging.WARNING) -> None:
        super().__init__(why)
        self.level = level


class CannotRunError(RuntimeError):
    """Neither our kernels nor the engine's can run a layer."""

    def __init__(self, why: object, op: str) -> None:
        what = "experts" if op == "moe" else "dense weights"
        super().__init__(
            f"sm12x: cannot run a layer of microscaled {what}: {why}. No kernel of the engine's "
            f"reads them as the plugin keeps them. Start again with {setting_without(op)}."
        )


@dataclass
class BoundLayer:
    """Says which variant of ours runs each batch of a kind of layer, if any does."""

    server: Server
    baseline: Baseline | None
    table: Table = _TO_THE_ENGINE
    # Why a batch has no variant, and the level at which that is logged.
    why: str = "the batch is over the kernels' limit"
    level: int = logging.ERROR

    @property
    def is_taken(self) -> bool:
        return any(plan for _, (plan, _) in self.table)

    def plan_for(self, x: torch.Tensor, tokens: int) -> Any:
        """Return the variant that is to run a batch now, or None if the baseline is."""
        if self.server.postponed and not is_capturing(x):
            self.server.run_postponed()
        plan, use = plan_at(self.table, tokens)
        # Every rank has to call FlashInfer then, and it is tuned only for the batches that it sees.
        if plan and _is_flashinfers(self.baseline) and flashinfer_is_tuning():
            return None
        return None if use is Use.IN_GRAPHS and x.is_cuda and not is_capturing(x) else plan


def bind(server: Server, key: Hashable, offer: Offer, x: torch.Tensor, tokens: int) -> BoundLayer:
    """Check, time and decide a layer for all ranks, and keep the result in `server.layers[key]`.

    `x` is a tensor of the layer's first call, which has this many tokens.
    """
    layer = BoundLayer(server, offer.baseline)

    def decline(why: object, level: int = logging.WARNING, name: str = "") -> BoundLayer:
        layer.why, layer.level = str(why), level
        if has_fallback(offer.format, offer.baseline):
            server.leave("this layer", layer.why, level, name)
        return layer

    def finish() -> None:
        try:
            layer.table = binding.table()
        except DeclinedError as error:
            decline(error, error.level, name_of(binding.spec, None))
        for row in _served(layer, binding.spec):
            server.record(server.status.served, row)

    if is_capturing(x):
        return decline("it was captured before it was checked")
    try:
        binding = _Binding(server, offer, x.device, tokens)
    except UnsupportedError as error:
        decline(error)
    else:
        binding.check()
        # An input that comes quantized has no race of its own, and goes by one that may be waiting.
        if (_is_flashinfers(offer.baseline) and server.postponed) or binding.must_wait():
            server.postponed.append(Task(binding.must_wait, finish))
        else:
            finish()
    server.layers[key] = layer
    return layer


def _served(layer: BoundLayer, spec: Spec) -> Iterator[Served]:
    """Yield who runs each range of a layer's batch sizes."""
    theirs = (layer.baseline and layer.baseline.name) or layer.server.engine.title

    def kernel_of(step: tuple[int, tuple[Plan | None, Use]]) -> str:
        _, (plan, use) = step
        return theirs if plan is None else NAME + " in CUDA graphs" * (use is Use.IN_GRAPHS)

    fewest = 1
    for kernel, steps in itertools.groupby(layer.table, kernel_of):
        most = max(most for most, _ in steps)
        if fewest <= most:
            tokens = f"{fewest} or more" if most == ANY_SIZE else f"{fewest} to {most}"
            yield Served(name_of(spec, None), tokens, kernel)
        fewest = most + 1


def try_run(
    server: Server,
    spec: Spec,
    weights: Any,
    batch: Rows,
    baseline: Baseline,
    kernel: EngineKernel,
    may_reuse: bool = False,
) -> Rows | None:
    """Run a call of a `TableOp` on our kernels, or return None if the baseline is to run it.

    With `may_reuse`, the result may be written over the batch.
    """
    op, x = op_for(spec), tensors_in(batch)[0]
    assert isinstance(op, TableOp)

    def describe() -> Op:
        if reason := spec.why_unsupported():
            raise UnsupportedValueError(reason)
        op.validate(weights, batch)
        return type(op)(spec, weights)

    if not (tokens := x.shape[0]):
        return None
    if (layer := server.layers.get(key := (spec, op.signature(weights, batch), baseline))) is None:
        layer = bind(server, key, Offer(describe, spec.format, baseline, kernel), x, tokens)
    if (plan := layer.plan_for(x, tokens)) is None:
        return None
    return (op.run_reusing if may_reuse else op.run)(weights, batch, plan)


def is_capturing(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def flashinfer_is_tuning() -> bool:
    """Return whether FlashInfer is autotuning, when each of its kernels is a collective."""
    tuner = getattr(sys.modules.get("flashinfer.autotuner"), "AutoTuner", None)
    return tuner is not None and tuner.get().is_tuning_mode


class _Binding:
    """The steps that take a kind of layer from its first call to its table."""

    def __init__(self, server: Server, offer: Offer, where: torch.device, tokens: int) -> None:
        self.server, self.offer, self.where, self.log = server, offer, where, server.log
        self.op, self.device, self.serving = offer.describe(), device_of(where), server.serving()
        self.spec, self.schedule = self.op.spec, self.op.schedule(self.device)
        most = min(self.spec.max_tokens, self.op.most_tokens_to_try)
        self.largest = min(max(self.serving.largest, tokens), most)
        self.has_fallback = has_fallback(offer.format, offer.baseline)
        # For each plan, the variant that passed on this rank; or why none may run.
        self.passed: dict[Plan, Plan] = {}
        self.problem: tuple[str, int] | None = None

    def check(self) -> None:
        """Run the self-check. It calls no baseline and waits for no rank, so it is always safe."""
        decision = Decision.of(Use.ALWAYS, "") if self._needs_timing() else self._decide()
        # Variants that only the baseline's batch sizes would reach are neither built nor checked.
        plans = list(dict.fromkeys(plan for _, plan, use in self._rows(decision) if use))
        with self._sparing_memory():
            try:
                self.passed = self._check(plans) if plans else {}
            except DeclinedError as error:
                self.problem = str(error), error.level

    def must_wait(self) -> bool:
        """Return whether `table` would disturb FlashInfer's autotuning, or time it untuned."""
        if not (self.offer.kernel and self.has_fallback):
            return False
        is_ahead = self.serving.autotunes and not self.server.has_autotuned
        is_untuned = is_ahead and _is_flashinfers(self.offer.baseline)
        return flashinfer_is_tuning() or (is_untuned and self._needs_timing())

    def table(self) -> Table:
        """Compare, race and decide, as one with the other ranks. Raises DeclinedError."""
        with self._sparing_memory():
            usable = self._agree()
            if self._needs_timing():
                self._race(usable)
        decision = self._decide()
        self.server.note(decision.timing)
        if not decision.takes:
            raise DeclinedError(decision.why, logging.INFO)
        knobs = (decision.timing and decision.timing.knobs) or {}
        chosen = {k: timing.with_knobs(self.op, plan, knobs) for k, plan in self.passed.items()}
        table = [
            (most, (chosen.get(plan) if use and _all_run(usable, most) else None, use))
            for most, plan, use in self._rows(decision, *usable)
        ]
        if variants := ", ".join(dict.fromkeys(str(plan) for _, (plan, _) in table if plan)):
            runs = f"{self.spec} runs on the plugin's kernels{decision.when}"
            self.log(logging.INFO, f"{runs}; self-check passed for {variants}")
        return (*table, *_TO_THE_ENGINE)

    def _decide(self) -> Decision:
        return self.server.decide(self.spec, self.offer.baseline, self.where.index)

    def _needs_timing(self) -> bool:
        return self.offer.kernel is not None and self._decide().needs_timing

    def _rows(self, decision: Decision, *others: Usable) -> list[tuple[int, Plan, Use]]:
        """Return the plan and the use for each range of sizes in which neither changes."""
        steps = itertools.chain(self.schedule, decision.sizes, *others)
        ends = {min(most, self.spec.max_tokens) for most, _ in steps}
        return [(n, plan_at(self.schedule, n), plan_at(decision.sizes, n)) for n in sorted(ends)]

    def _check(self, plans: list[Plan]) -> dict[Plan, Plan]:
        op, spec, log, device = self.op, self.spec, self.log, self.device
        log(logging.INFO, f"compiling and checking {spec}")
        if spec.key in device.tuning.plans:
            log(logging.INFO, f"{spec.key} was tuned; its plans are in {device.tuning.path}")
        try:
            # The interpreter would take hours over a large batch.
            results, passed = self_check(
                op, self.where, plans, 0 if interpreting() else self.largest
            )
        except torch.OutOfMemoryError as error:
            raise DeclinedError(f"{_NO_MEMORY} to check it") from error
        except faults.GpuFaultError as error:
            with contextlib.suppress(OSError, tuning.NewerFormatError):
                tuning.save_faults(tuning_path(device), [error.fault])
                error.remedy = f"That is on record, so start again. Otherwise {error.remedy}"
            log(logging.ERROR, str(error).removeprefix("sm12x: "))  # A hang may outlast the error.
            raise
        failures = [result for result in results if not result.passed]
        for result in failures:
            self.server.record(self.server.status.failed_checks, f"{spec.key}: {result.plan}")
        if not self.has_fallback:
            sound = (plan for plan in passed.values() if op.is_sound(plan, device, spec.max_tokens))
            if (spare := next(sound, None)) is None:
                raise DeclinedError(f"SELF-CHECK FAILED on this GPU ({results[-1]})", logging.ERROR)
            passed = dict.fromkeys(plans, spare) | passed
        for result in failures:
            owner = next(plan for plan in plans if result.plan in (plan, op.fallback(plan)))
            heir = passed.get(owner, f"{self.server.engine.title}'s own kernel")
            log(
                logging.ERROR,
                f"SELF-CHECK FAILED on this GPU for {spec}. {result}. That variant will never run; "
                f"{heir} takes its batches. Please report this.",
            )
        return passed

    def _agree(self) -> list[Usable]:
        """Return each rank's usable batch sizes. Raises DeclinedError if any has a problem."""

        def report() -> tuple[tuple[str, int] | None, Usable]:
            if self.passed and (reason := self._why_baseline_disagrees()):
                self.problem = reason, logging.ERROR
                self.server.record(self.server.status.failed_checks, name)
            sizes = [(most, plan in self.passed) for most, plan in self.schedule]
            return self.problem, [*sizes, (ANY_SIZE, False)]

        agreed, name = self.server.agreed(self.where.index), name_of(self.spec, self.offer.baseline)
        # They meet once for a kind of layer: another layout of its inputs may reach one rank alone.
        if name in agreed.checked:
            report()
        else:
            agreed.checked[name] = agreed.group.run(f"the check of {name}", report) or []
        reports = agreed.checked[name]
        if self.problem and not reports and not self.has_fallback:
            raise RuntimeError(
                f"sm12x: {self.spec} cannot run on this rank: {self.problem[0]}. The other ranks "
                f"cannot be told, so start again with {setting_without(self.spec.op)}."
            )
        if self.problem:
            raise DeclinedError(*self.problem)
        for rank, (problem, _) in enumerate(reports):
            if problem:
                raise DeclinedError(f"on rank {rank}, {problem[0]}", problem[1])
        return [usable for _, usable in reports]

    def _why_baseline_disagrees(self) -> str | None:
        """Run both kernels once, to see whether we read the layer as the engine does."""
        _, _, baseline, kernel, _, trial = self.offer
        if (reason := trial and trial()) or kernel is None:
            return reason or None
        # Weights that stay as they were loaded are no worse off if the baseline cannot run.
        may_fail = not (self.has_fallback and baseline and baseline.native)
        bench = self._bench(cold=False)
        ours = bench.ours(next(iter(self.passed.values())))
        try:
            timing.compare(bench, ours, bench.kernel_of(kernel), _TOKENS_TO_COMPARE)
        except torch.OutOfMemoryError:
            return f"{_NO_MEMORY} to compare the two kernels"
        except NoVerdictError as error:
            self._raise_if_gpu_is_lost(error)
            return None if may_fail and not isinstance(error, DisagreementError) else str(error)
        return None

    def _race(self, usable: list[Usable]) -> None:
        baseline, kernel = self.offer.baseline, self.offer.kernel
        assert baseline and kernel
        sizes = [size for size in timing.race_sizes(self.largest) if _all_run(usable, size)]

        def plan_for(tokens: int) -> Plan:
            return self.passed[plan_at(self.schedule, tokens)]

        def measure() -> tuning.Timing | Failure:
            if self.serving.is_pooled:
                pooled = "the engine keeps its memory in a pool of its own, so run sm12x tune"
                return Failure(pooled, transient=True)
            try:
                bench = self._bench(cold=True)
                return timing.race(bench, plan_for, bench.kernel_of(kernel), baseline, sizes)
            except torch.OutOfMemoryError:
                return Failure(_NO_MEMORY, transient=True)
            except NoVerdictError as error:
                self._raise_if_gpu_is_lost(error)
                differs = isinstance(error, DisagreementError)
                return Failure(str(error), transient=True, differs=differs)

        if sizes:
            self.server.race(self.spec, baseline, self.where.index, measure)

    def _bench(self, cold: bool) -> LayerBench:
        # A model's inputs have outliers of some 30 standard deviations.
        spread = self.offer.largest_input / 32 if self.offer.largest_input else 1
        return LayerBench(self.op, self.where, self.op.pattern, cold, spread)

    def _raise_if_gpu_is_lost(self, error: Exception) -> None:
        if faults.is_lost(self.where):
            raise RuntimeError(
                f"sm12x: the GPU failed as both kernels ran {self.spec}: {error}. "
                f"{setting_without(self.spec.op)} leaves the layer to the engine."
            )

    @contextlib.contextmanager
    def _sparing_memory(self) -> Iterator[None]:
        """Hide our use of memory from torch's peak and cache, which vLLM takes off the KV cache."""
        if interpreting() or self.serving.is_pooled:
            yield
            return
        peak = torch.cuda.max_memory_allocated(self.where)
        try:
            yield
        except DeclinedError:
            _forget_memory_since(peak, self.where)
            raise
        _forget_memory_since(peak, self.where)


def _is_flashinfers(baseline: Baseline | None) -> bool:
    return baseline is not None and baseline.backend.startswith("flashinfer")


def _all_run(usable: list[Usable], tokens: int) -> bool:
    return all(plan_at(sizes, tokens) for sizes in usable)


def _forget_memory_since(peak: int, where: torch.device) -> None:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(where)
    # Only an allocation sets the peak.
    with contextlib.suppress(torch.OutOfMemoryError):
        freed = max(0, peak - torch.cuda.memory_allocated(where))
        torch.empty(freed, dtype=torch.uint8, device=where)
    torch.cuda.empty_cache()
