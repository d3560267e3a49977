"""A small DeepSeek-V4 with random weights, in the published checkpoint's names and formats.

Its attention is sliding-window only. The first layer routes by a hash of the token.
"""

import torch

from sm12x_plugin.common.reference import dequantize
from tests.checkpoints import VOCABULARY, fp8_blocks, mxfp4, write_tokenizer
from tests.formats import CHANGES, write_format

_HIDDEN, _RANK, _HEADS, _HEAD, _GROUPS, _STREAMS = 4096, 1024, 16, 512, 2, 4
_EXPERTS, _TOP_K, _INNER, _LAYERS = 32, 6, 256, 2
_PROJECTIONS = {
    "attn.wq_a": (_RANK, _HIDDEN),
    "attn.wkv": (_HEAD, _HIDDEN),
    "attn.wq_b": (_HEADS * _HEAD, _RANK),
    "attn.wo_a": (_GROUPS * _RANK, _HEADS * _HEAD // _GROUPS),
    "attn.wo_b": (_HIDDEN, _GROUPS * _RANK),
}
_MLP = {"w1": (_INNER, _HIDDEN), "w3": (_INNER, _HIDDEN), "w2": (_HIDDEN, _INNER)}
_NORMS = {"attn_norm": _HIDDEN, "ffn_norm": _HIDDEN, "attn.q_norm": _RANK, "attn.kv_norm": _HEAD}


def write_v4_checkpoint(folder, fp8_wo_a):
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(0)

    def normal(rows, columns):
        return torch.randn(rows, columns, generator=generator) * columns**-0.5

    def mixer(name, outputs, scales):
        return {
            f"{name}_fn": normal(outputs, _STREAMS * _HIDDEN),
            f"{name}_base": torch.zeros(outputs),
            f"{name}_scale": torch.full((scales,), 0.1),
        }

    tensors = mixer("hc_head", _STREAMS, 1) | {
        "embed.weight": (normal(VOCABULARY, _HIDDEN) * _HIDDEN**0.5).bfloat16(),
        "norm.weight": torch.ones(_HIDDEN).bfloat16(),
        "head.weight": (normal(VOCABULARY, _HIDDEN) * 3).bfloat16(),
    }
    for index in range(_LAYERS):
        layer = {f"{name}.weight": torch.ones(width).bfloat16() for name, width in _NORMS.items()}
        for name in ("hc_attn", "hc_ffn"):
            layer |= mixer(name, (2 + _STREAMS) * _STREAMS, 3)
        layer["attn.attn_sink"] = torch.zeros(_HEADS)
        layer["ffn.gate.weight"] = normal(_EXPERTS, _HIDDEN).bfloat16()
        if index:
            layer["ffn.gate.bias"] = torch.zeros(_EXPERTS)
        else:
            layer["ffn.gate.tid2eid"] = normal(VOCABULARY, _EXPERTS).topk(_TOP_K).indices
        dense = _PROJECTIONS | {f"ffn.shared_experts.{name}": size for name, size in _MLP.items()}
        for name, size in dense.items():
            values, scale = fp8_blocks(normal(*size), (128, 128), ue8m0=True)
            layer |= {f"{name}.weight": values, f"{name}.scale": scale}
        if not fp8_wo_a:
            wo_a = dequantize(layer["attn.wo_a.weight"], layer.pop("attn.wo_a.scale"), (128, 128))
            layer["attn.wo_a.weight"] = wo_a.bfloat16()
        for expert in range(_EXPERTS):
            for name, size in _MLP.items():
                for suffix, tensor in mxfp4(size, generator, "scale").items():
                    layer[f"ffn.experts.{expert}.{name}.{suffix}"] = tensor
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}

    unquantized = [f"{root}layers.{i}.attn.wo_a" for i in range(_LAYERS) for root in ("", "model.")]
    ignored = {} if fp8_wo_a else {"ignored_layers": unquantized}
    folder = write_format(
        folder,
        "v4-flash",
        quantization_config=CHANGES["v4-flash"]["quantization_config"] | ignored,
        hidden_size=_HIDDEN,
        intermediate_size=_INNER,
        q_lora_rank=_RANK,
        o_groups=_GROUPS,
        num_hidden_layers=_LAYERS,
        compress_ratios=[0] * _LAYERS,
        num_hash_layers=1,
        num_experts_per_tok=_TOP_K,
        hc_mult=_STREAMS,
        routed_scaling_factor=1.5,
    )
    save_file(tensors, folder / "model.safetensors")
    return write_tokenizer(folder)
