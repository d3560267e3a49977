"""The indexer's rows split over processes that gloo joins, through SGLang's own functions."""

import functools
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sm12x_plugin.engines.sglang import comm, compat
from sm12x_plugin.engines.sglang import indexer as adapter
from sm12x_plugin.engines.sglang.server import SERVER
from tests.support.gathers import GlooGroup, make_small_prompts_pay
from tests.support.ranks import on_ranks

HEADS, TOP_K, PAGES = 4, 16, 8
# Each request's length and new tokens.
RAGGED, SHORT = [(3, 3), (1900, 40), (90, 90), (700, 9), (1500, 70)], [(900, 20)]
_, _, V32, V41 = comm.INDEXER_SPLIT.hooks


@pytest.fixture(autouse=True)
def _as_on_sm120(enabled, monkeypatch):
    make_small_prompts_pay(monkeypatch.setattr)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(SERVER, "process_group", lambda: None)
    monkeypatch.setenv("SGLANG_OPT_USE_TILELANG_INDEXER", "1")
    monkeypatch.setenv("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # A fork would wait for its parent's pool of threads.
    yield
    torch.set_num_threads(threads)


def on_attention_ranks(ranks, function, module):
    """Returns `function()` of each rank, once it has been through the hook on loading."""

    def run(rank):
        parallel = SimpleNamespace(attn_tp_group=GlooGroup(), attn_cp_size=1, dcp_size=1)
        parallel.attn_tp_size, parallel.attn_tp_rank = ranks, rank
        compat.get_parallel = module.get_parallel = lambda: parallel
        config = SimpleNamespace(hf_text_config=SimpleNamespace(index_topk=TOP_K))
        adapter.set_up(lambda _: None, SimpleNamespace(model_config=config))
        return function()

    return on_ranks(ranks, run)


def batch_of(requests):
    lengths, new_tokens = zip(*requests, strict=True)
    batch = mock.MagicMock(forward_mode=compat.ForwardMode.EXTEND, attn_cp_metadata=None)
    batch.seq_lens_cpu, batch.extend_seq_lens_cpu = torch.tensor(lengths), list(new_tokens)
    return batch


def v4_picks(requests):
    """Returns both of V4's lists of picks, and how many keys were scored."""
    from sglang.srt.layers.attention.dsa.dsa_topk_backend import DSATopKBackend
    from sglang.srt.layers.attention.dsv4 import indexer

    lengths = torch.cat([torch.arange(n - new, n) + 1 for n, new in requests]).int() // 4
    tables = torch.arange(len(requests) * PAGES).view(-1, PAGES).int()
    tables = tables.repeat_interleave(torch.tensor([new for _, new in requests]), 0)
    rows, generator, scored = len(lengths), torch.Generator().manual_seed(0), []
    keys = torch.randn(len(requests) * PAGES, 64, 128, generator=generator)
    query = torch.randn(rows, HEADS, 128, generator=generator)

    def logits(query, cache, weights, lengths, tables, schedule, width, clean):
        """In TileLang's place. Like that, it leaves what lies past a row's length unwritten."""
        out = torch.full((len(query), width), torch.nan)
        for row, count in enumerate(lengths.tolist()):
            products = keys[tables[row]].flatten(0, 1)[:count] @ query[row, 0].T
            out[row, :count] = products.relu() @ weights[row]
        scored.append(int(lengths.sum()))
        return out

    pages, raw = torch.zeros(2, rows, TOP_K).int()
    backend = indexer.C4IndexerBackendMixin()
    backend.hisparse_coordinator, backend.dsa_topk_backend = None, DSATopKBackend.TORCH
    backend.token_to_kv_pool = SimpleNamespace(
        get_index_k_with_scale_buffer=lambda layer_id: torch.empty(len(keys), 64 * 132)
    )
    backend._forward_prepare_normal = lambda **_: (query, torch.ones(rows, HEADS, 1))
    backend.forward_metadata = SimpleNamespace(
        indexer_metadata=compat.PagedIndexerMetadata(256, 64, tables, lengths, use_topk_v2=False),
        core_metadata=SimpleNamespace(
            positions=lengths, c4_sparse_page_indices=pages, c4_sparse_raw_indices=raw
        ),
    )
    layer = SimpleNamespace(use_fp4_indexer=False, layer_id=0, n_heads=HEADS, index_topk=TOP_K)
    kernels = SimpleNamespace(tilelang_fp8_paged_mqa_logits=logits)
    with mock.patch.dict(
        sys.modules, {"sglang.kernels.ops.attention.dsa.tilelang_kernel": kernels}
    ):
        backend.forward_c4_indexer(
            x=query, q_lora=query, forward_batch=batch_of(requests), c4_indexer=layer
        )
    return [pages.tolist(), raw.tolist()], sum(scored)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_every_rank_of_v4_ends_with_stocks_picks_and_scores_only_its_share(ranks):
    from sglang.srt.layers.attention.dsv4 import indexer

    picks, keys = v4_picks(RAGGED)
    assert len({tuple(row) for row in picks[0]}) > 100
    for own, scored in on_attention_ranks(ranks, lambda: v4_picks(RAGGED), indexer):
        assert own == picks and scored < 1.15 * keys / ranks


def test_every_rank_of_v4_scores_all_of_a_short_batch():
    from sglang.srt.layers.attention.dsv4 import indexer

    stock = v4_picks(SHORT)
    assert on_attention_ranks(2, lambda: v4_picks(SHORT), indexer) == [stock] * 2


@pytest.mark.skipif(not V32.still_needed(), reason="this SGLang has no such split")
def test_sglangs_own_split_of_v32_is_on_for_just_the_long_batch(monkeypatch):
    from sglang.srt.layers.attention.dsa import dsa_indexer

    monkeypatch.setattr(dsa_indexer, "_is_cuda", True)
    monkeypatch.setattr(dsa_indexer, "is_cp_active", lambda _: False)
    layer = SimpleNamespace(n_heads=HEADS, index_topk=TOP_K)
    layer.tp_split_min_rows, layer.dsa_enable_prefill_cp = None, False

    def rows_of(requests):
        split = dsa_indexer.Indexer._indexer_tp_split(
            layer, forward_batch=batch_of(requests), q_offset=sum(new for _, new in requests)
        )
        return split and (split.row_lo, split.row_hi)

    (first, short), (second, _) = on_attention_ranks(
        2, lambda: [rows_of(RAGGED), rows_of(SHORT)], dsa_indexer
    )
    assert first[0] == 0 < first[1] == second[0] < second[1] == 212 and short is None


@pytest.mark.skipif(not V41.still_needed(), reason="this SGLang has no such split")
@pytest.mark.parametrize(
    ("rows", "switch", "is_split"), [(600, None, True), (20, None, False), (600, "0", False)]
)
def test_sglangs_own_split_of_v41_is_on_unless_the_user_chose(rows, switch, is_split, monkeypatch):
    from sglang.srt.layers.attention import deepseek_v4_backend as module

    if switch:
        monkeypatch.setenv("SGLANG_OPT_DSV4_INDEXER_TP_SHARD", switch)
    kind, backend = module.DeepseekV4AttnBackend, mock.MagicMock()
    backend._indexer_row_shard = functools.partial(kind._indexer_row_shard, backend)
    layer = mock.MagicMock(compress_ratio=1, indexer=SimpleNamespace(n_heads=32, index_topk=TOP_K))

    def has_a_shard():
        call = layer, torch.empty(rows, 1), None, None, None, batch_of([(2000, rows)]), None
        inputs = kind._make_low_ratio_prefill_indexer_inputs(backend, *call, allow_row_shard=True)
        return inputs.row_shard is not None

    assert on_attention_ranks(2, has_a_shard, module) == [is_split] * 2
