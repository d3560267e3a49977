"""Stops SGLang, before weights load, from using a backend that the card cannot run."""

import logging
import os

from sm12x_plugin.checkpoint.formats import MX_FORMATS, Format
from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.common.capability import Capability
from sm12x_plugin.engines.sglang.launcher import Launch
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.policy import gates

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


def working_runner(experts: Format, *capabilities: Capability) -> str | None:
    """A MoE runner of SGLang's for experts in this format, on all of these cards."""
    choices = {Format.NVFP4: _NVFP4_RUNNERS, Format.MXFP4: _MXFP4_RUNNERS, Format.MXFP8: {}}
    return _first_that_runs(choices[experts], capabilities) if experts in choices else "triton"


def _first_that_runs(choices: dict[str, gates.Kernel], cards: tuple[Capability, ...]) -> str | None:
    return next((name for name, kernel in choices.items() if all(map(kernel.runs_on, cards))), None)


def converts_mxfp8() -> bool:
    """SGLang's opt-in to requantize MXFP8 to FP8 blocks as it loads."""
    return os.environ.get("SGLANG_FORCE_MXFP8_BLOCK_CONVERT", "").lower() in ("1", "true")


def _refusal(launch: Launch, name: str, kernel: gates.Kernel | None) -> str | None:
    for capability, card in launch.cards.items():
        if kernel and (refusal := kernel.refusal(name, capability)):
            return f"on {card}, {refusal}"
    return None


def _expert_format(model: Model, quantization: str | None) -> Format | None:
    """--quantization overrides the checkpoint, and names the format of older ModelOpt exports."""
    named = {"mxfp8": Format.MXFP8, "modelopt_fp4": Format.NVFP4}
    return model.experts and named.get(quantization or "", model.experts.scheme.format)


def check_fp4_gemm(launch: Launch) -> None:
    backend = launch.raw.fp4_gemm_runner_backend
    if refusal := _refusal(launch, f"--fp4-gemm-backend {backend}", FP4_GEMMS.get(backend)):
        other = _first_that_runs(FP4_GEMMS, tuple(launch.cards))
        remedy = f"Use --fp4-gemm-backend {other}." if other else "SGLang has none for this card."
        raise ValueError(f"sm12x: {refusal}. {remedy}")


def check_moe_runners(launch: Launch) -> None:
    _check_moe_runner(launch, "moe_runner_backend")
    _check_moe_runner(launch, "speculative_moe_runner_backend")


def _check_moe_runner(launch: Launch, field: str) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    runner, flag = getattr(launch.resolved, field), f"--{field.replace('_', '-')}"
    refusal = _refusal(launch, f"{flag} {runner}", MOE_RUNNERS.get(runner))
    if refusal is None:
        return
    asked_for = runner == getattr(launch.raw, field)
    experts = _expert_format(launch.model, launch.resolved.quantization)
    if experts is None and not asked_for:
        return  # No layer will use it.
    other = working_runner(experts or Format.UNQUANTIZED, *launch.cards)
    remedy = ""
    if other is None and experts in MX_FORMATS:
        problem = launch.mx_problem()
        other, remedy = (None, _without_mx_kernel(problem)) if problem else ("triton", "")
    if other is None:
        raise ValueError(f"sm12x: {refusal}. SGLang has no other for {experts} experts. {remedy}")
    if asked_for:
        raise ValueError(f"sm12x: {refusal}. Use {flag} {other}.")
    declare_resolution(launch.raw, "sm12x", **{field: other})
    log_once(logging.INFO, f"gate: {other} replaces SGLang's default, because {refusal}")


def check_mxfp8_experts(launch: Launch) -> None:
    """SGLang says as much itself, once it has loaded all of the weights."""
    experts = _expert_format(launch.model, launch.resolved.quantization)
    if experts is not Format.MXFP8 or converts_mxfp8():
        return
    if launch.resolved.moe_runner_backend.startswith("lora_"):
        return  # Those lay out the weights themselves.
    if refusal := _refusal(launch, "SGLang's MXFP8 MoE", gates.SGLANG_MXFP8_MOE):
        if problem := launch.mx_problem():
            raise ValueError(f"sm12x: {refusal}. {_without_mx_kernel(problem)}")
        if launch.resolved.moe_runner_backend not in ("auto", "triton"):
            raise ValueError(f"sm12x: {refusal}. Use --moe-runner-backend triton.")


def _without_mx_kernel(problem: str) -> str:
    return (
        f"Nor can the plugin's kernel run them: {problem}. Serve the model with vLLM, which has "
        "weight-only kernels, or use an FP8 checkpoint."
    )
