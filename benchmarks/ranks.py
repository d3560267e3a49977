"""A few layers of one rank of a DeepSeek, as a model of its own, with random weights in vLLM."""

import json
import sys
import weakref
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe import FusedMoERouter
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from sm12x_plugin.comm.indexer import IndexerSplit
from sm12x_plugin.core.imports import when_imported
from sm12x_plugin.engines.random_weights import fill, fill_scale, generator_for
from tests.support.real_sizes import CONFIGS

LOAD_FORMAT = "random"
# Prompts are made of this many tokens, which every rank has.
VOCABULARY = 1024
_SHARDED = "num_attention_heads", "o_groups", "moe_intermediate_size", "vocab_size"
_V4_FLAGS = "--kv-cache-dtype", "fp8", "--kernel-config.enable_jit_warmup=false"
# sm_12x never gets vLLM's fused sampler for V4.1's drafts.
_V41_FLAGS = "--language-model-only", "--additional-config", '{"dspark_fused_markov": false}'
# Each model's ranks, and the flags that it needs.
RANKS = {
    "v4-flash": (2, _V4_FLAGS),
    "v4.1-flash": (4, (*_V4_FLAGS, *_V41_FLAGS)),
    "v3": (8, ()),
}
DRAFTS = {
    method: ("--speculative-config", json.dumps(dict(method=method, num_speculative_tokens=tokens)))
    for method, tokens in (("mtp", 2), ("dspark", 5))
}


def write_rank(folder, name, layers, drafts=None):
    config = json.loads(json.dumps(CONFIGS[name]))
    text = config.get("text_config", config)
    text |= {key: text[key] // RANKS[name][0] for key in _SHARDED if key in text}
    text |= dict(num_hidden_layers=layers, num_nextn_predict_layers=int(bool(drafts)))
    if name == "v3":
        text |= dict(first_k_dense_replace=0, num_key_value_heads=text["num_attention_heads"])
    elif name == "v4-flash":
        text |= dict(compress_ratios=([4, 128] * layers)[:layers], num_hash_layers=0)
    else:
        half = layers // 2  # A prefill runs the second half on its last tokens only.
        text["compress_ratios"] = [0, *[2] * (half - 1), *[1] * (layers - half)]
        text["kv_source_layer_ids"] = text["index_source_layer_ids"] = [1, half]
    if drafts == "dspark":
        text |= dict(dspark_block_size=5, dspark_markov_rank=256)
        text |= dict(dspark_noise_token_id=2, dspark_target_layer_ids=[*range(layers)][-3:])
    if drafts and name != "v3":
        text["compress_ratios"] += [0, 0, 0]
    (folder / "config.json").write_text(json.dumps(config))


def leave_out_hoppers_mhc():
    """For V4.1, vLLM has hyper-connection kernels that sm_12x never gets. It runs TileLang's."""
    name = "vllm.models.deepseek_v41.nvidia.ops.mhc"
    when_imported(name, lambda: setattr(sys.modules[name], "ampere_mhc_max_tokens", lambda: 0))


def split_the_indexer(ranks):
    """Have a running engine score the first rank's rows. Copies of those stand in for the rest."""
    from vllm.distributed import get_tp_group

    from sm12x_plugin.engines.vllm import indexer

    def gather(own, rows):
        return own[torch.arange(sum(rows), device=own.device) % len(own)]

    indexer._splits[get_tp_group().unique_name] = IndexerSplit(0, ranks, gather, 20e-6, 1 / 25e9)


def watch_routes():
    """Return a function that runs a step, and gives the expert ids of each layer in its graphs.

    Graphs share their memory, so the ids in a graph that did not run are overwritten.
    """
    graph_type, select = torch.cuda.CUDAGraph, FusedMoERouter.select_experts
    end, captured, by_graph = graph_type.capture_end, [], weakref.WeakKeyDictionary()

    def selecting(*args, **kwargs):
        weights, ids = select(*args, **kwargs)
        if torch.cuda.is_current_stream_capturing():
            captured.append(ids)
        return weights, ids

    def ending(graph):
        end(graph)
        by_graph[graph] = captured.copy()
        captured.clear()

    def routes_of(step):
        routes, replay = [], graph_type.replay

        def replaying(graph):
            replay(graph)
            routes.extend(ids.clone() for ids in by_graph.get(graph, ()))

        with mock.patch.object(graph_type, "replay", replaying):
            step()
        return routes

    FusedMoERouter.select_experts, graph_type.capture_end = selecting, ending
    return routes_of


@register_model_loader(LOAD_FORMAT)
class RandomLoader(DummyModelLoader):
    """vLLM's dummy weights are so small that every token would go to the same experts.

    These keep unit variance, and are the same whichever kernel gets them, padded or not.
    """

    def load_weights(self, model, model_config):
        super().load_weights(model, model_config)
        inner = model_config.hf_text_config.moe_intermediate_size
        parameters = {name: p for name, p in model.named_parameters() if not p.is_meta}
        for name, parameter in parameters.items():
            generator = generator_for(name, parameter)
            weight = parameters.get(name.removesuffix("_inv").removesuffix("_scale"), parameter)
            if weight is parameter:
                fill(name, _unpadded(name, parameter.data.zero_(), inner), generator)
            else:
                fill_scale(parameter.data, _unpadded(name, weight.data, inner))


def _unpadded(name, weight, inner):
    if ".w13_weight" in name:
        return weight.unflatten(1, (2, -1))[:, :, :inner]
    if ".w2_weight" in name:
        return weight[..., : inner // (2 if weight.dtype == torch.uint8 else 1)]
    return weight
