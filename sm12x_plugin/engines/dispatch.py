"""The start-up check: an engine runs only the variants that matched the reference on this card."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import torch

from sm12x_plugin.core import settings
from sm12x_plugin.core.layers import MX_BLOCK
from sm12x_plugin.engines.contract import Log
from sm12x_plugin.linear import op as linear_execute
from sm12x_plugin.linear import plan as linear_plan
from sm12x_plugin.linear import selfcheck as linear_selfcheck
from sm12x_plugin.linear.args import LinearArgs
from sm12x_plugin.linear.op import execute
from sm12x_plugin.linear.validate import validate
from sm12x_plugin.moe import args as moe_layer
from sm12x_plugin.moe import op as moe_execute
from sm12x_plugin.moe import plan as moe_plan
from sm12x_plugin.moe import selfcheck as moe_selfcheck
from sm12x_plugin.policy.ops import MOST_TOKENS_BEFORE_HANDOVER, Options
from sm12x_plugin.policy.rivals import Rival
from sm12x_plugin.runtime.arguments import UnsupportedError
from sm12x_plugin.runtime.device import Device, device_of
from sm12x_plugin.verify.selfcheck import CheckReport, Plan


def cannot_run_mx(why: object) -> RuntimeError:
    return RuntimeError(
        f"sm12x: cannot run a layer of MX experts: {why}. No kernel of the engine's reads them as "
        f"they were loaded, so start again with {settings.OPS}=linear."
    )


@dataclass
class Trust:
    """Each method gives the planner's choice, or its stand-in, or None for the engine's kernel."""

    log: Log
    # What the log calls our kernels in this engine, and the engine's own.
    ours: str
    theirs: str
    options: Callable[[], Options | None] = Options.if_enabled
    # By call signature, so that a model's identical layers are checked once.
    checked: dict[Hashable, dict[Plan, Plan]] = field(default_factory=dict)
    # A cheaper key than the signature, for calls that go to the engine once they are checked.
    layers_seen: set[Hashable] = field(default_factory=set)

    def leaves_to(self, rival: Rival, name: Callable[[], str], device: torch.device) -> bool:
        """Whether tuning found the engine's kernel the faster. The log then says so.

        Every call asks, so the layer's name is made only if there is something to look up.
        """
        tuning = device_of(device).tuning
        options = self.options() if tuning.faster_peers else None
        if problem := options and rival.problem(name(), tuning, options):
            self.log(logging.INFO, f"{self.theirs} runs this layer: {problem}")
        return bool(problem)

    def moe_plan(self, layer: moe_layer.MoeWeights, batch: moe_layer.Batch) -> moe_plan.Plan | None:
        """The engine has no kernel for MX weights in our layout, so for them it is never None."""

        def check() -> dict[Plan, Plan]:
            self._note_tuning(shape.name, device)
            audit = moe_selfcheck.audit(layer, batch)
            sizes = f"E={shape.experts}, H={shape.hidden}, I={shape.inner}"
            if shape.block != MX_BLOCK:
                which = f"FP8 MoE ({sizes}, {layer.quantization(layer.a1_scale).value} scales)"
                return self._report(which, audit, self.theirs)
            # The sorted kernels take a batch of any size.
            spare = next((plan for plan in audit.trusted.values() if not plan.decode), None)
            if spare is None:
                raise cannot_run_mx(f"SELF-CHECK FAILED on this GPU ({audit.results[-1]})")
            which = f"{'MXFP4' if shape.packed else 'MXFP8'} MoE ({sizes})"
            planned = moe_plan.reachable_plans(shape, device)
            return dict.fromkeys(planned, spare) | self._report(which, audit, str(spare))

        tokens, top_k = batch.topk_ids.shape
        shape, device = layer.shape(top_k), device_of(batch.x.device)
        trusted = self._trusted(moe_execute.signature(layer, batch), batch.x, check)
        if not trusted and shape.block == MX_BLOCK:
            raise cannot_run_mx("it was captured before it was checked")
        return trusted.get(moe_plan.plan_for(shape, tokens, device))

    def linear_plan(
        self, call: LinearArgs, out: torch.Tensor, most_tokens: int | None = None
    ) -> linear_plan.Plan | None:
        """Variants that serve only batches over `most_tokens` are neither built nor checked."""

        def check() -> dict[Plan, Plan]:
            self._note_tuning(call.shape.name, device)
            n, k, block, groups = call.shape
            grouped = f"{groups} groups, " if groups > 1 else ""
            which = f"FP8 linear ({grouped}N={n}, K={k}, blocks of {block[0]}x{block[1]})"
            when = f" in CUDA graphs of up to {most_tokens} tokens" if most_tokens else ""
            plans = linear_plan.reachable_plans(call.shape, device, most_tokens)
            audit = linear_selfcheck.audit(call, out.dtype, plans)
            return self._report(which, audit, self.theirs, when)

        device = device_of(out.device)
        trusted = self._trusted((linear_execute.signature(call, out), most_tokens), out, check)
        return trusted.get(linear_plan.plan_for(call.shape, len(out), device))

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

    def _note_tuning(self, shape: str, device: Device) -> None:
        if shape in device.tuning.plans:
            self.log(logging.INFO, f"{shape} was tuned; its plans are in {device.tuning.path}")

    def _report(
        self, which: str, audit: CheckReport, stand_in: str, when: str = ""
    ) -> dict[Plan, Plan]:
        results, trusted = audit
        for result in results:
            if not result.passed:
                instead = trusted.get(result.plan, stand_in)
                self.log(
                    logging.ERROR,
                    f"SELF-CHECK FAILED on this GPU for {which}. {result}. That variant will "
                    f"never run; {instead} takes its batches. Please report this.",
                )
        if trusted:
            variants = ", ".join(map(str, trusted.values()))
            message = f"{which} runs on {self.ours}{when}; self-check passed for {variants}"
            self.log(logging.INFO, message)
        return trusted


def try_linear(
    trust: Trust, call: LinearArgs, dtype: torch.dtype, rival: Rival | None
) -> torch.Tensor | None:
    """The layer's output, or None if the engine's own kernel is to compute it.

    `rival` is that kernel. A native one gets the large batches, and those outside a CUDA graph:
    there a launch from Python costs more than our kernel saves. One that was measured faster
    gets them all. That is decided here, inside the op, so no compiled graph depends on it.
    """
    hands_over = rival is not None and rival.is_native
    x, weight = call.x, call.weight
    if hands_over and x.numel() > MOST_TOKENS_BEFORE_HANDOVER * weight.shape[-1]:
        return None
    # Engines run a batch once before they capture it, and that is when it can be checked.
    only_check = hands_over and x.is_cuda and not torch.cuda.is_current_stream_capturing()
    layer = weight.shape, x.dtype, call.bias is None
    if only_check and layer in trust.layers_seen:
        return None

    try:
        validate(call, None, may_be_packed=True)
    except UnsupportedError as error:
        trust.log(logging.WARNING, f"{trust.theirs} runs this block-FP8 linear layer: {error}")
        return None
    out = call.new_output(dtype)
    if out.numel() == 0:
        return out
    call = call.as_grouped()
    if rival and trust.leaves_to(rival, lambda: call.shape.name, x.device):
        trust.layers_seen.add(layer)
        return None
    rows = out.view(*call.x.shape[:2], -1)
    plan = trust.linear_plan(call, rows, MOST_TOKENS_BEFORE_HANDOVER if hands_over else None)
    trust.layers_seen.add(layer)
    if plan is None or only_check:
        return None
    execute(call, rows, plan)
    return out
