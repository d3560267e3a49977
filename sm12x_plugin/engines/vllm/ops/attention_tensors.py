"""Finds the attention op's tensors in one of vLLM's DeepSeek-V4 or V4.1 layers and its metadata.

They are read at each call, as vLLM may replace a layer's weights or caches.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sm12x_plugin.core.formats import MXFP8, Layout, fp8_blocks
from sm12x_plugin.engines.vllm.ops.block_linear import scale_name
from sm12x_plugin.engines.vllm.server import SERVER
from sm12x_plugin.ops.attention.args import ByCache, Compressor, Indexer, Layer, Matrix, Tokens
from sm12x_plugin.ops.attention.spec import BLOCK, FAN_OUT, AttentionSpec
from sm12x_plugin.runtime.arguments import UnsupportedValueError
from sm12x_plugin.runtime.dtypes import FP8, as_words, view_scales

_BLOCKS = fp8_blocks((BLOCK, BLOCK))


def by_cache(module: Any, read: Callable[[Any], Any] = lambda owner: owner) -> ByCache:
    """Return the module that owns each of a layer's caches, or what `read` finds in it."""
    compressor, index = module.compressor, module.indexer
    keys = module if compressor else None
    if source := getattr(module, "compressed_cache_prefix", None):
        keys = module._static_forward_context[source]
    index_compressor = getattr(index, "compressor", None)
    owners = (
        module.swa_cache_layer,
        compressor and compressor.state_cache,
        keys,
        index_compressor and index_compressor.state_cache,
        index and index.k_cache,
    )
    return ByCache._make(owner and read(owner) for owner in owners)


def layer_of(module: Any, config: Any) -> Layer:
    """Return a layer without its block tables. Raises UnsupportedError."""
    if reason := _why_unsupported(module, config):
        raise UnsupportedValueError(reason)
    spec, index, indexer = _spec_of(module, config), module.indexer, None
    if index is not None:
        compressor = _compressor_of(getattr(index, "compressor", None))
        if spec.is_v41 and spec.has_compressor:
            compressor = Compressor(index.wk.weight, index.k_norm.weight)
        indexer = Indexer(_matrix_of(index.wq_b), index.weights_proj.weight, compressor)
    return Layer(
        spec,
        module.rotary_emb.cos_sin_cache,
        _matrix_of(module.fused_wqa_wkv),
        module.q_norm.weight,
        module.kv_norm.weight,
        _matrix_of(module.wq_b),
        module.attn_sink[: spec.heads],
        _wo_a_of(module.wo_a, spec.groups),
        _matrix_of(module.wo_b),
        _compressor_of(module.compressor),
        indexer,
        by_cache(module, lambda owner: owner.kv_cache),
    )


def with_tables(layer: Layer, metadata: ByCache) -> Layer:
    """Return a layer with a batch's block tables. V4.1's rings have none."""
    tables = (getattr(each, "block_table", None) for each in metadata._replace(window=None))
    return layer._replace(tables=ByCache._make(tables))


def tokens_of(
    module: Any, spec: AttentionSpec, x: Tensor, positions: Tensor, metadata: ByCache
) -> Tokens:
    """Return a batch that only decodes."""
    window, tokens = metadata.window, len(x)
    written = metadata if spec.has_compressor else ByCache(window)
    return Tokens(
        x,
        positions,
        window.token_to_req_indices[:tokens],
        window.decode_swa_indices.flatten(1),
        window.decode_swa_lens,
        module.topk_indices_buffer[:tokens] if spec.has_picks else None,
        module.indexer.indexer_op.candidate_blocks[:tokens] if spec.candidates else None,
        *(each and each.slot_mapping[:tokens] for each in written),
    )


def _spec_of(module: Any, config: Any) -> AttentionSpec:
    is_v41, ratio, text = _is_v41(module), module.compress_ratio, config.model_config.hf_text_config
    kind: dict[str, Any] = {}
    if is_v41 and ratio and not module.compressor:
        kind["shares"] = "keys" if module.indexer else "picks"
    if module.indexer and (blocks := module.indexer.indexer_op.candidate_blocks) is not None:
        writes = module.indexer.indexer_op.candidate_write
        kind |= dict(candidates=blocks.shape[1], names_candidates=writes)
    return AttentionSpec(
        module.hidden_size,
        module.q_lora_rank,
        module.n_local_heads,
        module.n_local_groups,
        ratio if is_v41 or ratio > 1 else 0,
        module.window_size,
        min(module.max_model_len, config.model_config.max_model_len),
        text.index_n_heads,
        text.index_topk,
        module.o_lora_rank,
        module.eps,
        is_v41,
        **kind,
    )


def _is_v41(module: Any) -> bool:
    return hasattr(module, "compressed_cache_prefix")


def _matrix_of(linear: Any) -> Matrix:
    dense, names = getattr(linear, "sm12x_dense", None) or (None, ())
    if dense is None or not (dense.format == MXFP8 or dense.format.block == _BLOCKS.block):
        raise UnsupportedValueError("its projections are not FP8 layers of the plugin's")
    values, scales = dense.as_read([getattr(linear, name) for name in names])
    return Matrix(values[None], as_words(scales)[None], dense.format == MXFP8)


def _wo_a_of(linear: Any, groups: int) -> Matrix:
    """Read wo_a as DeepGEMM has it, or in MXFP8 as `wo_a.keep_in_fp8` leaves it."""
    if (values := linear.weight).dtype != FP8:
        raise UnsupportedValueError("its output projection is not in FP8")
    scales = getattr(linear, scale_name(linear))
    if values.dim() == 3:
        return Matrix(values, view_scales(Layout.DEEP_GEMM, _BLOCKS, values, scales))
    values, scales = (each.unflatten(0, (groups, -1)) for each in (values, as_words(scales)))
    return Matrix(values, scales, is_mx=True)


def _compressor_of(compressor: Any) -> Compressor | None:
    if compressor is None:
        return None
    bias = getattr(compressor, "ape", None)
    return Compressor(compressor.fused_wkv_wgate.weight, compressor.norm.weight, bias)


def _why_unsupported(module: Any, config: Any) -> str | None:
    parallel, index = config.parallel_config, module.indexer
    ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    has_candidates = index and index.indexer_op.candidate_blocks is not None
    for is_used, what in (
        (config.lora_config, "LoRA"),
        (ranks > 1, "context parallelism"),
        (getattr(module, "gemm_rs", None), "wo_b fused with its reduce-scatter"),
        (module.kv_cache_dtype != "fp8_ds_mla", f"a KV cache in {module.kv_cache_dtype}"),
        (index and index.use_fp4_kv, "the indexer's keys in MXFP4"),
        (_is_v41(module) and module.compressor and not index, "compressed keys without an indexer"),
        (
            has_candidates and index.indexer_op.candidate_block_size != FAN_OUT,
            f"candidate blocks of other than {FAN_OUT} keys",
        ),
    ):
        if is_used:
            return f"kernel does not support {what}"
    return SERVER.why_unsupported()
