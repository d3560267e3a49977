"""Moves sparse attention, as in DeepSeek-V3.2, to the backend that SGLang has for sm_12x.

SGLang keeps that backend for GLM by name. FlashInfer's kernel goes by the geometry alone.
"""

import logging
from collections.abc import Callable
from typing import Any

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core import source
from sm12x_plugin.core.capability import is_sm12x
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.server_args import MODEL_DEFAULTS, ServerArgsView, at_step

BACKEND = "flashinfer_sparse_mla"
_FIELDS = ("dsa_prefill_backend", "dsa_decode_backend")
# Built on instructions of sm_90's or sm_10x's. FlashMLA's names all start so.
_NOT_ON_SM12X = ("trtllm", "prims_ts", "flashmla", "fa3")
_MOST_HEADS = 128


def why_unsupported(model: Model, ranks: int) -> str | None:
    """Return why FlashInfer's sparse kernel for sm_12x does not take the model's attention."""
    config = model.config
    latent, rotary = config.count("kv_lora_rank"), config.count("qk_rope_head_dim") or 0
    takes_no_rotary = (
        source.mentions("flashinfer.mla._core:", "glm53_nope") if not rotary else False
    )
    if latent != 512 or not (rotary == 64 or takes_no_rotary):
        return f"it does not take a latent of {latent} + {rotary}"
    if (heads := (config.count("num_attention_heads") or 0) // ranks) > _MOST_HEADS:
        return f"it takes at most {_MOST_HEADS} heads a rank, not {heads}"
    if config.get("learnable_sink"):
        return "it has no attention sinks"
    if (pool := config.count("index_kpool") or 1) > 1:
        return f"it does not take the pooled keys of an index_kpool of {pool}"
    return None


def _flag_remedy(view: ServerArgsView) -> str | None:
    flags = view.resolved
    for wrong, remedy in (
        (flags.kv_cache_dtype != "fp8_e4m3", "Use --kv-cache-dtype fp8_e4m3"),
        (str(view.dtype) != "torch.bfloat16", "Use --dtype bfloat16"),
        ((flags.dcp_size or 1) > 1, "Leave out --dcp-size"),
        (flags.enable_hisparse, "Leave out --enable-hisparse"),
    ):
        if wrong:
            return remedy
    return None


def _is_sparse(view: ServerArgsView) -> bool:
    """Return whether either phase uses sparse attention. The user may have chosen a dense kind."""
    flags = view.resolved
    phases = flags.prefill_attention_backend, flags.decode_attention_backend
    return any((own or flags.attention_backend) in (None, "dsa", "nsa") for own in phases)


def _check_backends(view: ServerArgsView) -> None:
    chosen = {field: getattr(view.resolved, field) or "" for field in _FIELDS}
    wrong = [field for field, backend in chosen.items() if backend.startswith(_NOT_ON_SM12X)]
    # DeepSeek-V4 has attention kernels of its own.
    is_used = view.model.has_indexer and view.model.config.count("kv_lora_rank")
    if not (is_used and _is_sparse(view) and is_sm12x(view.capability)):
        return
    reason = why_unsupported(view.model, view.attention_ranks)
    if reason and (wrong or BACKEND in chosen.values()):
        raise ValueError(
            f"sm12x: SGLang's sparse attention backend for sm_12x, {BACKEND}, cannot serve this "
            f"model: {reason}. Try --dsa-prefill-backend tilelang --dsa-decode-backend tilelang, "
            "or vLLM."
        )
    if not wrong:
        return
    refusal = f"the sparse attention backend {chosen[wrong[0]]} cannot run on sm_12x"
    if remedy := _flag_remedy(view):
        raise ValueError(f"sm12x: {refusal}. {remedy}, so that {BACKEND} can take its place.")
    if asked := [field for field in wrong if getattr(view.raw, field)]:
        flags = " ".join(f"--{field.replace('_', '-')} {BACKEND}" for field in asked)
        raise ValueError(f"sm12x: {refusal}. Use {flags}.")
    view.declare(**dict.fromkeys(wrong, BACKEND))
    log_once(logging.INFO, f"gate: {BACKEND} replaces SGLang's default, because {refusal}")


def _allow_by_geometry(original: Callable[..., bool], **call: Any) -> bool:
    """Let any model past SGLang's check of its name. FlashInfer checks the geometry itself."""
    if BACKEND in (call["prefill_impl"], call["decode_impl"]):
        call["model_arch"] = "GlmMoeDsaForCausalLM"
    return original(**call)


FEATURE = Feature(
    compat.ENGINE,
    "the gate on sparse attention",
    (
        at_step(
            MODEL_DEFAULTS,
            "sparse attention gets an sm_10x kernel on sm_12x, and fails after the weights load",
            _check_backends,
        ),
        Hook(
            "sglang.kernels.ops.attention.flash_mla_sm120:_validate_flashinfer_sparse_mla_backend",
            (),
            _allow_by_geometry,
            "the sparse attention backend for sm_12x is refused to all models but GLM",
            keywords=("model_arch", "prefill_impl", "decode_impl"),
        ),
    ),
    needs=(*compat.LAUNCHER, *compat.ATTENTION),
)
