"""Ask real vLLM to build one of DeepSeek-V4's attention layers, and to run it on made-up caches."""

import contextlib
import tempfile
from pathlib import Path

import torch
from vllm import EngineArgs
from vllm.forward_context import set_forward_context

from sm12x_plugin.engines.vllm import standalone
from sm12x_plugin.engines.vllm.ops import attention_tensors as read
from sm12x_plugin.engines.vllm.ops.attention_baseline import OpBesideVllm
from sm12x_plugin.ops.attention.op import AttentionOp
from tests.conftest import ON_GPU
from tests.formats import write_format
from tests.layers import DEVICE


def config_for(spec, drafts=False):
    sizes = dict(
        hidden_size=spec.hidden,
        q_lora_rank=spec.rank,
        num_attention_heads=spec.heads,
        o_groups=spec.groups,
        o_lora_rank=128,
        num_hidden_layers=1,
        compress_ratios=[spec.ratio * (spec.ratio > 1)],
        compress_rope_theta=160_000,
        sliding_window=spec.window,
        index_n_heads=spec.index_heads,
        index_topk=spec.top_k,
        max_position_embeddings=spec.context,
        rope_scaling=dict(
            type="yarn", factor=16, original_max_position_embeddings=spec.context // 16
        ),
    )
    drafting = {"method": "dspark", "num_speculative_tokens": 5} if drafts else None
    if drafts:
        sizes |= dict(dspark_block_size=5, dspark_markov_rank=256, dspark_noise_token_id=2)
        sizes |= dict(dspark_target_layer_ids=[0], num_nextn_predict_layers=1)
        sizes["compress_ratios"] += [0] * 3
    with tempfile.TemporaryDirectory() as root:
        return EngineArgs(
            model=str(write_format(Path(root), "v4-flash", **sizes)),
            skip_tokenizer_init=True,
            max_model_len=spec.context,
            block_size=256,
            kv_cache_dtype="fp8",
            speculative_config=drafting,
            kernel_config={"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
            compilation_config={"custom_ops": ["all" if ON_GPU else "none"]},
        ).create_engine_config()


def load_attention(spec, config):
    """Returns the card's own class of layer, with random weights and caches."""
    from vllm.models.deepseek_v4.nvidia.model import _select_dsv4_attn_cls

    generator = torch.Generator(DEVICE).manual_seed(0)
    picks = torch.zeros(spec.max_tokens, spec.top_k, dtype=torch.int32, device=DEVICE)
    streams = [torch.cuda.Stream() for _ in range(3)] if ON_GPU else None
    with standalone.as_worker(config), DEVICE:
        module = _select_dsv4_attn_cls(config)(config, "model.layers.0.attn", picks, streams)
        for name, parameter in module.named_parameters():
            parameter.data.copy_(_values(name, parameter, module, generator))
        for layer in module.modules():
            if (method := getattr(layer, "quant_method", None)) is not None:
                method.process_weights_after_loading(layer)
        layers = dict(config.compilation_config.static_forward_context)
    config.compilation_config.static_forward_context.update(layers)
    # Once vLLM has its caches, this is the smallest of their block sizes.
    config.cache_config.block_size = 4
    op = AttentionOp.of(spec)
    caches = op.requests.with_caches(op.pattern, generator).caches
    for owner, cache in zip(read.cache_owners(module), caches, strict=True):
        owner.kv_cache = cache
    return module


def _values(name, parameter, module, generator):
    normal = torch.randn(parameter.shape, generator=generator, device=DEVICE, dtype=torch.float32)
    if "scale" in name:
        columns = module.get_submodule(name.rpartition(".")[0]).weight.shape[1]
        return (normal / 2 - torch.tensor(64 * columns**0.5).log2()).round().exp2()
    if parameter.itemsize == 1:
        return (normal * 64).clamp(-448, 448)
    if "norm" in name:
        return 1 + normal / 4
    return normal * parameter.shape[-1] ** -0.5 if name.endswith("weight") else normal


@contextlib.contextmanager
def decoding(module, config, tokens, **context):
    """Yields the op, the layer and a batch, in a forward context with vLLM's metadata for it."""
    op = OpBesideVllm(module, read.layer_of(module, config), config)
    batch = op.batch(tokens, True, torch.Generator(DEVICE).manual_seed(1))
    _, metadata = op._metadata[batch.positions.data_ptr()]
    by_name = {o.prefix: each for o, each in zip(read.cache_owners(module), metadata, strict=True)}
    with torch.no_grad(), set_forward_context(by_name, config, **context):
        yield op, read.with_tables(op.pattern, metadata), batch
