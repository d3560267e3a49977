"""What a card must hold besides the weights."""

from sm12x_plugin.checkpoint import matrices
from sm12x_plugin.checkpoint.model import Model

GIB = 2**30

# For activations and CUDA graphs.
SMALLEST_RESERVE = 4 * GIB
# Of memory that the CPU shares. The system hangs, rather than the server, if it runs out.
UNIFIED_SHARE = 0.85
# In what that leaves, nvcc may run this many times at once. One of FlashInfer's takes several GiB.
UNIFIED_COMPILE_JOBS = 2

# Bytes of an FP8 entry with its scales: DeepSeek-V3.2's latent, V4's, and an indexer's key.
_SPARSE_LATENT, _COMPRESSED, _INDEX_KEY = 656, 584, 132


def context_bytes(cards: int) -> int:
    """What a worker holds before it loads anything: CUDA's context, and NCCL's buffers."""
    return GIB // 2 if cards == 1 else 3 * GIB // 2


def cache_bytes_per_token(model: Model, ranks: int, dtype: str | None = None) -> float:
    """On one rank. `dtype` is the engines' --kv-cache-dtype. Raises CheckpointError."""
    config, layers = model.config, range(matrices.layer_count(model) or 0)
    if model.is_v4:
        caches = (matrices.compression(model, index) for index in layers)
        return sum((_COMPRESSED + _INDEX_KEY * keys) / ratio for ratio, keys in caches if ratio)
    width = 1 if _is_fp8(model, dtype) else 2
    if latent := config.count("kv_lora_rank"):
        plain = width * (latent + (config.count("qk_rope_head_dim") or 0))
        return len(layers) * (_SPARSE_LATENT + _INDEX_KEY if model.has_indexer else plain)
    heads = config.count("num_attention_heads") or 1
    head = config.count("head_dim") or (model.hidden or 0) // heads
    kv_heads = max(1, (config.count("num_key_value_heads") or heads) // ranks)
    cached = sum(not matrices.is_linear_attention(model, index) for index in layers)
    return cached * 2 * kv_heads * head * width


def _is_fp8(model: Model, dtype: str | None) -> bool:
    if dtype not in (None, "auto"):
        return "fp8" in str(dtype)
    stated = model.quantization.section("quantization") + model.quantization
    return stated.text("kv_cache_quant_algo") == "FP8"
