"""Small DeepSeek-V3 checkpoints with random FP8 weights, which engines load as the real one."""

import json
import math

import torch
import torch.nn.functional as F

from sm12x_plugin.autotune.synthetic import compressed_tensors
from sm12x_plugin.ops.reference import code_values, recut
from sm12x_plugin.runtime.dtypes import FP4_MAX, FP8, FP8_MAX

VOCABULARY = 512
_HIDDEN, _RANK, _HEADS, _EXPERTS, _INNER, _LAYERS = 1024, 512, 16, 32, 256, 3
_NOPE, _ROPE, _VALUE = 128, 64, 128


QUANTIZATION_CONFIGS = {
    "block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128] * 2,
    },
    "tensor": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "static": {"quant_method": "fp8", "activation_scheme": "static"},
    "channel": compressed_tensors("channel", "token"),
    "compressed-tensor": compressed_tensors("tensor", "tensor"),
}


def write_config(folder, format, **changes):
    config = dict(
        model_type="deepseek_v3",
        architectures=["DeepseekV3ForCausalLM"],
        dtype="bfloat16",
        quantization_config=QUANTIZATION_CONFIGS.get(format),
        vocab_size=VOCABULARY,
        hidden_size=_HIDDEN,
        num_hidden_layers=_LAYERS,
        max_position_embeddings=4096,
        num_nextn_predict_layers=0,
        tie_word_embeddings=False,
        # Attention, with the head sizes that the MLA kernels expect.
        num_attention_heads=_HEADS,
        num_key_value_heads=_HEADS,
        q_lora_rank=_RANK,
        kv_lora_rank=_RANK,
        qk_nope_head_dim=_NOPE,
        qk_rope_head_dim=_ROPE,
        v_head_dim=_VALUE,
        # One dense layer, then experts.
        first_k_dense_replace=1,
        moe_layer_freq=1,
        intermediate_size=4 * _INNER,
        moe_intermediate_size=_INNER,
        n_routed_experts=_EXPERTS,
        n_shared_experts=1,
        num_experts_per_tok=4,
        n_group=4,
        topk_group=2,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def write_checkpoint(folder, format, experts=None, mx_scale="weight_scale"):
    """`format` is "block" or "channel".

    `experts` may be "mxfp4", stored as DeepSeek-V4's are, or "mxfp4 in fp8": the same values.
    """
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(0)

    def normal(rows, columns):
        return torch.randn(rows, columns, generator=generator) * columns**-0.5

    plain = {
        "model.embed_tokens.weight": normal(VOCABULARY, _HIDDEN) * _HIDDEN**0.5,
        "model.norm.weight": torch.ones(_HIDDEN),
        "lm_head.weight": normal(VOCABULARY, _HIDDEN) * 3,
    }
    tensors = {}
    for index in range(_LAYERS):
        prefix = f"model.layers.{index}"
        for name, width in _NORMS.items():
            plain[f"{prefix}.{name}_layernorm.weight"] = torch.ones(width)
        if index:
            plain[f"{prefix}.mlp.gate.weight"] = normal(_EXPERTS, _HIDDEN)
            tensors[f"{prefix}.mlp.gate.e_score_correction_bias"] = torch.zeros(_EXPERTS)
        for name, size in _projections(has_experts=index > 0).items():
            if experts and ".experts." in name:
                parts = mxfp4(size, generator, mx_scale if experts == "mxfp4" else None)
            else:
                parts = _quantized(normal(*size), format)
            tensors |= {f"{prefix}.{name}.{suffix}": part for suffix, part in parts.items()}
    tensors |= {name: tensor.bfloat16() for name, tensor in plain.items()}
    config = QUANTIZATION_CONFIGS[format]
    if experts == "mxfp4":  # vLLM's key, and SGLang's.
        config = config | {"store_dtype": "mxfp4", "routed_experts_quant_method": "mxfp4"}
    write_config(folder, None, quantization_config=config)
    save_file(tensors, folder / "model.safetensors")
    return write_tokenizer(folder)


def write_tokenizer(folder, *more, vocabulary=VOCABULARY):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    names = [*(f"w{n}" for n in range(vocabulary)), *more]
    words = models.WordLevel({word: n for n, word in enumerate(names)}, unk_token="w0")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), eos_token="w1")
    tokenizer.add_tokens(list(more))
    tokenizer.save_pretrained(folder)
    return folder


_NORMS = {
    "input": _HIDDEN,
    "post_attention": _HIDDEN,
    "self_attn.q_a": _RANK,
    "self_attn.kv_a": _RANK,
}


def _projections(has_experts):
    sizes = {
        "self_attn.q_a_proj": (_RANK, _HIDDEN),
        "self_attn.q_b_proj": (_HEADS * (_NOPE + _ROPE), _RANK),
        "self_attn.kv_a_proj_with_mqa": (_RANK + _ROPE, _HIDDEN),
        "self_attn.kv_b_proj": (_HEADS * (_NOPE + _VALUE), _RANK),
        "self_attn.o_proj": (_HIDDEN, _HEADS * _VALUE),
    }
    experts = ["mlp.shared_experts", *(f"mlp.experts.{e}" for e in range(_EXPERTS))]
    inner = _INNER if has_experts else 4 * _INNER
    for mlp in experts if has_experts else ["mlp"]:
        sizes[f"{mlp}.gate_proj"] = sizes[f"{mlp}.up_proj"] = (inner, _HIDDEN)
        sizes[f"{mlp}.down_proj"] = (_HIDDEN, inner)
    return sizes


def mxfp4(size, generator, scale_name):
    """Without a name for the scales, as FP8 blocks that hold every value exactly."""
    rows, columns = size
    codes = torch.randint(16, size, generator=generator)
    spread = torch.randint(3, (rows, columns // 32), generator=generator)
    least = -round(math.log2(64 * columns) / 2)
    if scale_name is None:
        values = torch.tensor(code_values("e2m1"))[codes] * 2 ** spread.repeat_interleave(32, 1)
        scale = torch.full((rows // 128, columns // 128), 2.0**least)
        return {"weight": values.to(FP8), "weight_scale_inv": scale}
    packed = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.int8)
    return {"weight": packed, scale_name: (2.0 ** (least + spread)).to(torch.float8_e8m0fnu)}


def nvfp4(weight, largest):
    """ModelOpt's tensors. `largest` is of all the matrices that an engine merges with this one."""
    global_scale, groups = largest / (FP4_MAX * FP8_MAX), weight.unflatten(1, (-1, 16))
    scale = (groups.abs().amax(2, keepdim=True) / FP4_MAX / global_scale).to(FP8)
    values = (groups / scale.float().clamp(min=2**-9) / global_scale).flatten(1)
    sizes = torch.tensor(code_values("e2m1")[:8])
    codes = torch.bucketize(values.abs(), (sizes[1:] + sizes[:-1]) / 2) + 8 * (values < 0)
    return {
        "weight": recut(codes, 4, 8),
        "weight_scale": scale[..., 0],
        "weight_scale_2": global_scale,
        "input_scale": torch.tensor(64 / (FP4_MAX * FP8_MAX)),
    }


def _quantized(weight, format):
    block = (128, 128) if format == "block" else (1, weight.shape[1])
    values, scale = fp8_blocks(weight, block)
    return {"weight": values, "weight_scale_inv" if format == "block" else "weight_scale": scale}


def fp8_blocks(weight, block, ue8m0=False):
    scale = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / FP8_MAX
    if ue8m0:
        scale = scale.log2().ceil().exp2().to(torch.float8_e8m0fnu)
    spread = torch.kron(scale.float(), torch.ones(block))[: len(weight)]
    return (weight / spread).to(FP8), scale


def restate(folder, quantization, parts):
    """Give a block-FP8 checkpoint another format's tensors, in zeros. `parts(n, k)` lists them."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
        layer = name.rpartition(".")[0]
        del tensors[name]
        for part, (shape, dtype) in parts(*tensors.pop(f"{layer}.weight").shape).items():
            tensors[f"{layer}.{part}"] = torch.zeros(shape).to(dtype)
    save_file(tensors, folder / "model.safetensors")
    return write_config(folder, None, quantization_config=quantization)
