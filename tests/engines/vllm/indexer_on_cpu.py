"""vLLM's indexer on ranks that gloo joins, in a process where vLLM's Triton is on.

Its metadata builder, its loop over chunks and its Triton kernels are real. Plain torch stands in
for its binaries. Each row's logits are computed alone, so they do not depend on the division.
"""

import contextlib
import inspect
import os
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.kernels.attention.dsa import candidate_blocks
from vllm.model_executor.layers import sparse_attn_indexer as layers
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla import indexer as builders
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker import workspace

from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.server import SERVER
from tests.support.attention import small
from tests.support.gathers import GlooGroup, make_small_prompts_pay
from tests.support.ranks import on_ranks
from tests.support.vllm_attention import config_for

HEADS, TOP_K, PAGE, PAGES, BLOCK, PREFIX = 4, 16, 64, 32, 8, "indexer"
# Each request's length and new tokens. Those with one new token decode.
BATCHES = {
    "one prompt": [(200, 200)],
    "a later chunk": [(2000, 150)],
    "ragged, with prefix hits": [(3, 3), (1900, 40), (90, 90), (700, 9), (1500, 70)],
    "beside decodes": [(800, 1), (20, 1), (1200, 100), (60, 60)],
    "too short": [(900, 20)],
}
CACHE = torch.randint(
    120, (5 * PAGES, PAGE, 132), generator=torch.Generator().manual_seed(0), dtype=torch.uint8
)
scored = []


class _OnACard(torch.Tensor):
    is_cuda = True


def _gather_keys(cache, keys, scales, tables, starts):
    for table, start, end in zip(tables, starts, starts[1:], strict=False):
        keys.view(torch.uint8)[start:end] = cache[table, :, :128].flatten(0, 1)[: end - start]


def _logits(query, keys, weights, starts, ends, width=None, **_):
    """DeepGEMM begins each row at its first key if it is given a width."""
    logits = torch.full((len(starts), width or len(keys[0])), -torch.inf)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        products = keys[0][start:end].float() @ query[0][row].float().T
        logits[row, 0 if width else start :][: end - start] = products.relu() @ weights[row]
        scored.append(end - start)
    return logits.as_subclass(_OnACard)


def _top_k(logits, starts, ends, out, *_):
    for row, start, end, picks in zip(logits, starts, ends, out, strict=True):
        best = row[start:end].argsort(descending=True, stable=True)[:TOP_K]
        picks[: len(best)] = best


@contextlib.contextmanager
def _without_binaries():
    stand_ins = [
        (_custom_ops, "cp_gather_indexer_k_quant_cache", _gather_keys),
        (_custom_ops, "top_k_per_row_prefill", _top_k),
        (layers, "fp8_fp4_mqa_logits", _logits),
        (layers, "has_deep_gemm", lambda: True),
        (torch.ops.vllm, "sparse_attn_indexer", layers.sparse_attn_indexer),
        (candidate_blocks, "has_deep_select", lambda: False),
        (builders, "has_deep_gemm", lambda: False),
        (builders, "num_compute_units", lambda _: 188),
        # Small enough for a request to have several chunks, of which one gathers its keys.
        (compat.envs, "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", Fraction(1, 16)),
        (torch.accelerator, "empty_cache", lambda: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (SERVER, "process_group", lambda: None),
    ]
    with contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(mock.patch.object(*stand_in, create=True))
        yield


def _metadata(config, requests, ratio):
    lengths, new = torch.tensor(requests, dtype=torch.int32).T.contiguous()
    starts = torch.nn.functional.pad(new.cumsum(0), (1, 0)).int()
    tokens, tables = int(starts[-1]), torch.arange(len(new) * PAGES).view(-1, PAGES).int()
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(new),
        num_actual_tokens=tokens,
        max_query_len=int(new.max()),
        max_seq_len=int(lengths.max()),
        block_table_tensor=tables,
        slot_mapping=torch.arange(tokens),
    )
    spec = MLAAttentionSpec(
        block_size=PAGE * ratio,
        num_kv_heads=1,
        head_size=132,
        dtype=torch.uint8,
        tokens_per_state=ratio,
    )
    builder = builders.DeepseekV32IndexerMetadataBuilder(
        spec, [PREFIX], config, torch.device("cpu"), block_table_width=PAGES
    )
    metadata = builder.build(0, common)
    metadata.num_decodes = 0  # Their rows stay, but their kernels are binaries.
    return metadata


def _layer(**options):
    cache, picks = SimpleNamespace(prefix=PREFIX, kv_cache=CACHE), torch.zeros(256, TOP_K).int()
    sizes = 128, "ue8m0", TOP_K, 128, 2048, 8192
    layer = layers.SparseAttnIndexer(cache, *sizes, picks, skip_k_cache_insert=True, **options)
    layer.topk_backend = "per_row"
    return layer


def _as_v32_calls(layer, x, query, _, weights):
    """V3.2's attention has no layer in between."""
    from vllm.models.deepseek_v32.attention import sparse_attn_indexer

    sizes = 128, "ue8m0", TOP_K, 128, 2048, 8192
    flags = dict(use_pcp=False, pcp_shard_decode_requests=False, topk_backend="per_row")
    known = inspect.signature(sparse_attn_indexer).parameters
    sparse_attn_indexer(
        *(x, PREFIX, CACHE, query, None, None, weights, *sizes, layer.topk_indices_buffer),
        skip_k_cache_insert=True,
        dense_mha_metadata_layer_name="",
        **{name: value for name, value in flags.items() if name in known},
    )


def _step(config, model, metadata):
    """Returns all that the model's indexers write, and how many keys this rank scored."""
    tokens, generator = len(metadata.slot_mapping), torch.Generator().manual_seed(1)
    shared = dict(candidate_blocks=torch.zeros(256, 4).int(), candidate_block_size=BLOCK)
    with set_current_vllm_config(config):
        is_v41 = model == "V4.1"
        indexers = [_layer(**shared, candidate_write=True), _layer(**shared)] * is_v41 or [_layer()]
    scored.clear()
    with set_forward_context({PREFIX: metadata}, config):
        for layer in indexers:
            query = torch.randn(tokens, HEADS, 128, generator=generator).to(torch.float8_e4m3fn)
            weights = torch.rand(tokens, HEADS, generator=generator)
            call = _as_v32_calls if model == "V3.2" else type(layer).forward_cuda
            call(layer, torch.empty(tokens, 1), query, None, weights)
    outputs = *(layer.topk_indices_buffer for layer in indexers), shared["candidate_blocks"]
    return [output.tolist() for output in outputs], sum(scored)


def _traces_whole(config):
    """Other models have this layer inside torch.compile, which allows no break in the graph."""
    with set_current_vllm_config(config):
        layer, graphs = _layer(), []

    def backend(graph, _):
        graphs.append(graph.code)
        return lambda *_: (None,)

    with (
        mock.patch.object(torch.ops.vllm, "sparse_attn_indexer", lambda x, *_, **__: x.cos()),
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        set_forward_context(None, config),
    ):
        x = torch.ones(4, 1)
        torch.compile(layer.forward_cuda, backend=backend, fullgraph=True)(x, x, None, x)
    return len(graphs) == 1 and "cos" in graphs[0]


def observe(cases):
    """Returns, for each model, batch and count of ranks, the result alone and each rank's."""
    load_general_plugins()
    os.environ["SM12X_PLUGIN"] = "1"
    torch.set_num_threads(1)
    config, ratios = config_for(small("v4-4")), {"V4": 4, "V4.1": 2, "V3.2": 1}
    make_small_prompts_pay(setattr)
    alone = SimpleNamespace(world_size=1, unique_name="alone")
    with _without_binaries(), mock.patch.object(compat, "get_tp_group", lambda: alone, create=True):
        workspace.init_workspace_manager(torch.device("cpu"))
        with set_current_vllm_config(config):
            built = {(m, b): _metadata(config, BATCHES[b], ratios[m]) for m, b, _ in cases}
        stock = {key: _step(config, key[0], metadata) for key, metadata in built.items()}
        found = {"traces whole": _traces_whole(config)}
        for ranks in {case[2] for case in cases}:
            keys = [case[:2] for case in cases if case[2] == ranks]

            def run(rank, keys=keys):
                compat.get_tp_group = mock.Mock(return_value=GlooGroup())
                # Keys that an earlier run has gathered would hide a gather that is left out.
                return [_fresh_step(config, key[0], built[key]) for key in keys]

            for key, *results in zip(keys, *on_ranks(ranks, run), strict=True):
                found[*key, ranks] = stock[key], results
    return found


def _fresh_step(*step):
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(torch.device("cpu"))
    return _step(*step)
