"""A made-up layer as a checkpoint would hold it, so that an engine's own loader can take it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sm12x_plugin.core.formats import MXFP8_BLOCKS, WeightFormat, fp8_blocks
from sm12x_plugin.moe.args import MoeWeights

EXPERTS_PREFIX = "model.layers.1.mlp.experts"
# With as much of the attention as the engines need to accept the config.
_V4 = dict(
    model_type="deepseek_v4",
    architectures=["DeepseekV4ForCausalLM"],
    expert_dtype="fp4",
    num_hidden_layers=3,
    num_key_value_heads=1,
    head_dim=512,
    compress_ratios=[0, 4, 128],
    sliding_window=128,
    index_topk=512,
    index_head_dim=128,
)


def write_config(folder: Path, format: WeightFormat) -> Path:
    """Only the format matters: a layer is given its own sizes."""
    config: dict[str, Any] = dict(
        model_type="deepseek_v3",
        architectures=["DeepseekV3ForCausalLM"],
        dtype="bfloat16",
        quantization_config=quantization_config(format),
    )
    if format.name == "mxfp4":
        config |= _V4
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantization_config(format: WeightFormat) -> dict[str, Any]:
    if format.name == "channel":
        return compressed_tensors("channel", "token")
    if format.name == "mxfp4":  # DeepSeek-V4 states the format of its dense layers here.
        return quantization_config(fp8_blocks((128, 128), ue8m0=True))
    if format == MXFP8_BLOCKS:
        return quantization_config(fp8_blocks((32, 32), ue8m0=True))
    config: dict[str, Any] = {
        "quant_method": "mxfp8" if format.name == "mxfp8" else "fp8",
        "activation_scheme": "static" if format.static else "dynamic",
    }
    if format.block:
        config["weight_block_size"] = list(format.block)
    return (
        config | {"scale_fmt": "ue8m0"}
        if format.scale == "ue8m0" and not format.microscaled
        else config
    )


def compressed_tensors(weights: str, inputs: str, dynamic: bool = True) -> dict[str, Any]:
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": weights, "dynamic": False},
        "input_activations": {**fp8, "strategy": inputs, "dynamic": dynamic},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def expert_tensors(whole: MoeWeights, module: Any) -> Iterator[tuple[str, torch.Tensor, str, int]]:
    """For either engine's weight loader: the module's parameter, a tensor, its shard and expert."""
    parameters = dict(module.named_parameters()).keys()
    for matrix, shards, weights, scales, static in (
        ("w13", ("w1", "w3"), whole.w13, whole.w13_scale, whole.a1_scale),
        ("w2", ("w2",), whole.w2, whole.w2_scale, whole.a2_scale),
    ):
        if whole.format.name == "mxfp4" and f"{matrix}_weight" in parameters:  # DeepSeek-V4's.
            weights, scales = weights.view(torch.int8), scales.view(torch.float8_e8m0fnu)
        stacks = [
            (weights, "weight", "weight_packed"),
            (scales, "weight_scale", "weight_scale_inv"),
        ]
        if static is not None:
            stacks.append((static.expand(len(weights)), "input_scale", "input_scale"))
        for stack, *names in stacks:
            (parameter,) = parameters & {f"{matrix}_{name}" for name in names}
            for expert, tensor in enumerate(stack):
                parts = tensor.chunk(len(shards)) if tensor.dim() else [tensor] * len(shards)
                for shard, part in zip(shards, parts, strict=True):
                    yield parameter, part, shard, expert
