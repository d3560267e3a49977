"""Sends an engine's call to a variant that passed the self-check on this card, or back to it.

The first call of a kind is validated and goes through its `Proof`. Later ones only look up a table.
"""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from sm12x_plugin.core import settings
from sm12x_plugin.core.formats import MHC, WeightFormat
from sm12x_plugin.core.layers import MoeSpec
from sm12x_plugin.engines import autotuning
from sm12x_plugin.engines.chooser import Chooser, gpu
from sm12x_plugin.engines.proof import (
    TO_THE_ENGINE,
    DeclinedError,
    Names,
    Proof,
    Rival,
    Table,
    Trial,
    has_fallback,
)
from sm12x_plugin.linear import op as linear
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.linear.validate import validate as validate_linear
from sm12x_plugin.mhc import op as mhc
from sm12x_plugin.mhc.args import MhcWeights, Streams
from sm12x_plugin.mhc.args import validate as validate_mhc
from sm12x_plugin.moe import op as moe
from sm12x_plugin.moe.args import Batch, MoeWeights
from sm12x_plugin.moe.validate import validate as validate_moe
from sm12x_plugin.policy.select import Baseline, Use
from sm12x_plugin.runtime.arguments import UnsupportedError
from sm12x_plugin.runtime.op import Op, for_each
from sm12x_plugin.runtime.schedules import plan_at


class CannotRunError(RuntimeError):
    def __init__(self, why: object, op: str = "moe", level: int = logging.ERROR) -> None:
        what = "experts" if op == "moe" else "dense weights"
        super().__init__(
            f"sm12x: cannot run a layer of microscaled {what}: {why}. No kernel of the engine's "
            f"reads them as the plugin keeps them. Start again with {settings.without(op)}."
        )
        self.why, self.level = str(why), level


@dataclass
class CheckedPlans:
    """A `rival` runs the baseline's kernel, for the race."""

    chooser: Chooser
    names: Names
    op: str = "moe"
    # A model's like layers share an entry.
    tables: dict[Hashable, Table] = field(default_factory=dict)
    # By the address of a layer's experts, the largest batch that they have had.
    largest: dict[int, int] = field(default_factory=dict)

    def try_moe(
        self,
        layer: MoeWeights,
        batch: Batch,
        out: torch.Tensor,
        baseline: Baseline | None = None,
        memory: torch.Tensor | None = None,
        rival: Rival | None = None,
    ) -> bool:
        """Whether `out` now has the result. If not, nothing is written and the engine is to run."""

        def describe() -> Op:
            validate_moe(layer, batch, out, may_be_packed=True)
            return moe.MoeOp(layer, batch)

        key, x = moe.signature(layer, batch, out), batch.x
        plan = self._plan(key, describe, layer.format, x, x.shape[0], baseline, rival)
        if plan and rival and len(x) > self.largest.get(layer.w2.data_ptr(), 0):
            self._size_workspace(self.tables[key, baseline], layer, batch, rival)
        if plan and out.numel():
            moe.execute(layer, batch, out, plan, memory)
        return plan is not None

    def try_linear(
        self,
        call: LinearArgs,
        dtype: torch.dtype,
        baseline: Baseline | None,
        rival: Rival | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor | None:
        """The layer's output, or None if the engine's kernel is to compute it. `out` is dense."""

        def describe() -> Op:
            validate_linear(call, None, may_be_packed=True)
            return linear.LinearOp(call.as_grouped(), dtype)

        x, weight = call.x, call.weight
        if not x.numel():
            return call.new_output(dtype) if out is None else out
        tokens = x.numel() // (x.shape[-1] * (weight.shape[0] if weight.dim() > 2 else 1))
        key = linear.signature(call, dtype)
        plan = self._plan(key, describe, call.format, x, tokens, baseline, rival)
        if plan is None:
            return None
        out, grouped = call.new_output(dtype) if out is None else out, call.as_grouped()
        linear.execute(grouped, out.view(tokens, grouped.x.shape[1], -1), plan)
        return out

    def try_mhc(
        self, weights: MhcWeights, batch: Streams, baseline: Baseline, rival: Rival
    ) -> Streams | None:
        """The result, or None if the engine's kernels are to compute it."""

        def describe() -> Op:
            validate_mhc(weights, batch)
            if not (choice := self.chooser.choose(batch.spec, None, x.device.index)).takes:
                raise DeclinedError(choice.why, logging.INFO)
            return mhc.MhcOp(weights, batch.spec)

        key, x = mhc.signature(weights, batch), batch.x
        plan = len(x) and self._plan(key, describe, MHC, x, len(x), baseline, rival)
        return mhc.execute(weights, batch, plan) if plan else None

    def takes_whole(
        self,
        call: LinearArgs,
        dtype: torch.dtype,
        baseline: Baseline | None = None,
        rival: Rival | None = None,
    ) -> bool:
        """For a dense layer that could not fall back once it has loaded, before it is claimed."""
        try:
            return self.try_linear(call, dtype, baseline, rival) is not None
        except CannotRunError as error:
            self.chooser.log(error.level, f"{self.names.theirs} runs this layer: {error.why}")
            return False

    def why_check_fails(
        self, spec: MoeSpec, dtype: torch.dtype, index: int | None, trial: Trial
    ) -> str | None:
        """For experts that could not fall back once they have loaded, before they are claimed."""
        op = moe.MoeOp.of(spec, dtype)
        like = op.like._replace(x=torch.empty_like(op.like.x, device=gpu(index)))
        key = moe.signature(op.pattern, like, like.x)
        try:
            self._plan(key, lambda: op, spec.format, like.x, 1, trial=trial)
        except CannotRunError as error:
            return error.why
        return None

    def decline(
        self,
        format: WeightFormat,
        why: object,
        level: int = logging.WARNING,
        baseline: Baseline | None = None,
    ) -> None:
        if not has_fallback(format, baseline):
            raise CannotRunError(why, self.op, level)
        self.chooser.log(level, f"{self.names.theirs} runs this layer: {why}")

    def _plan(
        self,
        key: Hashable,
        describe: Callable[[], Op],
        format: WeightFormat,
        x: torch.Tensor,
        tokens: int,
        baseline: Baseline | None = None,
        rival: Rival | None = None,
        trial: Trial | None = None,
    ) -> Any:
        """Return the variant that is to run the batch, or None if the engine's kernel is."""
        if (table := self.tables.get((key, baseline))) is None:
            if _is_capturing(x):
                self.decline(format, "it was captured before it was checked", baseline=baseline)
                return None

            def new_proof() -> Proof:
                return Proof(describe(), x.device, self.chooser, self.names, baseline, rival, trial)

            self._prove(key, new_proof, format, tokens, baseline)
            table = self.tables[key, baseline]
        elif autotuning.postponed.tasks and not _is_capturing(x):
            autotuning.postponed.run()
            table = self.tables[key, baseline]
        plan, use = plan_at(table, tokens)
        # Every rank has to call it then, and it is tuned only for the batches that it sees.
        if plan and autotuning.tunes(baseline) and autotuning.is_running():
            return None
        if use is Use.IN_GRAPHS and x.is_cuda and not torch.cuda.is_current_stream_capturing():
            return None
        if plan is None and not has_fallback(format, baseline):
            raise CannotRunError(f"a batch of {tokens} tokens is over the kernels' limit", self.op)
        return plan

    def _prove(
        self,
        key: Hashable,
        new_proof: Callable[[], Proof],
        format: WeightFormat,
        tokens: int,
        baseline: Baseline | None,
    ) -> None:
        """Fill in a new kind of layer's table. While its proof waits, the engine runs it."""

        def decline(error: Exception) -> None:
            self.decline(format, str(error), getattr(error, "level", logging.WARNING), baseline)
            self.tables[key, baseline] = TO_THE_ENGINE

        def finish() -> None:
            try:
                self.tables[key, baseline] = proof.table()
            except DeclinedError as error:
                decline(error)

        try:
            proof = new_proof()
        except (UnsupportedError, DeclinedError) as error:
            decline(error)
            return
        proof.check(tokens)
        # An input that comes quantized has no race of its own, and goes by one that may be waiting.
        is_behind = autotuning.tunes(baseline) and autotuning.postponed.tasks
        if is_behind or proof.must_wait():
            self.tables[key, baseline] = TO_THE_ENGINE
            autotuning.postponed.tasks.append(autotuning.Task(proof.must_wait, finish))
        else:
            finish()

    def _size_workspace(self, table: Table, layer: MoeWeights, batch: Batch, rival: Rival) -> None:
        """Run the engine's kernel on the largest part of this batch that it would keep.

        An engine sizes a workspace by the largest batch of its warm-up, which may be ours, and then
        locks it. Each layer does this, as a draft's have a workspace of their own.
        """
        if _is_capturing(batch.x) or autotuning.is_running():
            return
        tokens, address = len(batch.x), layer.w2.data_ptr()
        seen, self.largest[address] = self.largest.get(address, 0), tokens
        if kept := [most for most, (plan, _) in table if not plan and seen < most < tokens]:
            rival(layer, for_each(batch, lambda rows: rows[: kept[-1]]))


def _is_capturing(x: torch.Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()
