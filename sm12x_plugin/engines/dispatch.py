"""Sends an engine's call to a variant that passed the self-check on this card, or back to it.

The first call of a kind is validated, chosen for and checked. Later ones only look up a table.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability, Card, has_fp8
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.core.layers import LayerSpec, MoeSpec
from sm12x_plugin.core.tuning import UNTUNED, Tuning
from sm12x_plugin.engines.contract import Log
from sm12x_plugin.linear import op as linear
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.linear.validate import validate as validate_linear
from sm12x_plugin.moe import op as moe
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.moe.validate import validate as validate_moe
from sm12x_plugin.policy.select import ANY_SIZE, Baseline, Choice, Use, select
from sm12x_plugin.runtime.arguments import UnsupportedError
from sm12x_plugin.runtime.device import device_of, interpreting
from sm12x_plugin.runtime.op import Op, Plan
from sm12x_plugin.runtime.schedules import Schedule, plan_at
from sm12x_plugin.verify.selfcheck import self_check

# By batch size, a variant that passed and when it runs.
Table = Schedule[tuple[Plan | None, Use]]

_TO_THE_ENGINE: Table = ((ANY_SIZE, (None, Use.NEVER)),)


class CannotRunError(RuntimeError):
    def __init__(self, why: object) -> None:
        super().__init__(
            f"sm12x: cannot run a layer of MX experts: {why}. No kernel of the engine's reads them "
            f"as the plugin keeps them, so start again with {settings.OPS}=linear."
        )
        self.why = str(why)


def tuning_of(capability: Capability, index: int | None) -> Tuning:
    return device_of(_gpu(index)).tuning if has_fp8(capability) else UNTUNED


def choose(
    layer: LayerSpec,
    capability: Capability,
    index: int | None,
    options: settings.Options,
    baseline: Baseline | None,
) -> Choice:
    """`select`, for the GPU of this index."""
    card, timings = Card(capability, triton.__version__), tuning_of(capability, index).timings
    return select(layer, card, options, baseline, timings)


@dataclass
class CheckedPlans:
    log: Log
    # What the log calls our kernels in this engine, and the engine's own.
    ours: str
    theirs: str
    # Takes a layer, the engine's kernel for it, and the GPU's index.
    choose: Callable[[LayerSpec, Baseline | None, int | None], Choice]
    # A model's like layers share an entry.
    tables: dict[Hashable, Table] = field(default_factory=dict)

    def try_moe(
        self,
        layer: MoeWeights,
        batch: Batch,
        out: torch.Tensor,
        baseline: Baseline | None = None,
        memory: torch.Tensor | None = None,
    ) -> bool:
        """Whether `out` now has the result. If not, nothing is written and the engine is to run."""

        def describe() -> Op:
            validate_moe(layer, batch, out)
            return moe.MoeOp(layer, batch)

        key, x = moe.signature(layer, batch, out), batch.x
        plan = self._plan(key, describe, layer.format, x, x.shape[0], baseline)
        if plan and out.numel():
            moe.execute(layer, batch, out, plan, memory)
        return plan is not None

    def try_linear(
        self, call: LinearArgs, dtype: torch.dtype, baseline: Baseline | None
    ) -> torch.Tensor | None:
        """The layer's output, or None if the engine's kernel is to compute it."""

        def describe() -> Op:
            validate_linear(call, None, may_be_packed=True)
            return linear.LinearOp(call.as_grouped(), dtype)

        x, weight = call.x, call.weight
        if not x.numel():
            return call.new_output(dtype)
        tokens = x.numel() // (weight.shape[-1] * (weight.shape[0] if weight.dim() > 2 else 1))
        plan = self._plan(linear.signature(call, dtype), describe, call.format, x, tokens, baseline)
        if plan is None:
            return None
        out, grouped = call.new_output(dtype), call.as_grouped()
        linear.execute(grouped, out.view(tokens, grouped.x.shape[1], -1), plan)
        return out

    def why_check_fails(self, spec: MoeSpec, dtype: torch.dtype, index: int | None) -> str | None:
        """For a layer that could not fall back once it has loaded, before it is claimed."""
        op = moe.MoeOp.of(spec, dtype)
        where = torch.device("cpu") if interpreting() else _gpu(index)
        like = op.like._replace(x=torch.empty_like(op.like.x, device=where))
        try:
            self._plan(
                moe.signature(op.pattern, like, like.x), lambda: op, spec.format, like.x, 1, None
            )
        except CannotRunError as error:
            return error.why
        return None

    def decline(self, format: WeightFormat, why: object, level: int = logging.WARNING) -> None:
        if not format.has_fallback:
            raise CannotRunError(why)
        self.log(level, f"{self.theirs} runs this layer: {why}")

    def _plan(
        self,
        key: Hashable,
        describe: Callable[[], Op],
        format: WeightFormat,
        x: torch.Tensor,
        tokens: int,
        baseline: Baseline | None,
    ) -> Any:
        if (table := self.tables.get((key, baseline))) is None:
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                self.decline(format, "it was captured before it was checked")
                return None
            try:
                table = self._table(describe(), x.device, baseline)
            except UnsupportedError as error:
                self.decline(format, error)
                table = _TO_THE_ENGINE
            self.tables[key, baseline] = table
        plan, use = plan_at(table, tokens)
        if use is Use.IN_GRAPHS and x.is_cuda and not torch.cuda.is_current_stream_capturing():
            return None
        if plan is None and not format.has_fallback:
            raise CannotRunError(f"a batch of {tokens} tokens is over the kernels' limit")
        return plan

    def _table(self, op: Op, where: torch.device, baseline: Baseline | None) -> Table:
        """Variants that only the engine's batch sizes would reach are neither built nor checked."""
        spec, choice = op.spec, self.choose(op.spec, baseline, where.index)
        if not choice.takes:
            self.decline(spec.format, choice.why, logging.INFO)
            return _TO_THE_ENGINE
        device, limit = device_of(where), spec.most_tokens
        if spec.key in device.tuning.plans:
            self.log(logging.INFO, f"{spec.key} was tuned; its plans are in {device.tuning.path}")
        schedule = op.schedule(device)
        ends = sorted({min(most, limit) for most, _ in (*schedule, *choice.sizes)})
        rows = [(most, plan_at(schedule, most), plan_at(choice.sizes, most)) for most in ends]
        results, passed = self_check(op, where, [*dict.fromkeys(p for _, p, use in rows if use)])
        spare = None
        if not spec.format.has_fallback:
            spare = next((p for p in passed.values() if p.is_sound(spec, device, limit)), None)
            if spare is None:
                raise CannotRunError(f"SELF-CHECK FAILED on this GPU ({results[-1]})")
        for result in results:
            if not result.passed:
                instead = passed.get(result.plan, spare or self.theirs)
                self.log(
                    logging.ERROR,
                    f"SELF-CHECK FAILED on this GPU for {spec}. {result}. That variant will never "
                    f"run; {instead} takes its batches. Please report this.",
                )
        if variants := ", ".join(map(str, passed.values())):
            message = f"{spec} runs on {self.ours}{choice.when}; self-check passed for {variants}"
            self.log(logging.INFO, message)
        table = [(most, (passed.get(p, spare) if use else None, use)) for most, p, use in rows]
        return (*table, *_TO_THE_ENGINE)


def _gpu(index: int | None) -> torch.device:
    return torch.device("cuda") if index is None else torch.device("cuda", index)
