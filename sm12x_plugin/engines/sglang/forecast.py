"""Doctor's answers for SGLang."""

import os
from collections.abc import Iterator
from dataclasses import replace

from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.model import Experts
from sm12x_plugin.checkpoint.quantization import FP8_FORMATS, MX_FORMATS, Format
from sm12x_plugin.core.capability import has_fp8, is_sm12x
from sm12x_plugin.engines import source
from sm12x_plugin.engines.sglang import compat, features, gates, selection
from sm12x_plugin.policy import config_rules, ops
from sm12x_plugin.policy import gates as table
from sm12x_plugin.policy.deployment import NONE, OURS, UNKNOWN, Deployment, Pick, Setting, Trap
from sm12x_plugin.policy.rivals import Rival

ENGINE, FEATURES = compat.ENGINE, features.ALL
NAME, PACKAGE = ENGINE.title, ENGINE.package
ALLOW_LIST = "SGLANG_PLUGINS"

# SGLang's other overrides for DeepSeek-V4 on sm_12x, which the plugin leaves alone.
V4_OVERRIDES = (
    Setting("SGLANG_OPT_USE_TOPK_V2", "0", "it needs more shared memory than the card has"),
    Setting("SGLANG_OPT_USE_TILELANG_MHC_PRE", "0", "that kernel is kept off these cards"),
    Setting("SGLANG_OPT_DEEPGEMM_HC_PRENORM", "0", "its TF32 product is less accurate"),
    Setting("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1", "0 tries a capable DeepGEMM's indexer"),
    Setting("SGLANG_OPT_USE_TILELANG_INDEXER", "1", "0 goes with 0 for the one above"),
)
_DEEP_GEMM_FOR_SM12X = (
    "fp8_einsum",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "transform_sf_into_required_layout",
)


class _Build:
    """A `policy.switches.Build`, from files."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.model, self.capability = deployment.model, deployment.capability

    def has_capable_deep_gemm(self) -> bool:
        return _deep_gemm_exports(*_DEEP_GEMM_FOR_SM12X)

    def plugin_serves_wo_a(self) -> bool:
        return selection.serves_wo_a(self.capability, self.deployment.options)

    def stored_wo_a_dtype(self) -> str | None:
        return files.stored_dtype(self.deployment.checkpoint.folder, ".wo_a.weight")


def command(model: str, ranks: int) -> list[str]:
    return ["sglang", "serve", "--model-path", model, "--plugin", "sm12x", "--tp-size", str(ranks)]


def expert_parallel_flags(ranks: int) -> tuple[str, ...]:
    return "--ep-size", str(ranks)


def refines_blocks(deployment: Deployment) -> bool:
    model, experts = deployment.model, deployment.model.experts
    if not (experts and experts.scheme.block and model.producer == "native"):
        return False
    sizes = experts.inner, model.hidden or 0
    is_whole = all(size % side == 0 for size in sizes for side in experts.scheme.block)
    return is_whole and ENGINE.is_among(">=1.0")


def picks(deployment: Deployment) -> list[Pick]:
    experts = deployment.model.experts
    dense = [_dense(each)._replace(layer=name) for name, each in deployment.by_dense_format()]
    return [*([_experts(deployment, experts)] if experts else []), *dense]


def settings(deployment: Deployment) -> Iterator[Setting]:
    for rule in config_rules.SGLANG:
        if decision := rule.decide(_Build(deployment), _explicit(rule.variable)):
            yield Setting(rule.variable, str(int(decision.on)), decision.why)
    if config_rules.is_v4_on_sm12x(deployment.model, deployment.capability):
        for variable, value, why in V4_OVERRIDES:
            if (explicit := _explicit(variable)) is None:
                yield Setting(variable, value, f"SGLang's own override: {why}")
            else:
                yield Setting(variable, str(int(explicit)), "that is your own setting")


def traps(deployment: Deployment) -> Iterator[Trap]:
    experts = deployment.model.experts
    if experts and (pick := _experts(deployment, experts)).with_plugin == NONE:
        whole = _experts(replace(deployment, expert_parallel=True), experts)
        yield Trap(
            "no-moe-kernel",
            f"SGLang cannot serve experts in {experts.scheme} here: {pick.why}.",
            "Use vLLM, which has weight-only kernels, or a checkpoint in another format."
            if whole.with_plugin == NONE
            else f"Pass {' '.join(expert_parallel_flags(deployment.ranks))}.",
        )


def _experts(deployment: Deployment, experts: Experts) -> Pick:
    capability, kind = deployment.capability, experts.scheme.format
    theirs = _stock_runner(deployment, experts)
    if kind in MX_FORMATS:
        return _mx_experts(deployment, experts, theirs)
    refusal = theirs in gates.MOE_RUNNERS and gates.MOE_RUNNERS[theirs].refusal(theirs, capability)
    runner = gates.working_runner(kind, capability) or NONE if refusal else theirs
    if misfit := _shape_refusal(deployment, experts, runner):
        return Pick("moe", NONE, NONE, misfit)
    if refusal:
        return Pick("moe", theirs, runner, refusal)
    problem = deployment.moe_problem(experts) or selection.EXPERTS.why_off()
    is_split = deployment.expert_block(experts) != experts.scheme.block
    if is_split and (problem or not refines_blocks(deployment)):
        return Pick("moe", UNKNOWN, UNKNOWN, "a rank's share splits a scale block")
    problem = problem or Rival(PACKAGE, "triton").forecast(deployment, experts, fuses_shared=True)
    if problem or theirs != "triton":
        return Pick("moe", theirs, theirs, problem or "the plugin serves only the Triton runner")
    return Pick("moe", theirs, OURS, deployment.moe_reason(experts))


def _mx_experts(deployment: Deployment, experts: Experts, theirs: str) -> Pick:
    misfit = _shape_refusal(deployment, experts, theirs)
    native = None if misfit else gates.if_native(theirs, deployment.capability)
    problem = deployment.moe_problem(experts) or selection.producer_problem(deployment.model)
    problem = problem or selection.MX_EXPERTS.why_off()
    if experts.scheme.format is Format.MXFP8 and deployment.capability < (10, 0):
        problem = problem or "it refuses MXFP8 checkpoints below capability 10.0"
    elif theirs in gates.MOE_RUNNERS:
        problem = problem or ops.native_mx_problem(native, deployment.options)
    elif theirs == UNKNOWN:
        problem = problem or "SGLang's default for these experts is not restated here"
    theirs = NONE if misfit else theirs
    if problem:
        return Pick("moe", theirs, theirs, problem)
    return Pick("moe", theirs, OURS, misfit or deployment.moe_reason(experts))


def _shape_refusal(deployment: Deployment, experts: Experts, runner: str) -> str | None:
    width = experts.inner // deployment.expert_ranks
    return gates.shape_refusal(runner, deployment.model, deployment.capability, width)


def _stock_runner(deployment: Deployment, experts: Experts) -> str:
    """SGLang has defaults by model on sm_10x, and by producer for FP4, that are not restated."""
    model, capability, kind = deployment.model, deployment.capability, experts.scheme.format
    if model.is_v4 and model.producer == "native":
        if kind is Format.NVFP4:
            return "flashinfer_trtllm_routed"
        if kind is Format.MXFP4 and table.FLASHINFER_MXFP4_MOE.runs_on(capability):
            return "flashinfer_mxfp4"
    if kind is Format.MXFP8 and not selection.producer_problem(model):
        runs = gates.converts_mxfp8() or table.SGLANG_MXFP8_MOE.runs_on(capability)
        return UNKNOWN if runs else NONE
    if kind is Format.NVFP4 and model.producer == "modelopt" and is_sm12x(capability):
        return "flashinfer_cutlass"
    is_fp8 = kind in FP8_FORMATS and not experts.scheme.weight_only and has_fp8(capability)
    if capability[0] != 10 and (is_fp8 or kind is Format.UNQUANTIZED):
        return "triton"
    return UNKNOWN


def _dense(deployment: Deployment) -> Pick:
    scheme, capability = deployment.model.dense, deployment.capability
    theirs = UNKNOWN
    if scheme.format is Format.UNQUANTIZED:
        theirs = "torch"
    elif scheme.format is Format.NVFP4 and not scheme.weight_only and capability >= (8, 0):
        by_major = {8: "marlin", 9: "marlin", 10: "flashinfer_cutedsl"}
        theirs = by_major.get(capability[0], "flashinfer_cutlass")
    elif scheme.format is Format.NVFP4 and is_sm12x(capability):
        theirs = "marlin"
    elif scheme.block and not scheme.weight_only and (is_sm12x(capability) or capability == (8, 9)):
        theirs = "cutlass" if is_sm12x(capability) and scheme.block[1] == 128 else "triton"
    elif scheme.format in FP8_FORMATS and not scheme.block and has_fp8(capability):
        theirs = "its scaled FP8 GEMM"
    problem = deployment.linear_problem() or selection.LINEAR.why_off()
    if not problem and scheme.block and scheme.ue8m0 and scheme.block[1] != 128:
        problem = "the plugin's kernel does not round activation scales to powers of two"
    if not problem and _explicit("SGLANG_OPT_MOE_QUANT_ONCE"):
        problem = "SGLANG_OPT_MOE_QUANT_ONCE works only with SGLang's own"
    return Pick("dense", theirs, theirs if problem else OURS, problem or deployment.linear_reason())


def _explicit(variable: str) -> bool | None:
    value = os.environ.get(variable)
    return value.lower() in ("1", "true", "yes", "y") if value else None


def _deep_gemm_exports(*names: str) -> bool:
    """SGLang's own test, read from the package's source."""
    folder = source.package_folder("deep_gemm")
    if folder is None or _explicit("SGLANG_ENABLE_JIT_DEEPGEMM") is False:
        return False
    exported = (folder / "__init__.py").read_text()
    return all(name in exported for name in names)
