"""A config-only checkpoint for each way in which a published one states its format."""

import json

from sm12x_plugin.autotune.synthetic import compressed_tensors, microscaled
from sm12x_plugin.core.formats import MXFP4, MXFP6_E2M3, MXFP8, NVFP4
from tests.support.checkpoints import QUANTIZATION_CONFIGS, write_config

_BLOCK = QUANTIZATION_CONFIGS["block"]
_UE8M0 = _BLOCK | {"scale_fmt": "ue8m0"}
_V4 = dict(
    model_type="deepseek_v4",
    architectures=["DeepseekV4ForCausalLM"],
    quantization_config=_UE8M0,
    num_key_value_heads=1,
    head_dim=512,
    o_groups=8,
    o_lora_rank=1024,
    compress_ratios=[0, 4, 128],
    sliding_window=128,
    index_topk=512,
    index_n_heads=64,
    index_head_dim=128,
    hc_mult=4,
    hc_eps=1e-6,
    hc_sinkhorn_iters=20,
    scoring_func="sqrtsoftplus",
    swiglu_limit=10.0,
    rope_scaling=dict(type="yarn", factor=16, original_max_position_embeddings=256),
)


def _compressed_blocks():
    config = compressed_tensors("block", "group")
    group = config["config_groups"]["group_0"]
    group["weights"]["block_structure"] = [128, 128]
    group["input_activations"]["group_size"] = 128
    return config


def _modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}


_QUANTIZED = QUANTIZATION_CONFIGS | {
    "block-ue8m0": _UE8M0,
    "blocks-of-64": _BLOCK | {"weight_block_size": [64, 64]},
    "mxfp8": {
        "quant_method": "mxfp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [1, 32],
    },
    "compressed-static": compressed_tensors("tensor", "tensor", dynamic=False),
    "compressed-block": _compressed_blocks(),
    "compressed-nvfp4": microscaled(NVFP4),
    "compressed-nvfp4-weights": microscaled(NVFP4, weight_only=True),
    "compressed-mxfp4": microscaled(MXFP4),
    "compressed-mxfp8": microscaled(MXFP8),
    "modelopt-fp8": _modelopt("FP8"),
    "modelopt-nvfp4": _modelopt("NVFP4", group_size=16),
}
CHANGES = {name: {"quantization_config": config} for name, config in _QUANTIZED.items()} | {
    "block-split-by-tp": {"quantization_config": _BLOCK, "moe_intermediate_size": 320},
    "block-float16": {"quantization_config": _BLOCK, "dtype": "float16"},
    "v4-flash": _V4 | {"expert_dtype": "fp4"},
    "v4-flash-base": _V4 | {"expert_dtype": "fp8"},
    "v4-nvfp4": _V4
    | {
        "expert_dtype": "fp4",
        "quantization_config": _UE8M0
        | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16},
    },
}
# Those that few tests need.
RARER = {
    name: {"quantization_config": config}
    for name, config in {
        "unquantized": None,
        "blocks-of-32": _BLOCK | {"weight_block_size": [32, 32]},
        "blocks-of-32-ue8m0": _UE8M0 | {"weight_block_size": [32, 32]},
        "compressed-mxfp4-weights": microscaled(MXFP4, weight_only=True),
        "compressed-mxfp6": microscaled(MXFP6_E2M3),
        "modelopt-channel": _modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        "modelopt-block": _modelopt("FP8_PB_WO"),
        "modelopt-mxfp8": _modelopt("MXFP8", group_size=32),
        "modelopt-nvfp4-weights": _modelopt("W4A16_NVFP4", group_size=16),
    }.items()
}


def write_format(folder, name, **changes):
    return write_config(folder / name, None, **(CHANGES | RARER)[name] | changes)


def write_wo_a(folder, dtype):
    """As much of a V4 checkpoint as says what wo_a is stored as."""
    import torch
    from safetensors.torch import save_file

    name, shard = "layers.0.attn.wo_a.weight", "model-00001-of-00001.safetensors"
    save_file({name: torch.zeros(1, 1).to(dtype)}, folder / shard)
    index = {"metadata": {}, "weight_map": {name: shard}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder
