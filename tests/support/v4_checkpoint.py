"""A small DeepSeek-V4 and V4.1 with random weights, in the published names and formats.

Each has a layer of every kind of attention. V4's first layer routes by a hash of the token.
"""

import copy
import functools
import json
import math

import torch
from safetensors.torch import save_file

from sm12x_plugin.runtime.dtypes import FP8
from tests.formats import write_format
from tests.support.checkpoints import VOCABULARY, fp8_blocks, mxfp4, write_tokenizer
from tests.support.real_sizes import CONFIGS

_RANK, _HEAD, _HEADS_A_GROUP, _INDEX_HEAD, _STREAMS = 1024, 512, 8, 128, 4
_EXPERTS, _TOP_K, _INNER = 32, 6, 256


class _Weights:
    def __init__(self, hidden, query_rank, index_heads, heads=16):
        self.heads, self.groups = heads, heads // _HEADS_A_GROUP
        self.hidden, self.query_rank, self.index_heads = hidden, query_rank, index_heads
        self.generator, self.tensors = torch.Generator().manual_seed(0), {}
        self.tensors["embed.weight"] = (self.normal(VOCABULARY, hidden) * hidden**0.5).bfloat16()
        self.tensors["head.weight"] = (self.normal(VOCABULARY, hidden) * 3).bfloat16()
        self.add_norm("norm", hidden)

    def normal(self, rows, columns):
        return torch.randn(rows, columns, generator=self.generator) * columns**-0.5

    def add_norm(self, name, width):
        self.tensors[f"{name}.weight"] = torch.ones(width).bfloat16()

    def add_plain(self, name, rows, columns=None):
        self.tensors[f"{name}.weight"] = self.normal(rows, columns or self.hidden).bfloat16()

    def add_blocks(self, name, *size):
        self.tensors[f"{name}.weight"], self.tensors[f"{name}.scale"] = self.blocks_of_128(size)

    def add_mixer(self, name, outputs, scales):
        self.tensors[f"{name}_fn"] = self.normal(outputs, _STREAMS * self.hidden)
        self.tensors[f"{name}_base"] = torch.zeros(outputs)
        self.tensors[f"{name}_scale"] = torch.full((scales,), 0.1)

    def add_compressor(self, name, head, width, is_gated=True):
        self.add_norm(f"{name}.norm", head)
        for part in ("wkv", "wgate")[: 1 + is_gated]:
            self.add_plain(f"{name}.{part}", width)

    def add_layer(self, layer, dense, expert, has_indexer):
        """What both models have. `dense` and `expert` give a weight and its scale for a size."""
        hidden, rank = self.hidden, self.query_rank
        norms = {
            "attn_norm": hidden,
            "ffn_norm": hidden,
            "attn.q_norm": rank,
            "attn.kv_norm": _HEAD,
        }
        for name, width in norms.items():
            self.add_norm(f"{layer}.{name}", width)
        for name in ("hc_attn", "hc_ffn"):
            self.add_mixer(f"{layer}.{name}", (2 + _STREAMS) * _STREAMS, 3)
        self.add_plain(f"{layer}.ffn.gate", _EXPERTS)
        self.tensors[f"{layer}.ffn.gate.bias"] = torch.zeros(_EXPERTS)
        self.tensors[f"{layer}.attn.attn_sink"] = torch.zeros(self.heads)
        sizes = {
            "attn.wq_a": (rank, hidden),
            "attn.wkv": (_HEAD, hidden),
            "attn.wq_b": (self.heads * _HEAD, rank),
            "attn.wo_a": (self.groups * _RANK, _HEADS_A_GROUP * _HEAD),
            "attn.wo_b": (hidden, self.groups * _RANK),
        }
        if has_indexer:
            self.add_plain(f"{layer}.attn.indexer.weights_proj", self.index_heads)
            sizes["attn.indexer.wq_b"] = self.index_heads * _INDEX_HEAD, rank
        for mlp in ("shared_experts", *(f"experts.{index}" for index in range(_EXPERTS))):
            sizes[f"ffn.{mlp}.w1"] = sizes[f"ffn.{mlp}.w3"] = _INNER, hidden
            sizes[f"ffn.{mlp}.w2"] = hidden, _INNER
        for name, size in sizes.items():
            weight, scale = (expert if ".experts." in name else dense)(size)
            self.tensors |= {f"{layer}.{name}.weight": weight, f"{layer}.{name}.scale": scale}

    def fp4(self, size, as_blocks=False):
        return mxfp4(size, self.generator, None if as_blocks else "scale").values()

    def blocks_of_128(self, size):
        return fp8_blocks(self.normal(*size), (128, 128), ue8m0=True)

    def blocks_of_32(self, size, as_blocks):
        rows, columns = size
        values = (self.normal(*size) * 24 * columns**0.5).clamp(-112, 112).to(FP8)
        steps = 2.0 ** torch.randint(3, (rows // 32, columns // 32), generator=self.generator)
        least = 2.0 ** -round(math.log2(64 * columns**0.5))
        if not as_blocks:
            return values, (least * steps).to(torch.float8_e8m0fnu)
        widened = values.float() * torch.kron(steps, torch.ones(32, 32))
        return widened.to(FP8), torch.full((rows // 128, columns // 128), least)

    def save(self, folder):
        save_file(self.tensors, folder / "model.safetensors")
        return write_tokenizer(folder)


def _add_mtp(weights):
    """Returns the drafter's fields of the config, and its count of layers."""
    weights.add_layer("mtp.0", weights.blocks_of_128, weights.fp4, has_indexer=False)
    weights.add_mixer("mtp.0.hc_head", _STREAMS, 1)
    for name in ("enorm", "hnorm", "norm"):
        weights.add_norm(f"mtp.0.{name}", weights.hidden)
    for name in ("e_proj", "h_proj"):
        weights.add_blocks(f"mtp.0.{name}", weights.hidden, weights.hidden)
    return dict(num_nextn_predict_layers=1), 1


def _add_dspark(weights):
    targets, rank = [0, 1, 2], 256
    for index in range(3):
        weights.add_layer(f"mtp.{index}", weights.blocks_of_128, weights.fp4, has_indexer=False)
    weights.add_blocks("mtp.0.main_proj", weights.hidden, len(targets) * weights.hidden)
    weights.add_mixer("mtp.2.hc_head", _STREAMS, 1)
    for name in ("mtp.0.main_norm", "mtp.2.norm"):
        weights.add_norm(name, weights.hidden)
    for name in ("markov_w1", "markov_w2"):
        weights.add_plain(f"mtp.2.markov_head.{name}", VOCABULARY, rank)
    weights.add_plain("mtp.2.confidence_head.proj", 1, weights.hidden + rank)
    fields = dict(block_size=5, noise_token_id=2, target_layer_ids=targets, markov_rank=rank)
    return {f"dspark_{k}": v for k, v in fields.items()} | dict(num_nextn_predict_layers=1), 3


def write_v4_checkpoint(folder, heads=16, drafter=None, layers=3):
    """The model's own weights are the same with either drafter, "mtp" or "dspark", or none."""
    # Sliding-window only, compressed with an indexer, and compressed further without one.
    weights, ratios = _Weights(4096, _RANK, 64, heads), (0, 4, 128, 0)[:layers]
    weights.add_mixer("hc_head", _STREAMS, 1)
    for index, ratio in enumerate(ratios):
        layer = f"layers.{index}"
        weights.add_layer(layer, weights.blocks_of_128, weights.fp4, has_indexer=ratio == 4)
        sizes = {"compressor": _HEAD, "indexer.compressor": _INDEX_HEAD}
        for name in {0: [], 4: sizes, 128: ["compressor"]}[ratio]:
            width = sizes[name] * (2 if ratio == 4 else 1)  # At a ratio of 4, the windows overlap.
            weights.add_compressor(f"{layer}.attn.{name}", sizes[name], width)
            weights.tensors[f"{layer}.attn.{name}.ape"] = weights.normal(ratio, width)
    del weights.tensors["layers.0.ffn.gate.bias"]
    hashed = weights.normal(VOCABULARY, _EXPERTS).topk(_TOP_K).indices
    weights.tensors["layers.0.ffn.gate.tid2eid"] = hashed
    add_drafter = {"mtp": _add_mtp, "dspark": _add_dspark, None: lambda _: ({}, 0)}[drafter]
    fields, drafts = add_drafter(weights)
    folder = write_format(
        folder,
        "v4-flash",
        hidden_size=weights.hidden,
        intermediate_size=_INNER,
        q_lora_rank=_RANK,
        num_attention_heads=heads,
        o_groups=weights.groups,
        num_hidden_layers=len(ratios),
        compress_ratios=(*ratios, *[0] * drafts),
        compress_rope_theta=160_000,
        num_hash_layers=1,
        num_experts_per_tok=_TOP_K,
        hc_mult=_STREAMS,
        routed_scaling_factor=1.5,
        **fields,
    )
    return weights.save(folder)


def write_v41_checkpoint(folder, as_blocks=False):
    """`as_blocks` stores the same values in FP8 blocks of 128, for which Hopper has kernels."""
    config = copy.deepcopy(CONFIGS["v4.1-flash"])
    text = config["text_config"]
    weights = _Weights(text["hidden_size"], text["q_lora_rank"], text["index_n_heads"])
    text |= dict(vocab_size=VOCABULARY, num_attention_heads=weights.heads, o_groups=weights.groups)
    text |= dict(n_routed_experts=_EXPERTS, moe_intermediate_size=_INNER)
    if as_blocks:
        config["quantization_config"] |= dict(weight_block_size=[128, 128], expert_dtype="fp8")
    kinds = [functools.partial(f, as_blocks=as_blocks) for f in (weights.blocks_of_32, weights.fp4)]
    for index, ratio in enumerate(text["compress_ratios"]):
        layer = f"layers.{index}"
        weights.add_layer(layer, *kinds, has_indexer=ratio > 0)
        if ratio:
            weights.add_compressor(f"{layer}.attn.compressor", _HEAD, _HEAD, is_gated=ratio > 1)
            weights.add_plain(f"{layer}.attn.indexer.wk", _INDEX_HEAD, _HEAD)
            weights.add_norm(f"{layer}.attn.indexer.k_norm", _INDEX_HEAD)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    return weights.save(folder)
