"""Ask real vLLM to build an attention layer of V4 or V4.1, and to run it on made-up caches."""

import contextlib
import importlib
import json
import tempfile
from pathlib import Path

import torch
from vllm import EngineArgs
from vllm.forward_context import set_forward_context

from sm12x_plugin.engines.vllm import standalone
from sm12x_plugin.engines.vllm.ops import attention_tensors as read
from sm12x_plugin.engines.vllm.ops.attention_baseline import OpBesideVllm, rows_a_page
from sm12x_plugin.ops.attention.op import AttentionOp
from sm12x_plugin.ops.attention.synthetic import meta_caches
from tests.conftest import ON_GPU
from tests.formats import write_format
from tests.layers import DEVICE
from tests.support.real_sizes import CONFIGS

# Six layers of V4.1 that have every kind between them.
V41_LAYERS = dict(
    num_hidden_layers=6,
    compress_ratios=[0, 2, 2, 1, 1, 1],
    kv_source_layer_ids=[1, 3],
    index_source_layer_ids=[1, 3, 5],
    candidate_source_layer_id=3,
    candidate_block_size=8,
)
_V41_PLACES = {(0, None): 0, (2, None): 1, (2, "picks"): 2, (1, None): 3, (1, "keys"): 5}


def config_for(spec, drafts=False):
    sizes = dict(
        hidden_size=spec.hidden,
        q_lora_rank=spec.rank,
        num_attention_heads=spec.heads,
        o_groups=spec.groups,
        o_lora_rank=spec.output_rank,
        num_hidden_layers=1,
        compress_ratios=[spec.ratio],
        compress_rope_theta=160_000,
        sliding_window=spec.window,
        index_n_heads=spec.index_heads,
        index_topk=spec.top_k,
        max_position_embeddings=spec.context,
        rope_scaling=dict(
            type="yarn", factor=16, original_max_position_embeddings=spec.context // 16
        ),
    )
    if spec.is_v41:
        sizes |= V41_LAYERS | dict(candidate_topk_blocks=spec.candidates or spec.top_k)
    drafting = {"method": "dspark", "num_speculative_tokens": 5} if drafts else None
    if drafts:
        sizes |= dict(dspark_block_size=5, dspark_markov_rank=256, dspark_noise_token_id=2)
        sizes |= dict(dspark_target_layer_ids=[0], num_nextn_predict_layers=1)
        sizes["compress_ratios"] = [*sizes["compress_ratios"], 0, 0, 0]
    with tempfile.TemporaryDirectory() as root:
        folder = write_format(Path(root), "v4-flash", **sizes)
        if spec.is_v41:
            whole = CONFIGS["v4.1-flash"]
            text = json.dumps(whole | dict(text_config=whole["text_config"] | sizes))
            (folder / "config.json").write_text(text)
        return EngineArgs(
            model=str(folder),
            language_model_only=spec.is_v41,
            skip_tokenizer_init=True,
            max_model_len=spec.context,
            block_size=(64 if ON_GPU else 128) if spec.is_v41 else 256,
            kv_cache_dtype="fp8",
            speculative_config=drafting,
            attention_config={"indexer_sparse_logits": False},
            kernel_config={"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
            compilation_config={"custom_ops": ["all" if ON_GPU else "none"]},
        ).create_engine_config()


def load_attention(spec, config):
    """Returns the card's own class of layer, with random weights and caches."""
    model = importlib.import_module(f"vllm.models.deepseek_v4{'1' * spec.is_v41}.nvidia.model")
    generator, context = torch.Generator(DEVICE).manual_seed(0), config.compilation_config
    shared = [torch.zeros(spec.max_tokens, spec.top_k, dtype=torch.int32, device=DEVICE)]
    shared.append([torch.cuda.Stream() for _ in range(3)] if ON_GPU else None)
    if spec.is_v41:
        shared.append(shared[0].new_zeros(spec.max_tokens, spec.candidates or spec.top_k))
    with standalone.as_worker(config), DEVICE:
        kind = model._select_dsv4_attn_cls(config)
        # It finds the layers whose caches it shares by their names.
        for place in range(1 + (spec.is_v41 and _V41_PLACES[spec.ratio, spec.shares])):
            module = kind(config, f"model.layers.{place}.attn", *shared)
        for name, parameter in module.named_parameters():
            parameter.data.copy_(_values(name, parameter, module, generator))
        for layer in module.modules():
            if (method := getattr(layer, "quant_method", None)) is not None:
                method.process_weights_after_loading(layer)
        layers = dict(context.static_forward_context)
    context.static_forward_context.update(layers)
    rows = read.by_cache(module, lambda owner: rows_a_page(owner, config))
    # Once vLLM has its caches, this is the smallest of their block sizes.
    config.cache_config.block_size = 4
    op = AttentionOp.of(spec)
    like = op.pattern._replace(caches=meta_caches(spec, rows))
    caches = op.requests.with_caches(like, generator).caches
    for name, owner in read.by_cache(module).present().items():
        owner.kv_cache = getattr(caches, name)
    return module


def _values(name, parameter, module, generator):
    normal = torch.randn(parameter.shape, generator=generator, device=DEVICE, dtype=torch.float32)
    if "scale" in name:
        columns = module.get_submodule(name.rpartition(".")[0]).weight.shape[1]
        exponents = (normal / 2 - torch.tensor(64 * columns**0.5).log2()).round()
        return exponents + 127 if parameter.dtype == torch.uint8 else exponents.exp2()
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
    owners = read.by_cache(module).present()
    by_name = {owner.prefix: getattr(metadata, name) for name, owner in owners.items()}
    own = read.tokens_of(module, op.spec, batch.x, batch.positions, metadata)
    for name in ("picks", "candidates"):
        if (shared := getattr(own, name)) is not None:
            shared.copy_(getattr(batch, name))
    with torch.no_grad(), set_forward_context(by_name, config, **context):
        yield op, read.with_tables(op.pattern, metadata), own
