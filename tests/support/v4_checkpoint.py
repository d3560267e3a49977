"""A small DeepSeek-V4 with random weights, in the published checkpoint's names and formats.

It has a layer of each kind of attention. The first layer routes by a hash of the token.
"""

import torch

from tests.formats import write_format
from tests.support.checkpoints import VOCABULARY, fp8_blocks, mxfp4, write_tokenizer

_HIDDEN, _RANK, _HEADS, _HEAD, _GROUPS, _STREAMS = 4096, 1024, 16, 512, 2, 4
_EXPERTS, _TOP_K, _INNER = 32, 6, 256
# Sliding-window only, compressed with an indexer, and compressed further without one.
_RATIOS, _INDEX_HEADS, _INDEX_HEAD = (0, 4, 128), 64, 128
V4_FLAGS = "--kv-cache-dtype", "fp8", "--tokenizer-mode", "hf"
V4_FLAGS += ("--kernel-config.enable_jit_warmup=false",)
_PROJECTIONS = {
    "attn.wq_a": (_RANK, _HIDDEN),
    "attn.wkv": (_HEAD, _HIDDEN),
    "attn.wq_b": (_HEADS * _HEAD, _RANK),
    "attn.wo_a": (_GROUPS * _RANK, _HEADS * _HEAD // _GROUPS),
    "attn.wo_b": (_HIDDEN, _GROUPS * _RANK),
}
_MLP = {"w1": (_INNER, _HIDDEN), "w3": (_INNER, _HIDDEN), "w2": (_HIDDEN, _INNER)}
_NORMS = {"attn_norm": _HIDDEN, "ffn_norm": _HIDDEN, "attn.q_norm": _RANK, "attn.kv_norm": _HEAD}


def write_v4_checkpoint(folder):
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

    def compressor(name, ratio, head):
        width = 2 * head if ratio == 4 else head  # At a ratio of 4, the windows overlap.
        return {
            f"{name}.ape": normal(ratio, width),
            f"{name}.wkv.weight": normal(width, _HIDDEN).bfloat16(),
            f"{name}.wgate.weight": normal(width, _HIDDEN).bfloat16(),
            f"{name}.norm.weight": torch.ones(head).bfloat16(),
        }

    tensors = mixer("hc_head", _STREAMS, 1) | {
        "embed.weight": (normal(VOCABULARY, _HIDDEN) * _HIDDEN**0.5).bfloat16(),
        "norm.weight": torch.ones(_HIDDEN).bfloat16(),
        "head.weight": (normal(VOCABULARY, _HIDDEN) * 3).bfloat16(),
    }
    for index, ratio in enumerate(_RATIOS):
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
        if ratio:
            layer |= compressor("attn.compressor", ratio, _HEAD)
        if ratio == 4:
            layer |= compressor("attn.indexer.compressor", ratio, _INDEX_HEAD)
            layer["attn.indexer.weights_proj.weight"] = normal(_INDEX_HEADS, _HIDDEN).bfloat16()
            dense["attn.indexer.wq_b"] = _INDEX_HEADS * _INDEX_HEAD, _RANK
        for name, size in dense.items():
            values, scale = fp8_blocks(normal(*size), (128, 128), ue8m0=True)
            layer |= {f"{name}.weight": values, f"{name}.scale": scale}
        for expert in range(_EXPERTS):
            for name, size in _MLP.items():
                for suffix, tensor in mxfp4(size, generator, "scale").items():
                    layer[f"ffn.experts.{expert}.{name}.{suffix}"] = tensor
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}

    folder = write_format(
        folder,
        "v4-flash",
        hidden_size=_HIDDEN,
        intermediate_size=_INNER,
        q_lora_rank=_RANK,
        o_groups=_GROUPS,
        num_hidden_layers=len(_RATIOS),
        compress_ratios=_RATIOS,
        compress_rope_theta=160_000,
        num_hash_layers=1,
        num_experts_per_tok=_TOP_K,
        hc_mult=_STREAMS,
        routed_scaling_factor=1.5,
    )
    save_file(tensors, folder / "model.safetensors")
    return write_tokenizer(folder)
