"""Doctor's answers for vLLM."""

import contextlib
import os
import re
from collections.abc import Iterator

from packaging.version import Version

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import Experts, Model
from sm12x_plugin.checkpoint.quantization import targets_layer
from sm12x_plugin.core import formats
from sm12x_plugin.core.capability import is_sm12x
from sm12x_plugin.core.formats import MXFP8, WeightFormat
from sm12x_plugin.core.layers import LinearSpec, MoeSpec
from sm12x_plugin.engines import source, toolkit
from sm12x_plugin.engines.choices import recorded
from sm12x_plugin.engines.vllm import (
    command,
    compat,
    dense_selection,
    features,
    gates,
    mx_selection,
    nvfp4_selection,
    online_fp8,
    selection,
)
from sm12x_plugin.policy.deployment import (
    NONE,
    OURS,
    UNKNOWN,
    UNQUANTIZED,
    Deployment,
    Pick,
    Setting,
    Severity,
    Trap,
)
from sm12x_plugin.policy.gates import cutlass_takes, nvfp4_shape_refusal
from sm12x_plugin.policy.select import Baseline

ENGINE, FEATURES = compat.ENGINE, features.ALL
NAME, PACKAGE = ENGINE.title, ENGINE.package
COMMAND = command
ALLOW_LIST = "VLLM_PLUGINS"
# Those that the forecast goes by.
VARIABLES = (
    "VLLM_USE_DEEP_GEMM", "VLLM_USE_DEEP_GEMM_E8M0", "VLLM_MOE_USE_DEEP_GEMM",
    "VLLM_HAS_FLASHINFER_CUBIN",
)  # fmt: skip

_CUTLASS, _DEEP_GEMM, _FLASHINFER, _MARLIN = (
    ENGINE.kernels[part].name or part for part in ("cutlass", "deepgemm", "flashinfer", "marlin")
)
_MXFP4_PADDING = 128
_E8M0 = "VLLM_USE_DEEP_GEMM_E8M0"
_EXPERT_FEATURES = {
    "mxfp4": mx_selection.MXFP4,
    "mxfp8": mx_selection.MXFP8,
    "nvfp4": nvfp4_selection.EXPERTS,
}
# vLLM keeps these models' blocks off DeepGEMM on Blackwell, where it costs them accuracy.
_NO_DEEP_GEMM = ("qwen3_5_text", "qwen3_5_moe_text")


def allows_plugin(allow_list: str) -> bool:
    """vLLM neither strips spaces nor takes an empty list for none."""
    return "sm12x" in allow_list.split(",")


def has_architecture(name: str) -> bool:
    entry = rf'"{re.escape(name)}": \('
    return source.has_text(PACKAGE, entry, "model_executor/models/registry.py")


def has_config_class(model_type: str) -> bool:
    entry = rf'\b{re.escape(model_type)}("|=")'
    return source.has_text(PACKAGE, entry, "transformers_utils/config.py")


def as_loaded(deployment: Deployment) -> Model:
    """The model in the formats and widths that its parameters will have."""
    model = deployment.model._replace(dense=dense_as_loaded(deployment.model))
    if (experts := model.experts) is None:
        return model
    if _misses_experts(deployment):
        return model.with_formats(model.dense, formats.UNQUANTIZED)
    if experts.format.name == "mxfp4" and (
        _shares_with_deep_gemm(deployment) or _experts(deployment, experts).with_plugin != OURS
    ):
        step = _MXFP4_PADDING * deployment.ranks // deployment.launch.expert_groups
        experts = experts._replace(inner=-(-experts.inner // step) * step)
    return model._replace(experts=experts)


def refines_blocks(deployment: Deployment) -> bool:
    return deployment.model.producer == "native"


def picks(deployment: Deployment) -> list[Pick]:
    return deployment.picks(_experts, _dense)


def settings(deployment: Deployment) -> list[Setting]:
    return []


def traps(deployment: Deployment) -> Iterator[Trap]:
    model, chosen = deployment.model, {pick.layer: pick for pick in picks(deployment)}
    stored = {"dense": model.dense} | ({"moe": model.experts.format} if model.experts else {})
    for layer, format in stored.items():
        pick = chosen[layer]
        flag = "--moe-backend triton" if layer == "moe" else "--linear-backend cutlass"
        if format.has_float_blocks and pick.without_plugin == _DEEP_GEMM and _is_on(_E8M0):
            yield Trap(
                "ue8m0-requantization",
                f"DeepGEMM rounds the {layer} layers' float32 scales to powers of two as they "
                "load, and requantizes the weights, which loses accuracy.",
                *_remedy(pick, flag),
            )
    if model.dense.name == "block" and deployment.capability == (8, 9):
        yield Trap(
            "marlin-on-sm89",
            "Dense block FP8 falls to weight-only Marlin, which leaves the FP8 units idle.",
            *_remedy(chosen["dense"], "--linear-backend triton"),
        )
    version = deployment.software.versions.get(PACKAGE)
    on_marlin = any(
        format.name == "nvfp4" and chosen[layer].with_plugin == _MARLIN
        for layer, format in stored.items()
    )
    if version and Version(version).release < (0, 19) and on_marlin and model.dtype == "bfloat16":
        yield Trap(
            "marlin-nvfp4-underflow",
            f"In vLLM {version}, Marlin's NVFP4 scales underflow in bfloat16 and spoil the output.",
            "Upgrade vLLM: 0.19 rescales them.",
        )
    lacks_flashinfer = version and "flashinfer-python" not in deployment.software.versions
    if model.has_indexer and is_sm12x(deployment.capability) and lacks_flashinfer:
        yield Trap(
            "no-attention-backend",
            "On sm_12x, vLLM's only backend for this model's sparse attention is FlashInfer's.",
            "Run pip install flashinfer-python",
            Severity.CHANGE,
        )
    with contextlib.suppress(CheckpointError):  # Another trap says that the heads do not divide.
        yield from online_fp8.offer(deployment)


def _remedy(pick: Pick, flag: str) -> tuple[str, Severity]:
    if pick.with_plugin == OURS:
        return "--plugin sm12x avoids it.", Severity.REMOVED
    return f"Pass {flag}.", Severity.ADVICE


def _experts(deployment: Deployment, experts: Experts) -> Pick:
    spec = deployment.experts_spec(experts)
    # The plugin may bring vLLM a compiler, and with it other kernels.
    without, theirs = (
        _stock_experts(each, experts, spec.format)
        for each in (deployment, deployment.with_plugin())
    )
    baseline = ENGINE.baseline(None if theirs == UNKNOWN else theirs, "auto")
    baseline = baseline._replace(
        requantizes=baseline.requantizes and _is_on(_E8M0), padding=_padding(spec, theirs)
    )
    if _shares_with_deep_gemm(deployment):
        baseline = ENGINE.sharing("deep_gemm")
    if spec.format.global_scale and theirs == _FLASHINFER and not _is_preferred(deployment):
        baseline = ENGINE.sharing("flashinfer_cutlass")
    lacks_nvcc = spec.format.global_scale and theirs == _CUTLASS
    is_rejected = theirs == _FLASHINFER and nvfp4_shape_refusal(spec.hidden, spec.inner)
    is_needed = lacks_nvcc or (spec.format.global_scale and is_rejected)
    choice = deployment.select([(spec, None if is_needed else baseline)])
    if choice.takes and spec.format.has_fallback:
        shared = deployment.select([(spec, ENGINE.sharing("triton"))])
        choice, theirs = shared, theirs if shared.takes or theirs == NONE else "Triton"
    reason = None if choice.takes else choice.why
    if spec.format.global_scale and theirs == _FLASHINFER and not is_sm12x(deployment.capability):
        reason = reason or "the plugin does not read the layout of this card's kernel"
    if theirs == UNQUANTIZED != experts.format.name:
        reason = "vLLM calls the experts' matrices w1, w2 and w3, which the config's targets miss"
    reason = reason or _EXPERT_FEATURES.get(spec.format.name, selection.EXPERTS).why_off(
        deployment.software.rereads
    )
    if reason or theirs == NONE:
        return Pick("moe", without, theirs, reason or "vLLM refuses these experts")
    return Pick("moe", without, OURS, choice.why)


def _is_preferred(deployment: Deployment) -> bool:
    return "moe" in deployment.options.prefer


def _shares_with_deep_gemm(deployment: Deployment) -> bool:
    if (experts := deployment.model.experts) is None or experts.format.name != "mxfp4":
        return False
    theirs = _stock_experts(deployment.with_plugin(), experts, experts.format)
    baseline = Baseline(theirs, padding=_padding(deployment.experts_spec(experts), theirs))
    return theirs == _DEEP_GEMM and not (_is_preferred(deployment) or baseline.wastes_memory)


def _padding(spec: MoeSpec, kernel: str) -> float:
    if spec.format.name != "mxfp4" or kernel not in (_DEEP_GEMM, _MARLIN, _FLASHINFER):
        return 1
    return -(-spec.inner // _MXFP4_PADDING) * _MXFP4_PADDING / spec.inner


def _stock_experts(deployment: Deployment, experts: Experts, format: WeightFormat) -> str:
    """`format` is that of a rank's share."""
    usual = "silu", "swish", *(["swigluoai"] if format.name == "mxfp8" else [])
    if experts.activation not in usual or deployment.model.model_type == "gpt_oss":
        return UNKNOWN
    if _misses_experts(deployment):
        return UNQUANTIZED
    if format != experts.format and not (refines_blocks(deployment) and (format.group or 0) >= 32):
        return NONE
    return _stock(deployment, "moe", format)


def _misses_experts(deployment: Deployment) -> bool:
    """Newer releases try a config's patterns on the names of DeepSeek-V4's own checkpoint."""
    model, folder = deployment.model, f"{compat.LAYERS}.quantization.compressed_tensors"
    if not (model.is_v4 and model.producer == "compressed-tensors"):
        return False
    method = f"{folder}.compressed_tensors_moe.compressed_tensors_moe:"
    is_newest = PACKAGE not in deployment.software.versions
    by_own_names = is_newest or source.mentions(method, "ckpt_gate_proj_name")
    return by_own_names and not targets_layer(model.quantization, "model.layers.3.ffn.experts.0.w2")


def _dense(deployment: Deployment) -> Pick:
    format, name = dense_as_loaded(deployment.model), "FlashInferMxFp4LinearKernel"
    without, theirs = (
        _stock(each, "dense", format) for each in (deployment, deployment.with_plugin())
    )
    refusal = None
    if theirs == _FLASHINFER and format.name == "mxfp4":
        refusal = gates.KERNELS[name].refusal(name, deployment.capability, ask_flashinfer=False)
    if format.microscaled:
        pick = _microscaled_dense(deployment, format, without, _MARLIN if refusal else theirs)
        return pick if pick.with_plugin == OURS or not refusal else pick._replace(why=refusal)
    if theirs == _FLASHINFER and format.static and is_sm12x(deployment.capability):
        return Pick("dense", without, theirs, "kept on its CUTLASS backend, away from cuBLASLt")

    def baseline(spec: LinearSpec) -> Baseline:
        backend = "cutlass" if cutlass_takes(spec) and deployment.capability != (8, 9) else "triton"
        if theirs == _DEEP_GEMM and format.scale == "ue8m0":
            backend = "deep_gemm"
        return ENGINE.sharing(backend)

    specs = deployment.dense_specs()
    choice = deployment.select((spec, baseline(spec)) for spec in specs)
    reason = selection.LINEAR.why_off(deployment.software.rereads) if choice.takes else choice.why
    if not reason and format.block and format.block[0] != format.block[1]:
        reason = "vLLM groups the input by a block's rows, not its columns"
    return Pick("dense", without, theirs if reason else OURS, reason or choice.why)


def _microscaled_dense(
    deployment: Deployment, format: WeightFormat, without: str, theirs: str
) -> Pick:
    backends = dense_selection.REPACKING.get(format.name.partition("_")[0], ["marlin"])
    rivals = [ENGINE.baseline(backend, backend) for backend in backends]
    if is_sm12x(deployment.capability):
        rivals += map(ENGINE.sharing, ["flashinfer_cutlass", *["cutlass"] * format.global_scale])
    baseline = next((rival for rival in rivals if rival.name == theirs), rivals[0])
    feature = dense_selection.PACKED_LINEAR if format.bits < 8 else dense_selection.MXFP8_LINEAR
    specs = (spec._replace(format=format) for spec in deployment.dense_specs())
    choice = deployment.select((spec, baseline) for spec in specs)
    reason = feature.why_off(deployment.software.rereads) if choice.takes else choice.why
    if not reason and format.weight_only and format.is_mx:
        reason = "the checkpoint asks for 16-bit activations"
    if theirs == NONE:
        reason = f"this release refuses these checkpoints in {format}"
    if not reason and theirs != baseline.name:
        reason = f"the plugin does not take {format.title} layers from {theirs}"
    return Pick("dense", without, theirs if reason else OURS, reason or choice.why)


def dense_as_loaded(model: Model) -> WeightFormat:
    """vLLM spreads the scales of DeepSeek-V4.1's blocks over their rows, which makes MXFP8."""
    is_v41 = model.is_v41 and model.producer == "native"
    is_mx = (model.dense.block, model.dense.scale) == ((32, 32), "ue8m0")
    return MXFP8 if is_v41 and is_mx else model.dense


def _stock(deployment: Deployment, layer: str, format: WeightFormat) -> str:
    software, model = deployment.software, deployment.model
    cubins = "flashinfer-cubin" in software.versions or _is_on("VLLM_HAS_FLASHINFER_CUBIN", "0")
    # Both DeepGEMM's and FlashInfer's dense block kernels give only bfloat16.
    is_half = (layer, format.name, model.dtype) == ("dense", "block", "float16")
    flashinfer = not is_half and (cubins or (software.nvcc and software.ninja))
    keeps_blocks_off = format.name == "block" and (
        (deployment.capability >= (10, 0) and model.model_type in _NO_DEEP_GEMM)
        or (is_half if layer == "dense" else not _is_on("VLLM_MOE_USE_DEEP_GEMM"))
    )
    if keeps_blocks_off or not _is_on("VLLM_USE_DEEP_GEMM"):
        lacks = "deep-gemm" if flashinfer else "nvcc+deep-gemm"
    elif (software.deep_gemm_nvcc or software.nvcc or (0, 0)) >= toolkit.OLDEST:
        lacks = "nothing" if flashinfer else "ninja"
    else:
        lacks = "recent-nvcc" if flashinfer else "nvcc"
    cell = recorded(ENGINE, deployment, layer, format, lacks)
    return ENGINE.baseline(cell, "auto").name or cell


def _is_on(variable: str, default: str = "1") -> bool:
    return (os.environ.get(variable) or default).strip() != "0"
