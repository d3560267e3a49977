"""Doctor's answers for vLLM."""

from collections.abc import Iterator

from packaging.version import Version

from sm12x_plugin.checkpoint.model import Experts
from sm12x_plugin.checkpoint.quantization import MX_FORMATS, Format
from sm12x_plugin.core.capability import is_sm12x
from sm12x_plugin.engines import toolkit
from sm12x_plugin.engines.vllm import compat, features, gates, selection, stock
from sm12x_plugin.engines.vllm.stock import Stock
from sm12x_plugin.policy import ops
from sm12x_plugin.policy.deployment import NONE, OURS, UNQUANTIZED, Deployment, Pick, Setting, Trap
from sm12x_plugin.policy.rivals import Rival

ENGINE, FEATURES = compat.ENGINE, features.ALL
NAME, PACKAGE = ENGINE.title, ENGINE.package
ALLOW_LIST = "VLLM_PLUGINS"


def command(model: str, ranks: int) -> list[str]:
    return ["vllm", "serve", model, "--plugin", "sm12x", "--tensor-parallel-size", str(ranks)]


def expert_parallel_flags(ranks: int) -> tuple[str, ...]:
    return ("--enable-expert-parallel",)


def refines_blocks(deployment: Deployment) -> bool:
    return deployment.model.producer == "native"


def picks(deployment: Deployment) -> list[Pick]:
    experts = deployment.model.experts
    dense = [_dense(each)._replace(layer=name) for name, each in deployment.by_dense_format()]
    return [*([_experts(deployment, experts)] if experts else []), *dense]


def settings(deployment: Deployment) -> list[Setting]:
    return []


def traps(deployment: Deployment) -> Iterator[Trap]:
    model, chosen = deployment.model, {pick.layer: pick for pick in picks(deployment)}
    schemes = {"dense": model.dense} | ({"moe": model.experts.scheme} if model.experts else {})
    for layer, scheme in schemes.items():
        pick = chosen[layer]
        flag = "--moe-backend triton" if layer == "moe" else "--linear-backend cutlass"
        requantizes = scheme.format is Format.FP8_BLOCK and not scheme.ue8m0
        if (
            requantizes
            and pick.without_plugin == stock.DEEP_GEMM
            and not stock.switched_off("VLLM_USE_DEEP_GEMM_E8M0")
        ):
            yield Trap(
                "ue8m0-requantization",
                f"DeepGEMM rounds the {layer} layers' float32 scales to powers of two as they "
                "load, and requantizes the weights, which loses accuracy.",
                _remedy(pick, flag),
            )
    if model.dense.format is Format.FP8_BLOCK and deployment.capability == (8, 9):
        yield Trap(
            "marlin-on-sm89",
            "Dense block FP8 falls to weight-only Marlin, which leaves the FP8 units idle.",
            _remedy(chosen["dense"], "--linear-backend triton"),
        )
    version = deployment.software.versions.get(PACKAGE)
    on_marlin = any(
        scheme.format is Format.NVFP4 and chosen[layer].with_plugin == stock.MARLIN
        for layer, scheme in schemes.items()
    )
    if version and Version(version).release < (0, 19) and on_marlin and model.dtype == "bfloat16":
        yield Trap(
            "marlin-nvfp4-underflow",
            f"In vLLM {version}, Marlin's NVFP4 scales underflow in bfloat16 and spoil the output.",
            "Upgrade vLLM: 0.19 rescales them.",
        )
    if (
        model.has_indexer
        and is_sm12x(deployment.capability)
        and (deployment.software.with_plugin().nvcc or (0, 0)) < toolkit.OLDEST
    ):
        yield Trap(
            "indexer-needs-nvcc",
            "This model's sparse attention calls DeepGEMM, which compiles with nvcc 12.9 or later.",
            deployment.software.toolkit_remedy
            or "Install that CUDA toolkit, and point CUDA_HOME at it.",
        )


def _remedy(pick: Pick, flag: str) -> str:
    return "--plugin sm12x avoids it." if pick.with_plugin == OURS else f"Pass {flag}."


def _experts(deployment: Deployment, experts: Experts) -> Pick:
    # The plugin may bring vLLM a compiler, and with it other kernels.
    without, theirs = (
        Stock(each).experts(experts) for each in (deployment, deployment.with_plugin())
    )
    problem = deployment.moe_problem(experts)
    if theirs == UNQUANTIZED:
        problem = "vLLM calls the experts' matrices w1, w2 and w3, which the config's targets miss"
    if experts.scheme.format in MX_FORMATS:
        native = theirs if theirs in (stock.CUTLASS, stock.DEEP_GEMM, stock.FLASHINFER) else None
        problem = problem or ops.native_mx_problem(native, deployment.options)
        if triton := deployment.software.versions.get("triton"):
            problem = problem or ops.emulated_mx_problem(
                deployment.capability, triton, deployment.options
            )
        problem = (
            problem
            or (
                selection.MXFP4 if experts.scheme.format is Format.MXFP4 else selection.MXFP8
            ).why_off()
        )
    else:
        problem = problem or selection.EXPERTS.why_off()
    problem = problem or Rival(PACKAGE, "auto").forecast(deployment, experts, fuses_shared=False)
    if problem or theirs == NONE:
        return Pick("moe", without, theirs, problem or "a rank's share splits a scale block")
    return Pick("moe", without, OURS, deployment.moe_reason(experts))


def _dense(deployment: Deployment) -> Pick:
    scheme, name = stock.as_loaded(deployment.model), "FlashInferMxFp4LinearKernel"
    without, theirs = (Stock(each).dense(scheme) for each in (deployment, deployment.with_plugin()))
    if scheme != deployment.model.dense:
        return Pick("dense", without, theirs, f"vLLM loads these layers as {scheme}")
    if theirs == stock.FLASHINFER and scheme.format is Format.MXFP4:
        refusal = gates.KERNELS[name].refusal(name, deployment.capability, ask_flashinfer=False)
        if refusal:
            if not gates.MXFP4.hooks[0].still_needed():
                return Pick("dense", stock.MARLIN, stock.MARLIN, "this vLLM has the gate itself")
            return Pick("dense", without, stock.MARLIN, refusal)
    if (
        theirs == stock.FLASHINFER
        and scheme.format is Format.FP8_STATIC
        and is_sm12x(deployment.capability)
    ):
        return Pick("dense", without, theirs, "kept on its CUTLASS backend, away from cuBLASLt")
    native = theirs if theirs == stock.DEEP_GEMM and scheme.ue8m0 else stock.CUTLASS
    problem = deployment.linear_problem() or selection.LINEAR.why_off()
    if not problem and scheme.block and scheme.block[0] != scheme.block[1]:
        problem = "vLLM groups the input by a block's rows, not its columns"
    return Pick(
        "dense", without, theirs if problem else OURS, problem or deployment.linear_reason(native)
    )
