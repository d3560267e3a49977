"""Models that can be measured by name, without their files."""

from typing import Any

from sm12x_plugin.core import formats
from sm12x_plugin.core.layers import LayerSpec, MoeSpec

_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
_MOE = dict(n_routed_experts=256, n_shared_experts=1, moe_intermediate_size=2048)
# Each with its usual number of ranks.
MODELS: dict[str, tuple[int, dict[str, Any]]] = {
    "deepseek-v3": (
        8,
        dict(
            _MOE,
            model_type="deepseek_v3",
            quantization_config=_FP8,
            hidden_size=7168,
            num_experts_per_tok=8,
            first_k_dense_replace=3,
            intermediate_size=18432,
            num_attention_heads=128,
            q_lora_rank=1536,
            kv_lora_rank=512,
            qk_nope_head_dim=128,
            qk_rope_head_dim=64,
            v_head_dim=128,
        ),
    ),
    "deepseek-v4-flash": (
        2,
        dict(
            _MOE,
            model_type="deepseek_v4",
            quantization_config=_FP8,
            hidden_size=4096,
            num_experts_per_tok=6,
            swiglu_limit=10.0,
            num_attention_heads=64,
            head_dim=512,
            q_lora_rank=1024,
            o_lora_rank=1024,
            o_groups=8,
            index_n_heads=64,
            index_head_dim=128,
        ),
    ),
}

# The experts of four models, in each dynamic FP8 format.
SUITE = "suite"
SUITE_LAYERS: dict[LayerSpec, str] = {
    MoeSpec(256, top_k, hidden, inner, format): role
    for format in (formats.FP8_BLOCK, formats.FP8_CHANNEL, formats.FP8_TENSOR)
    for role, top_k, hidden, inner in (
        ("DeepSeek-V3 at TP 8", 8, 7168, 256),
        ("DeepSeek-V4-Flash at TP 4", 6, 4096, 512),
        ("MiniMax-M2.5 at TP 4", 8, 3072, 384),
        ("Qwen3.5-35B", 8, 2048, 512),
    )
}
