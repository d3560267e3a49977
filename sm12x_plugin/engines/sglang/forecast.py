"""Doctor's answers for SGLang."""

import os
import re
from collections.abc import Iterator, Sequence

from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.layers import with_shared_expert
from sm12x_plugin.checkpoint.model import Experts, Model
from sm12x_plugin.core.capability import is_sm12x
from sm12x_plugin.core.formats import BLOCK_SIZES, MXFP8_BLOCKS, WeightFormat
from sm12x_plugin.core.layers import LayerSpec, LinearSpec
from sm12x_plugin.engines import source
from sm12x_plugin.engines.choices import recorded
from sm12x_plugin.engines.sglang import (
    attention,
    command,
    compat,
    features,
    gates,
    nvfp4_selection,
    selection,
)
from sm12x_plugin.policy import config_rules
from sm12x_plugin.policy import gates as table
from sm12x_plugin.policy.deployment import (
    NONE,
    OURS,
    UNKNOWN,
    Deployment,
    Pick,
    Setting,
    Severity,
    Trap,
)
from sm12x_plugin.policy.select import Baseline

ENGINE, FEATURES = compat.ENGINE, features.ALL
NAME, PACKAGE = ENGINE.title, ENGINE.package
COMMAND = command
ALLOW_LIST = "SGLANG_PLUGINS"

# SGLang's other overrides for DeepSeek-V4 on sm_12x, which the plugin leaves alone.
V4_OVERRIDES = (
    Setting("SGLANG_OPT_USE_TOPK_V2", "0", "it needs more shared memory than the card has"),
    Setting("SGLANG_OPT_USE_TILELANG_MHC_PRE", "0", "that kernel is kept off these cards"),
    Setting("SGLANG_OPT_DEEPGEMM_HC_PRENORM", "0", "its TF32 product is less accurate"),
    Setting("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1", "0 tries a capable DeepGEMM's indexer"),
    Setting("SGLANG_OPT_USE_TILELANG_INDEXER", "1", "0 goes with 0 for the one above"),
)
# Those that the forecast goes by.
VARIABLES = (
    config_rules.FP8_WO_A,
    *(setting.variable for setting in V4_OVERRIDES),
    "SGLANG_OPT_MOE_QUANT_ONCE",
    "SGLANG_ENABLE_JIT_DEEPGEMM",
    "SGLANG_FORCE_MXFP8_BLOCK_CONVERT",
    "SGLANG_DSV4_FP4_DEQUANT",
)
# By model type: a section of the config, and its keys.
_KEYS_WITHOUT_DEFAULTS: dict[str, tuple[str | None, tuple[str, ...]]] = {
    "deepseek_v4": (None, ("hc_mult", "hc_eps", "hc_sinkhorn_iters")),
    "minimax_m3_vl": ("vision_config", ("position_embedding_type", "rope_mode")),
}
_NVFP4_KERNELS = "flashinfer_cutlass", "marlin"
_DEEP_GEMM_FOR_SM12X = (
    "fp8_einsum",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "transform_sf_into_required_layout",
)


def allows_plugin(allow_list: str) -> bool:
    return not allow_list or "sm12x" in map(str.strip, allow_list.split(","))


def has_architecture(name: str) -> bool:
    """A config class may swap it for another, as DeepSeek-V4.1's does."""
    entry = rf"\nEntryClass = (\[[^\]]*)?\b{re.escape(name)}\b"
    is_swapped = source.has_text(PACKAGE, f'"{re.escape(name)}"', "srt/configs/*.py")
    return is_swapped or source.has_text(PACKAGE, entry, "srt/models/*.py")


def has_config_class(model_type: str) -> bool:
    homes = "srt/hf_transformers/*.py", "srt/utils/hf_transformers/*.py", "srt/configs/*.py"
    return source.has_text(PACKAGE, f'"{re.escape(model_type)}"', *homes)


def as_loaded(deployment: Deployment) -> Model:
    return deployment.model


def refines_blocks(deployment: Deployment) -> bool:
    model, experts = deployment.model, deployment.model.experts
    if not (experts and experts.format.name == "block" and model.producer == "native"):
        return False
    sizes = experts.inner, model.hidden or 0
    is_whole = all(size % side == 0 for size in sizes for side in experts.format.block or ())
    return is_whole and ENGINE.is_among(">=1.0")


def picks(deployment: Deployment) -> list[Pick]:
    return deployment.picks(_experts, _dense)


def settings(deployment: Deployment) -> Iterator[Setting]:
    model, capability, name = deployment.model, deployment.capability, config_rules.FP8_WO_A
    if config_rules.is_v4_on_sm12x(model, capability):
        has_ours = selection.serves_wo_a(
            capability, deployment.options, deployment.software.rereads
        )
        file = deployment.checkpoint.file
        dtype = files.stored_dtype(file.parent, ".wo_a.weight") if file else None
        has_deep_gemm = _deep_gemm_exports(*_DEEP_GEMM_FOR_SM12X)
        on, why = config_rules.fp8_wo_a(model, has_deep_gemm, has_ours, dtype, _explicit(name))
        yield Setting(name, str(int(on)), why)
        for variable, value, why in V4_OVERRIDES:
            if (explicit := _explicit(variable)) is None:
                yield Setting(variable, value, f"SGLang's own override: {why}")
            else:
                yield Setting(variable, str(int(explicit)), "that is your own setting")


def traps(deployment: Deployment) -> Iterator[Trap]:
    model = deployment.model
    section, keys = _KEYS_WITHOUT_DEFAULTS.get(model.outer_type, (None, ()))
    fields = model.config.section(section) if section else model.config
    if missing := [key for key in keys if key not in fields]:
        yield Trap(
            "incomplete-config",
            f"{section or 'The config'} lacks {', '.join(missing)}. SGLang has no defaults there.",
            "Use the config.json that was published with the weights.",
            Severity.FATAL,
        )
    if model.has_indexer and model.config.count("kv_lora_rank") and is_sm12x(deployment.capability):
        yield from _sparse_attention(deployment)


def _sparse_attention(deployment: Deployment) -> Iterator[Trap]:
    name, problem = "no-attention-backend", "SGLang's default sparse attention needs sm_10x."
    if reason := attention.why_unsupported(deployment.model, deployment.ranks):
        problem += f" Nor can {attention.BACKEND} serve this model: {reason}."
        yield Trap(name, problem, "Use vLLM.", Severity.FATAL)
    elif deployment.launch.cache_dtype not in (None, "auto", "fp8_e4m3"):
        problem += f" {attention.BACKEND}, which takes its place, needs an FP8 KV cache."
        yield Trap(name, problem, "Leave out --kv-cache-dtype.", Severity.FATAL)
    elif deployment.model.outer_type != "glm_moe_dsa":  # SGLang moves that one itself.
        remedy = f"--plugin sm12x moves it to {attention.BACKEND}."
        yield Trap(name, problem, remedy, Severity.REMOVED)


def _experts(deployment: Deployment, experts: Experts) -> Pick:
    capability, spec = deployment.capability, deployment.experts_spec(experts)
    # On sm_10x, SGLang has defaults by model, and DeepSeek's are those that were recorded.
    is_recorded = capability[0] != 10 or deployment.model.model_type.startswith("deepseek")
    theirs = recorded(ENGINE, deployment, "moe", experts.format) if is_recorded else UNKNOWN
    if spec.format.is_mx:
        return _mx_experts(deployment, experts, theirs)
    if theirs == NONE and (deployment.model.producer, spec.format.name) == ("native", "nvfp4"):
        theirs = "flashinfer_trtllm_routed"  # The default everywhere, even where no layer builds.
    refusal = theirs in gates.MOE_RUNNERS and gates.MOE_RUNNERS[theirs].refusal(theirs, capability)
    runner = gates.working_runner(spec.format, capability) or NONE if refusal else theirs
    if misfit := gates.shape_refusal(runner, deployment.model, capability, spec.inner):
        is_off = nvfp4_selection.EXPERTS.why_off(deployment.software.rereads)
        is_ours = not is_off and deployment.select([(spec, None)]).takes
        return Pick("moe", NONE, OURS if is_ours else NONE, misfit)
    if spec.format.global_scale and runner in _NVFP4_KERNELS:
        return _nvfp4(deployment, "moe", [spec], theirs, runner, refusal or None)
    if refusal:
        return Pick("moe", theirs, runner, refusal)
    specs = filter(None, (spec, with_shared_expert(deployment.model, spec)))
    choice = deployment.select((each, ENGINE.sharing("triton")) for each in specs)
    reason = selection.EXPERTS.why_off(deployment.software.rereads) if choice.takes else choice.why
    is_refined = refines_blocks(deployment) and spec.format.group in BLOCK_SIZES
    if spec.format != experts.format and not is_refined:
        return Pick("moe", NONE, NONE, "a rank's share splits a scale block")
    if reason or theirs != "triton":
        return Pick("moe", theirs, theirs, reason or "the plugin serves only the Triton runner")
    return Pick("moe", theirs, OURS, choice.why)


def _mx_experts(deployment: Deployment, experts: Experts, theirs: str) -> Pick:
    model, capability = deployment.model, deployment.capability
    spec, reason = deployment.experts_spec(experts), selection.why_not_hooked(deployment.model)
    if theirs == NONE:
        reason = reason or f"it refuses {spec.format} checkpoints on this card"
    elif theirs == UNKNOWN:
        reason = reason or "SGLang's default for these experts was not recorded"
    misfit = gates.shape_refusal(theirs, model, capability, spec.inner)
    # The Triton runner builds such a layer, and fails on it once the weights have loaded.
    if misfit or (theirs == "triton" and not reason and not gates.converts_mxfp8()):
        theirs = NONE
    baseline = gates.mx_baseline(theirs, capability) if theirs in gates.MOE_RUNNERS else None
    choice = deployment.select([(spec, baseline)])
    reason = (
        (reason or selection.MX_EXPERTS.why_off(deployment.software.rereads))
        if choice.takes
        else choice.why
    )
    return Pick("moe", theirs, theirs if reason else OURS, reason or misfit or choice.why)


def _nvfp4(
    deployment: Deployment,
    layer: str,
    specs: Sequence[LayerSpec],
    without: str,
    theirs: str,
    refusal: str | None = None,
) -> Pick:
    """`theirs` is the kernel once the gates have spoken, and `refusal` what they said."""
    baseline: Baseline | None = ENGINE.baseline(theirs, theirs, same_weights=theirs != "marlin")
    is_needed = specs[0].format.weight_only or not deployment.software.with_plugin().nvcc
    if layer == "moe" and theirs != "marlin" and (is_needed or "moe" in deployment.options.prefer):
        baseline = None
    choice = deployment.select((spec, baseline) for spec in specs)
    feature = nvfp4_selection.EXPERTS if layer == "moe" else nvfp4_selection.LINEAR
    if reason := feature.why_off(deployment.software.rereads) if choice.takes else choice.why:
        return Pick(layer, without, theirs, refusal or reason)
    return Pick(layer, without, OURS, choice.why)


def _dense(deployment: Deployment) -> Pick:
    format = deployment.model.dense
    theirs = recorded(ENGINE, deployment, "dense", format)
    if format.global_scale and deployment.model.producer == "modelopt" and theirs in _NVFP4_KERNELS:
        return _nvfp4(deployment, "dense", deployment.dense_specs(), theirs, theirs)
    if format.microscaled and format.bits < 8:
        return Pick("dense", theirs, theirs, "the plugin takes only ModelOpt's NVFP4 from SGLang")
    is_mx_blocks = dense_as_loaded(deployment.model) == MXFP8_BLOCKS and theirs == "triton"
    feature = selection.MXFP8_LINEAR if is_mx_blocks or format.microscaled else selection.LINEAR

    def beside_theirs(spec: LinearSpec) -> tuple[LinearSpec, Baseline]:
        backend = "cutlass" if theirs == "cutlass" and table.cutlass_takes(spec) else "triton"
        backend = "flashinfer_cutlass" if format.microscaled else backend
        return spec._replace(format=MXFP8_BLOCKS) if is_mx_blocks else spec, ENGINE.sharing(backend)

    choice = deployment.select(map(beside_theirs, deployment.dense_specs()))
    reason = feature.why_off(deployment.software.rereads) if choice.takes else choice.why
    if not reason and theirs == NONE:
        reason = f"SGLang refuses these checkpoints in {format}"
    if not reason and format.microscaled and not is_sm12x(deployment.capability):
        reason = "the plugin does not read the scales of this card's kernel"
    rounds = format.scale == "ue8m0" and format.group != 128
    if not reason and rounds and feature is selection.LINEAR:
        reason = "the plugin's kernel does not round activation scales to powers of two"
    if not reason and _explicit("SGLANG_OPT_MOE_QUANT_ONCE"):
        reason = "SGLANG_OPT_MOE_QUANT_ONCE works only with SGLang's own"
    return Pick("dense", theirs, theirs if reason else OURS, reason or choice.why)


def dense_as_loaded(model: Model) -> WeightFormat:
    """With UE8M0 scales, SGLang rounds the activations' too, which makes MXFP8 of blocks of 32."""
    is_mx = (model.dense.block, model.dense.scale) == (MXFP8_BLOCKS.block, "ue8m0")
    return MXFP8_BLOCKS if is_mx else model.dense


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
