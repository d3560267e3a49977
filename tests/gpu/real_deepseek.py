"""The published model as a checkpoint of DeepSeek's first architecture, which has a MoE block.

Both have the same attention and the same router. Granite's four multipliers go into the weights.
It has no shared expert, so its first expert serves as one too, at a small weight.
"""

import re

import transformers

from tests.gpu import real_model

_SHARED_WEIGHT = 1 / 32
_RENAMED = {
    r"block_sparse_moe\.router\.layer": "mlp.gate",
    r"block_sparse_moe": "mlp",
    r"shared_mlp\.experts\.0": "mlp.shared_experts",
}


def _without_multipliers(config, weights):
    """Changes both in place. The residual stream shrinks by the embeddings' multiplier."""
    embedding, head = config["embedding_multiplier"], config["hidden_size"]
    head //= config["num_attention_heads"]
    factors = {
        "o_proj|output_linear": config["residual_multiplier"] / embedding,
        "q_proj": config["attention_multiplier"] * head**0.5,
        r"^model\.norm": 1 / config["logits_scaling"],
    }
    for name, weight in weights.items():
        for pattern, factor in factors.items():
            if re.search(pattern, name):
                weights[name] = weight * factor
    config |= dict(embedding_multiplier=1.0, residual_multiplier=1.0, logits_scaling=1.0)
    config |= dict(attention_multiplier=head**-0.5)
    config["rms_norm_eps"] /= embedding**2


def _as_deepseeks(config):
    kept = "hidden_size num_attention_heads num_key_value_heads num_hidden_layers vocab_size "
    kept += "num_experts_per_tok hidden_act rms_norm_eps rope_theta max_position_embeddings "
    kept += "bos_token_id eos_token_id intermediate_size torch_dtype"
    return {key: config[key] for key in kept.split()} | dict(
        architectures=["DeepseekForCausalLM"],
        model_type="deepseek_v2",
        n_routed_experts=config["num_local_experts"],
        moe_intermediate_size=config["intermediate_size"],
        n_shared_experts=1,
        first_k_dense_replace=0,
        # With both groups chosen, this is plain top-k on vLLM's router for DeepSeek.
        n_group=2,
        topk_group=2,
        norm_topk_prob=True,
        # No latent attention.
        qk_nope_head_dim=0,
        qk_rope_head_dim=0,
        kv_lora_rank=0,
    )


def write(folder):
    """Writes it in block FP8, and returns its judge."""
    source, config, weights = real_model.published()
    _without_multipliers(config, weights)
    for name in [name for name in weights if "_linear" in name]:
        factor = _SHARED_WEIGHT if "output" in name else 1
        weights[name.replace("block_sparse_moe", "shared_mlp")] = weights[name][:1] * factor
    stored = real_model.quantize_all(weights, "block-fp8")
    for pattern, new in _RENAMED.items():
        stored = {re.sub(pattern, new, name): tensor for name, tensor in stored.items()}
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
    real_model.save(folder, source, _as_deepseeks(config), stored, "block-fp8")

    weights |= {name: weight[0] for name, weight in weights.items() if "shared_mlp" in name}
    config |= dict(
        model_type="granitemoeshared", shared_intermediate_size=config["intermediate_size"]
    )
    return real_model.judge_of(transformers.GraniteMoeSharedForCausalLM, config, weights, source)
