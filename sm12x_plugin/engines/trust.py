"""The start-up check: an engine runs only the variants that matched the reference on this card."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from sm12x_plugin.common.device import device_of
from sm12x_plugin.common.limits import MX_BLOCK
from sm12x_plugin.common.verdict import Audit, Plan
from sm12x_plugin.engines.log import Log
from sm12x_plugin.linear import execute as linear_execute
from sm12x_plugin.linear import plan as linear_plan
from sm12x_plugin.linear import selfcheck as linear_selfcheck
from sm12x_plugin.linear.call import Call
from sm12x_plugin.moe import execute as moe_execute
from sm12x_plugin.moe import layer as moe_layer
from sm12x_plugin.moe import plan as moe_plan
from sm12x_plugin.moe import selfcheck as moe_selfcheck


@dataclass
class Trust:
    """Each method gives the planner's choice, or its stand-in, or None for the engine's kernel."""

    log: Log
    # What the log calls our kernels in this engine, and the engine's own.
    ours: str
    theirs: str
    # By call signature, so that a model's identical layers are checked once.
    checked: dict[Hashable, dict[Plan, Plan]] = field(default_factory=dict)
    # A cheaper key than the signature, for calls that go to the engine once they are checked.
    layers_seen: set[Hashable] = field(default_factory=set)

    def moe_plan(self, layer: moe_layer.Layer, batch: moe_layer.Batch) -> moe_plan.Plan | None:
        def check() -> dict[Plan, Plan]:
            sizes = f"E={shape.experts}, H={shape.hidden}, I={shape.inner}"
            which = f"FP8 MoE ({sizes}, {layer.quantization(layer.a1_scale).value} scales)"
            if shape.block == MX_BLOCK:
                which = f"{'MXFP4' if shape.packed else 'MXFP8'} MoE ({sizes})"
            return self._report(which, moe_selfcheck.audit(layer, batch))

        tokens, top_k = batch.topk_ids.shape
        shape = layer.shape(top_k)
        plan = moe_plan.plan_for(shape, tokens, device_of(batch.x.device))
        return self._trusted(moe_execute.signature(layer, batch), batch.x, check).get(plan)

    def linear_plan(
        self, call: Call, out: torch.Tensor, most_tokens: int | None = None
    ) -> linear_plan.Plan | None:
        """Variants that serve only batches over `most_tokens` are neither built nor checked."""

        def check() -> dict[Plan, Plan]:
            n, k, block, groups = call.shape
            grouped = f"{groups} groups, " if groups > 1 else ""
            which = f"FP8 linear ({grouped}N={n}, K={k}, blocks of {block[0]}x{block[1]})"
            when = f" in CUDA graphs of up to {most_tokens} tokens" if most_tokens else ""
            return self._report(which, linear_selfcheck.audit(call, out.dtype, most_tokens), when)

        trusted = self._trusted((linear_execute.signature(call, out), most_tokens), out, check)
        return trusted.get(linear_plan.plan_for(call.shape, len(out), device_of(out.device)))

    def _trusted(
        self, key: Hashable, x: torch.Tensor, check: Callable[[], dict[Plan, Plan]]
    ) -> dict[Plan, Plan]:
        if key not in self.checked:
            if x.is_cuda and torch.cuda.is_current_stream_capturing():
                message = f"{self.theirs} runs a layer that was captured before it was checked"
                self.log(logging.WARNING, message)
                return {}
            self.checked[key] = check()
        return self.checked[key]

    def _report(self, which: str, audit: Audit, when: str = "") -> dict[Plan, Plan]:
        verdicts, trusted = audit
        for verdict in verdicts:
            if not verdict.passed:
                plain = verdict.plan.plain()
                instead = plain if plain in trusted.values() else self.theirs
                self.log(
                    logging.ERROR,
                    f"SELF-CHECK FAILED on this GPU for {which}. {verdict}. That variant will "
                    f"never run; {instead} takes its batches. Please report this.",
                )
        if trusted:
            variants = ", ".join(map(str, trusted.values()))
            message = f"{which} runs on {self.ours}{when}; self-check passed for {variants}"
            self.log(logging.INFO, message)
        return trusted
