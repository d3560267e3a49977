"""Stops SGLang, before weights load, from using a backend that the card cannot run."""

import functools
import logging
import os

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core import formats
from sm12x_plugin.core.capability import Capability, Card, is_sm12x
from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.core.packages import version_of
from sm12x_plugin.engines.hooks import Feature
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.hooks import SHARED_MXFP4
from sm12x_plugin.engines.sglang.server_args import (
    FORMAT_DEFAULTS,
    MODEL_DEFAULTS,
    ServerArgsView,
    at_step,
)
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.policy import gates
from sm12x_plugin.policy.decide import Baseline, decide

FP4_GEMMS = {
    "flashinfer_cutlass": gates.CUTLASS_FP4_GEMM,
    "flashinfer_cudnn": gates.CUDNN_FP4_GEMM,
    "flashinfer_cutedsl": gates.CUTE_DSL_NVFP4_GEMM,
    "flashinfer_trtllm": gates.TRTLLM_FP4_GEMM,
    "marlin": gates.MARLIN_NVFP4,
}
MOE_RUNNERS = {
    "flashinfer_trtllm": gates.TRTLLM_MOE,
    "flashinfer_trtllm_routed": gates.TRTLLM_MOE,
    "experimental_sgl_trtllm": gates.TRTLLM_MOE,
    "flashinfer_cutedsl": gates.CUTE_DSL_MOE,
    "flashinfer_mxfp4": gates.FLASHINFER_MXFP4_MOE,
}
_NVFP4_RUNNERS = {"flashinfer_cutlass": gates.CUTLASS_NVFP4_MOE, "marlin": gates.MARLIN_NVFP4}
_MXFP4_RUNNERS = {"flashinfer_mxfp4": gates.FLASHINFER_MXFP4_MOE}


def working_runner(experts: WeightFormat, *capabilities: Capability) -> str | None:
    """Return a MoE runner that takes experts in this format on all of these cards."""
    choices = {"nvfp4": _NVFP4_RUNNERS, "mxfp4": _MXFP4_RUNNERS, "mxfp8": {}}.get(experts.name)
    return "triton" if choices is None else _first_that_runs(choices, capabilities)


def _first_that_runs(choices: dict[str, gates.Gate], cards: tuple[Capability, ...]) -> str | None:
    return next((name for name, kernel in choices.items() if all(map(kernel.runs_on, cards))), None)


def converts_mxfp8() -> bool:
    """Return whether the user has SGLang requantize MXFP8 to FP8 blocks as it loads."""
    return os.environ.get("SGLANG_FORCE_MXFP8_BLOCK_CONVERT", "").lower() in ("1", "true")


def _refusal(view: ServerArgsView, name: str, kernel: gates.Gate | None) -> str | None:
    for capability, card in view.cards.items():
        if kernel and (refusal := kernel.refusal(name, capability)):
            return f"on {card}, {refusal}"
    return None


def _expert_format(model: Model, quantization: str | None) -> WeightFormat | None:
    """Return the experts' format. --quantization overrides the checkpoint's, or supplies it."""
    named = {"mxfp8": formats.MXFP8, "modelopt_fp4": formats.NVFP4}
    return model.experts and named.get(quantization or "", model.experts.format)


def check_weights(view: ServerArgsView) -> None:
    if refusal := gates.e5m2_refusal(view.model):
        raise ValueError(f"sm12x: {refusal} {gates.E5M2_REMEDY}")


def keep_shared_expert_apart(view: ServerArgsView) -> None:
    """Keep SGLang from loading a 16-bit shared expert into a quantized slot, which gives NaN."""
    experts = view.model.experts
    if not (experts and experts.format.bits < 16) or view.resolved.disable_shared_experts_fusion:
        return
    try:
        in_16_bits = view.model.has_16_bit_shared_expert()
    except CheckpointError:
        return
    if in_16_bits:
        view.declare(disable_shared_experts_fusion=True)
        log_once(logging.INFO, f"gate: the 16-bit shared expert is not fused into {experts.format}")


def check_fp4_gemm(view: ServerArgsView) -> None:
    backend = view.raw.fp4_gemm_runner_backend
    if refusal := _refusal(view, f"--fp4-gemm-backend {backend}", FP4_GEMMS.get(backend)):
        other = _first_that_runs(FP4_GEMMS, tuple(view.cards))
        remedy = f"Use --fp4-gemm-backend {other}." if other else "SGLang has none for this card."
        raise ValueError(f"sm12x: {refusal}. {remedy}")


def check_moe_runner(view: ServerArgsView, field: str = "moe_runner_backend") -> None:
    runner, flag = getattr(view.resolved, field), f"--{field.replace('_', '-')}"
    experts = _expert_format(view.model, view.resolved.quantization)
    # Before 1.0, ModelOpt's NVFP4 layers take "auto" for this one, on any card with FP4.
    is_nvfp4 = experts and experts.name == "nvfp4" and view.model.producer == "modelopt"
    if is_nvfp4 and runner == "auto" and view.capability > (10, 9) and compat.ENGINE.is_among("<1"):
        runner = "flashinfer_trtllm"
    refusal = _refusal(view, f"{flag} {runner}", MOE_RUNNERS.get(runner))
    if refusal is None:
        return
    asked_for = runner == getattr(view.raw, field)
    if experts is None and not asked_for:
        return  # No layer will use it.
    other = working_runner(experts or formats.UNQUANTIZED, *view.cards)
    remedy = ""
    if other is None and experts and experts.is_mx:
        reason = view.why_no_mx()
        other, remedy = (None, _without_mx_kernel(reason)) if reason else ("triton", "")
    if other is None:
        raise ValueError(f"sm12x: {refusal}. SGLang has no other for {experts} experts. {remedy}")
    if asked_for:
        raise ValueError(f"sm12x: {refusal}. Use {flag} {other}.")
    view.declare(**{field: other})
    log_once(logging.INFO, f"gate: {other} replaces SGLang's default, because {refusal}")


check_draft_runner = functools.partial(check_moe_runner, field="speculative_moe_runner_backend")


def check_mxfp8_experts(view: ServerArgsView) -> None:
    """Refuse MXFP8 experts that nothing can run, as SGLang would once they had all loaded."""
    experts = _expert_format(view.model, view.resolved.quantization)
    if not (experts and experts.name == "mxfp8") or converts_mxfp8():
        return
    if view.resolved.moe_runner_backend.startswith("lora_"):
        return  # Those lay out the weights themselves.
    if refusal := _refusal(view, "SGLang's MXFP8 MoE", gates.SGLANG_MXFP8_MOE):
        if reason := view.why_no_mx():
            raise ValueError(f"sm12x: {refusal}. {_without_mx_kernel(reason)}")
        if view.resolved.moe_runner_backend not in ("auto", "triton"):
            raise ValueError(f"sm12x: {refusal}. Use --moe-runner-backend triton.")


def shape_refusal(runner: str, model: Model, capability: Capability, width: int) -> str | None:
    """Return why a runner of SGLang's rejects experts whose share on a rank is this wide."""
    if model.experts is None or not is_sm12x(capability) or model.model_type == "gpt_oss":
        return None  # GPT-OSS's own method pads its experts.
    kind, hidden = model.experts.format.name, model.hidden or 0
    # FlashInfer pads only the NVFP4 experts that have no gate.
    is_gated_nvfp4 = kind == "nvfp4" and "relu2" not in model.experts.activation
    if is_gated_nvfp4 and runner in ("auto", "flashinfer_cutlass"):
        return gates.nvfp4_shape_refusal(hidden, width)
    if kind == "mxfp4" and runner == "flashinfer_mxfp4" and (hidden % 128 or width % 128):
        return f"{runner} needs experts in multiples of 128, and a rank's are {hidden} x {width}"
    return None


def launch_shape_refusal(view: ServerArgsView) -> str | None:
    runner, experts = view.resolved.moe_runner_backend, view.model.experts
    width = view.experts_spec(experts).inner if experts else 0
    return shape_refusal(runner, view.model, view.capability, width)


def check_expert_shapes(view: ServerArgsView) -> None:
    """Refuse experts whose shape or format the launch's final runner cannot take."""
    flags, experts = view.resolved, view.model.experts
    is_nvfp4 = experts and experts.format.is_nvfp4
    # The plugin takes such NVFP4 experts whole, behind that same runner.
    if (refusal := launch_shape_refusal(view)) and not (is_nvfp4 and view.plugin_takes_nvfp4()):
        raise ValueError(f"sm12x: {refusal}. Use --ep-size {flags.tp_size}.")
    is_mxfp4 = experts and experts.format.name == "mxfp4" and view.model.producer == "native"
    on_triton = flags.moe_runner_backend == "triton" and is_sm12x(view.capability)
    if reason := is_mxfp4 and on_triton and view.why_no_mx():
        raise ValueError(
            "sm12x: SGLang's Triton kernel would read MXFP4 experts as FP8. Nor can the plugin's "
            f"kernel run them: {reason}. Use --moe-runner-backend auto."
        )


def _without_mx_kernel(reason: str) -> str:
    return (
        f"Nor can the plugin's kernel run them: {reason}. Serve the model with vLLM, which has "
        "weight-only kernels, or use an FP8 checkpoint."
    )


def mx_baseline(runner: str, capability: Capability) -> Baseline:
    """Return the baseline for a runner of MX experts. FlashInfer's is weight-only on Hopper."""
    native = capability >= (10, 0)
    return compat.ENGINE.identify(runner, runner, native=native, weight_only=not native)


def choose_mx_runner(view: ServerArgsView) -> None:
    """Move MX experts to the Triton runner, and so to our kernels, unless the user chose one."""
    runner, experts = view.resolved.moe_runner_backend, view.model.experts
    is_default = view.raw.moe_runner_backend == "auto" and runner in MOE_RUNNERS
    if not (is_default and experts and experts.format.is_mx):
        return
    reason = view.why_no_mx() or _why_runner_stays(view, view.experts_spec(experts), runner)
    if reason:
        log_once(logging.INFO, f"SGLang's own runner has the MX experts: {reason}")
    else:
        view.declare(moe_runner_backend="triton")
        log_once(logging.INFO, f"the plugin's kernels run the MX experts, in place of {runner}")


def _why_runner_stays(view: ServerArgsView, spec: MoeSpec, runner: str) -> str | None:
    """Return why SGLang's runner is to keep MX experts, or None if our kernels take them."""
    from sm12x_plugin.engines import trial
    from sm12x_plugin.engines.sglang.server import LAUNCHER

    card, index = view.capability, view.resolved.base_gpu_id
    baseline = None if launch_shape_refusal(view) else mx_baseline(runner, card)
    is_readable = runner == "flashinfer_mxfp4" and is_sm12x(card) and baseline
    if is_readable and not ("moe" in view.options.prefer or SHARED_MXFP4.why_off()):
        return (
            f"{runner} stays, and gives the plugin's kernels the batches on which they are faster"
        )
    if view.resolved.nnodes > 1:
        # Each node has a launcher and a tuning file, and the launchers cannot ask each other.
        decision = decide(spec, Card(card, version_of("triton")), view.options, baseline)
    else:
        if baseline:
            LAUNCHER.race_before_loading(spec, baseline, index)
        decision = LAUNCHER.decide(spec, baseline, index)
        LAUNCHER.show_results()
    return trial.why_fails(compat.ENGINE, spec, "native", index) if decision.takes else decision.why


FEATURE = Feature(
    compat.ENGINE,
    "the gates on GEMM and MoE backends",
    (
        # At once, because the steps that follow size memory and graphs by the runner.
        at_step(
            MODEL_DEFAULTS,
            "FP4 GEMM and MoE backends are not checked against the card",
            check_weights,
            keep_shared_expert_apart,
            check_fp4_gemm,
            check_moe_runner,
            check_draft_runner,
            choose_mx_runner,
        ),
        at_step(
            FORMAT_DEFAULTS,
            "some experts fail on all but sm_10x, and only once their weights have loaded",
            check_moe_runner,
            check_draft_runner,
            check_mxfp8_experts,
            choose_mx_runner,
            check_expert_shapes,
        ),
    ),
    needs=tuple(compat.LAUNCHER),
)
