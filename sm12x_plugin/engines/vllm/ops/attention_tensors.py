"""Finds the attention op's tensors in one of vLLM's DeepSeek-V4 layers and in its metadata.

They are read at each call, as vLLM may replace a layer's weights or caches.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sm12x_plugin.engines.vllm.server import SERVER
from sm12x_plugin.ops.attention.args import Compressor, Indexer, Layer, Matrix, Tokens
from sm12x_plugin.ops.attention.spec import BLOCK, AttentionSpec
from sm12x_plugin.runtime.arguments import UnsupportedValueError
from sm12x_plugin.runtime.dtypes import FP8


def cache_owners(module: Any) -> list[Any]:
    """Return the modules that have a layer's caches, in the order of `Layer.caches`."""
    owners = [module.swa_cache_layer]
    if module.compressor is not None:
        owners += [module.compressor.state_cache, module]
    if module.indexer is not None:
        owners += [module.indexer.compressor.state_cache, module.indexer.k_cache]
    return owners


def layer_of(module: Any, config: Any) -> Layer:
    """Return a layer without its block tables. Raises UnsupportedError."""
    if reason := _why_unsupported(module, config):
        raise UnsupportedValueError(reason)
    index, sizes, indexer = module.indexer, {}, None
    if index is not None:
        sizes = dict(index_heads=index.n_head, top_k=index.topk_tokens)
        compressor = _compressor_of(index.compressor, index.k_cache)
        indexer = Indexer(_matrix_of(index.wq_b), index.weights_proj.weight, compressor)
    spec = AttentionSpec(
        module.hidden_size,
        module.q_lora_rank,
        module.n_local_heads,
        module.n_local_groups,
        module.compress_ratio,
        module.window_size,
        min(module.max_model_len, config.model_config.max_model_len),
        eps=module.eps,
        **sizes,
    )
    return Layer(
        spec,
        module._tma_aligned_scales,
        module.rotary_emb.cos_sin_cache,
        _matrix_of(module.fused_wqa_wkv),
        module.q_norm.weight,
        module.kv_norm.weight,
        _matrix_of(module.wq_b),
        module.attn_sink[: spec.heads],
        module.swa_cache_layer.kv_cache,
        None if module.compressor is None else _compressor_of(module.compressor, module),
        indexer,
    )


def with_tables(layer: Layer, metadata: Sequence[Any]) -> Layer:
    """Return a layer with a batch's block tables. `metadata` is in the order of its caches."""
    parts = zip(layer.compressors, metadata[1::2], metadata[2::2], strict=True)
    return layer.with_compressors(
        [
            each._replace(state_table=states.block_table, key_table=keys.block_table)
            for each, states, keys in parts
        ]
    )


def tokens_of(x: Tensor, positions: Tensor, metadata: Sequence[Any]) -> Tokens:
    """Return a batch that only decodes. `metadata` is in the order of the layer's caches."""
    window, *others = metadata
    batch = Tokens(
        x,
        positions,
        window.token_to_req_indices[: len(x)],
        window.slot_mapping[: len(x)],
        window.decode_swa_indices.flatten(1),
        window.decode_swa_lens,
        *(each.slot_mapping[: len(x)] for each in others),
    )
    if batch.key_slot is None or batch.index_key_slot is not None:
        return batch
    return batch._replace(
        compressed=others[1].c128a_global_decode_topk_indices.flatten(1),
        compressed_count=others[1].c128a_decode_topk_lens,
    )


def _matrix_of(linear: Any) -> Matrix:
    dense, names = getattr(linear, "sm12x_dense", (None, ()))
    if dense is None or dense.format.block != (BLOCK, BLOCK):
        raise UnsupportedValueError("its projections are not block-FP8 layers of the plugin's")
    return Matrix(*dense.as_read([getattr(linear, name) for name in names]))


def _compressor_of(compressor: Any, owner: Any) -> Compressor:
    weights = compressor.fused_wkv_wgate.weight, compressor.ape, compressor.norm.weight
    no_table: Any = None
    return Compressor(*weights, compressor.state_cache.kv_cache, no_table, owner.kv_cache, no_table)


def _why_unsupported(module: Any, config: Any) -> str | None:
    parallel, index = config.parallel_config, module.indexer
    ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    for is_used, what in (
        (config.lora_config, "LoRA"),
        (ranks > 1, "context parallelism"),
        (module.kv_cache_dtype != "fp8_ds_mla", f"a KV cache in {module.kv_cache_dtype}"),
        (index is not None and index.use_fp4_kv, "the indexer's keys in MXFP4"),
    ):
        if is_used:
            return f"kernel does not support {what}"
    recipe = getattr(module, "_einsum_recipe", None)
    if module.wo_a.weight.dtype != FP8 or not recipe or recipe[2] != BLOCK:
        return "its output projection is not in block FP8"
    return SERVER.why_unsupported()
