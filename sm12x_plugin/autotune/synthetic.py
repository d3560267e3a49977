"""A made-up layer as a checkpoint would hold it, so that an engine's own loader can take it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from sm12x_plugin.core.formats import FP8_BLOCK, MXFP8_BLOCKS, WeightFormat, fp8_blocks
from sm12x_plugin.core.spec import Spec
from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.moe.args import MoeWeights
from sm12x_plugin.runtime.dtypes import FP4_MAX, FP8_MAX

EXPERTS_PREFIX = "model.layers.1.mlp.experts"
# For NVFP4's input scales. Normal activations stay below it.
_LARGEST_INPUT = 32.0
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


def write_config(folder: Path, layer: Spec, producer: str = "") -> Path:
    """Write the config of a model with such layers, as its usual producer or this one would.

    Only the op and the format matter: a layer is given its own sizes.
    """
    format = layer.format or FP8_BLOCK
    # No other producer has dense layers in these formats, or weight-only MXFP4.
    is_rare = format.is_mx and format.bits < 8 and (layer.op == "linear" or format.weight_only)
    config: dict[str, Any] = dict(
        model_type="deepseek_v3", architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16"
    )
    if is_rare or producer == "compressed-tensors":
        config["quantization_config"] = microscaled(format, format.weight_only)
    else:
        config["quantization_config"] = quantization_config(format)
        config |= _V4 if format.name == "mxfp4" else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantization_config(format: WeightFormat) -> dict[str, Any]:
    if format.name == "channel":
        return compressed_tensors("channel", "token")
    if format.name == "mxfp4":  # DeepSeek-V4 states the format of its dense layers here.
        return quantization_config(fp8_blocks((128, 128), ue8m0=True))
    if format.is_nvfp4:
        algorithm = "W4A16_NVFP4" if format.weight_only else "NVFP4"
        return dict(quant_method="modelopt", quant_algo=algorithm, group_size=16, ignore=[])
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


def microscaled(format: WeightFormat, weight_only: bool = False) -> dict[str, Any]:
    """Return compressed-tensors' config for a microscaled format. FP6 goes with MXFP8 inputs."""
    weights = dict(num_bits=format.bits, type="float", symmetric=True, group_size=format.group)
    if format.is_nvfp4:
        weights |= dict(strategy="tensor_group", scale_dtype="torch.float8_e4m3fn", dynamic=False)
    else:
        weights |= dict(strategy="group", scale_dtype="torch.uint8", dynamic=False)
    inputs = weights | {
        "num_bits": 4 if format.bits == 4 else 8,
        "dynamic": "local" if format.is_nvfp4 else True,
    }
    group = dict(
        targets=["Linear"], weights=weights, input_activations=None if weight_only else inputs
    )
    layout = "mxfp8-quantized" if format.bits == 8 else f"{format.name[:5]}-pack-quantized"
    return compressed_tensors("", "") | {"format": layout, "config_groups": {"group_0": group}}


def _global_scales(scale: torch.Tensor, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """Return NVFP4's scales for those of these names that it has. Some are reciprocals."""
    inputs = torch.full_like(scale, _LARGEST_INPUT / (FP4_MAX * FP8_MAX))
    tensors = dict(weight_scale_2=scale, input_scale=inputs)
    tensors |= dict(weight_global_scale=1 / scale, input_global_scale=1 / inputs)
    return {name: tensors[name] for name in names if name in tensors}


def linear_tensors(call: LinearArgs, module: Any) -> Iterator[tuple[Any, torch.Tensor]]:
    """Yield each of the module's parameters, and the tensor to load into it."""
    parameters = dict(module.named_parameters())
    scales = {} if call.global_scale is None else _global_scales(call.global_scale, parameters)
    for name, parameter in parameters.items():
        field = name.removesuffix("_inv").removesuffix("_packed")
        yield parameter, scales[name] if name in scales else getattr(call, field)[0]


def expert_tensors(whole: MoeWeights, module: Any) -> Iterator[tuple[str, torch.Tensor, str, int]]:
    """Yield a weight loader's arguments: the module's parameter, a tensor, its shard and expert."""
    parameters = dict(module.named_parameters()).keys()
    for matrix, shards, weights, scales, static, global_scale in (
        ("w13", ("w1", "w3"), whole.w13, whole.w13_scale, whole.a1_scale, whole.w13_global_scale),
        ("w2", ("w2",), whole.w2, whole.w2_scale, whole.a2_scale, whole.w2_global_scale),
    ):
        if whole.format.name == "mxfp4" and f"{matrix}_weight" in parameters:  # DeepSeek-V4's.
            weights, scales = weights.view(torch.int8), scales.view(torch.float8_e8m0fnu)
        stacks = [
            (weights, "weight", "weight_packed"),
            (scales, "weight_scale", "weight_scale_inv"),
        ]
        if static is not None:
            stacks.append((static.expand(len(weights)), "input_scale", "input_scale"))
        if global_scale is not None:
            own = (name.removeprefix(f"{matrix}_") for name in parameters)
            stacks += [(t, name, name) for name, t in _global_scales(global_scale, own).items()]
        for stack, *names in stacks:
            (parameter,) = parameters & {f"{matrix}_{name}" for name in names}
            for expert, tensor in enumerate(stack):
                parts = tensor.chunk(len(shards)) if tensor.dim() else (tensor,) * len(shards)
                if global_scale is not None and tensor.dim() == 1:
                    parts = tensor.unbind()
                for shard, part in zip(shards, parts, strict=True):
                    yield parameter, part, shard, expert
