"""sm_120's class of attention layer on the CPU, in a process where vLLM's Triton is on.

Its metadata builders and its Triton kernels are real. Plain torch stands in for its binaries.
"""

import contextlib
import inspect
import os
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.model_executor.kernels.attention.dsa import candidate_blocks
from vllm.model_executor.kernels.linear.mxfp8 import flashinfer as mxfp8
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.models.deepseek_v4 import compressor
from vllm.models.deepseek_v4.common.ops import cache_utils, fused_indexer_q
from vllm.models.deepseek_v4.nvidia import flashinfer_sparse
from vllm.models.deepseek_v4.nvidia.ops.o_proj import fused_inv_rope_fp8_quant
from vllm.models.deepseek_v41.nvidia import flashinfer_sparse as v41_sparse
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils import deep_gemm
from vllm.v1.attention.backends.mla import indexer

from sm12x_plugin.autotune import bind
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.ops import attention as adapter
from sm12x_plugin.engines.vllm.ops.attention_baseline import OpBesideVllm
from sm12x_plugin.engines.vllm.server import SERVER
from sm12x_plugin.ops.attention.caches import read_keys
from sm12x_plugin.ops.attention.reference import rotated
from sm12x_plugin.ops.attention.spec import AttentionSpec
from sm12x_plugin.ops.base import worst_row_error
from sm12x_plugin.policy.decide import Decision, Use
from sm12x_plugin.policy.options import Options
from sm12x_plugin.runtime.device import describe
from sm12x_plugin.runtime.dtypes import scale_values
from tests.support import linears
from tests.support.attention import FAULTS, planted, small
from tests.support.linears import as_deep_gemm_packs, multiply_as_deep_gemm
from tests.support.vllm_attention import config_for, decoding, load_attention


def _norm_and_insert(
    q, key, cache, slots, positions, rotations, heads, eps, rows, has_norm=True, *_
):
    rotation, q = rotations[positions], q.float()
    q = rotated(torch.rms_norm(q, q.shape[-1:], eps=eps) if has_norm else q, rotation[:, None])
    key = rotated(key.float(), rotation).bfloat16()
    cache_utils.quantize_and_insert_k_cache(key, cache, slots, rows)
    return torch.nn.functional.pad(q, (0, 0, 0, heads - q.shape[1])).bfloat16()


class _OnACard(torch.Tensor):
    is_cuda = True


def _pick(self, x, query, _, weights):
    decode = get_forward_context().attn_metadata[self.k_cache.prefix].decode
    cache, counts = self.k_cache.kv_cache, decode.seq_lens.flatten()
    tables = decode.block_table.repeat_interleave(len(x) // len(decode.block_table), 0)
    logits = torch.full((len(x), self.max_model_len), -torch.inf)
    for token, (table, count) in enumerate(zip(tables, counts.tolist(), strict=True)):
        slots = (table[:, None] * cache.shape[1] + torch.arange(cache.shape[1])).flatten()[:count]
        products = read_keys(cache, slots) @ query[token].float().T
        logits[token, :count] = products.relu() @ weights[token]
    if (blocks := self.candidate_blocks) is not None:
        bounds, size = (logits.as_subclass(_OnACard), None, counts), self.candidate_block_size
        if self.candidate_write:
            candidate_blocks.select_candidate_blocks(*bounds, blocks.shape[1], size, blocks)
        else:
            candidate_blocks.apply_candidate_mask(*bounds, blocks, size)
    best, picks = logits.topk(self.topk_tokens)
    self.topk_indices_buffer[: len(x)] = picks.where(best > -torch.inf, -1)


def _attend(query, out, bmm1_scale, sinks, **call):
    lists = [
        [call[name] for name in names]
        for names in (
            ("swa_kv_cache", "sparse_indices", "swa_topk_lens"),
            ("compressed_kv_cache", "extra_sparse_indices", "extra_sparse_topk_lens"),
        )
    ]
    for token, heads in enumerate(query):
        seen = [(c[:, :, 0], s[token, 0, : n[token]]) for c, s, n in lists if c is not None]
        keys = torch.cat([read_keys(cache, slots[slots >= 0]) for cache, slots in seen])
        logits = torch.cat([heads.float() @ keys.T * bmm1_scale, sinks[:, None]], dim=1)
        out[token] = logits.softmax(dim=1)[:, :-1] @ keys


def _pack(sf, **_):
    return torch.stack([as_deep_gemm_packs(each.to(torch.float8_e8m0fnu)).T for each in sf]).mT


def _multiply(self, A, B, As, Bs):
    return multiply_as_deep_gemm(A, B, Bs).bfloat16()


def _einsum(equation, inputs, weights, out, recipe):
    x = inputs[0].float() * scale_values(inputs[1]).repeat_interleave(128, dim=2)
    for group, (weight, scale) in enumerate(zip(*weights, strict=True)):
        out[:, group] = multiply_as_deep_gemm(x[:, group], weight, scale)


def _in_float32(self, x):
    return x.float() @ self.weight.float().T


@contextlib.contextmanager
def without_binaries():
    deep_gemm._lazy_init()
    inverse_rope = inspect.getmodule(fused_inv_rope_fp8_quant)
    inverse_rope = inverse_rope._fused_inv_rope_fp8_quant_kernel_impl
    ops, layer = torch.ops._C, flashinfer_sparse.DeepseekV4FlashInferSM120Attention
    not_cuda = mock.Mock(wraps=current_platform, device_type="cpu", is_cuda=lambda: False)
    stand_ins = [
        (ops, "fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert", _norm_and_insert),
        (sparse_attn_indexer.SparseAttnIndexer, "forward", _pick),
        (flashinfer_sparse, "flashinfer_trtllm_batch_decode_sparse_mla_dsv4", _attend),
        (v41_sparse, "flashinfer_trtllm_batch_decode_sparse_mla_dsv4", _attend),
        (v41_sparse, "get_flashinfer_dsv4_workspace", lambda _: None),
        (mxfp8, "mxfp8_e4m3_quantize", linears.quantize_as_flashinfer),
        (mxfp8.vllm_flashinfer, "mm_mxfp8", linears.multiply_as_flashinfer),
        (candidate_blocks, "has_deep_select", lambda: False),
        (compressor.DeepseekV4CompressorKVScoreLinear, "forward", _in_float32),
        (fp8_utils, "transform_sf_into_required_layout", _pack),
        (compat.DeepGemmFp8BlockLinearKernel, "apply_block_scaled_mm", _multiply),
        (compat.QuantFP8, "forward_cuda", lambda _, x: (x, None)),
        (deep_gemm, "_fp8_einsum_impl", _einsum),
        (torch.ops.vllm, "fused_inv_rope_fp8_quant_kernel", inverse_rope),
        # Off CUDA, these two take vLLM's Triton kernels and not its CuTe ones.
        (compressor, "current_platform", not_cuda),
        (fused_indexer_q, "has_cutedsl", lambda: False),
        (indexer, "has_deep_gemm", lambda: False),
        (indexer, "num_compute_units", lambda _: 188),
        (layer, "_get_workspace", staticmethod(lambda _: None)),
        (type(current_platform), "is_arch_support_pdl", lambda *_: False),
        (torch.cuda, "Event", mock.Mock),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
    ]
    with contextlib.ExitStack() as stack:
        for stand_in in stand_ins:
            stack.enter_context(mock.patch.object(*stand_in))
        yield


@contextlib.contextmanager
def _a_start():
    """Yields the lines that the plugin logs. The op's own tests cover the self-check."""
    lines = []
    dense = {k: v for k, v in SERVER.layers.items() if not isinstance(k[0][0], AttentionSpec)}
    SERVER.__init__(SERVER.engine)
    SERVER.layers.update(dense)
    with (
        mock.patch.object(SERVER, "log", lambda _, line: lines.append(line)),
        mock.patch.object(bind._Binding, "_check", lambda _, plans: {plan: plan for plan in plans}),
    ):
        yield lines


def _compare(module, config):
    with _a_start() as log, decoding(module, config, 8) as (op, layer, batch):
        written = [t for t in (*layer.caches, batch.picks, batch.candidates) if t is not None]
        before = [each.clone() for each in written]
        adapter._bound(module, layer, batch)
        is_untouched = all(map(torch.equal, written, before))

        def outcome():
            return op.outcome(lambda: module(batch.positions, batch.x), layer, batch)

        with mock.patch.object(adapter, "execute", wraps=adapter.execute) as executed:
            ours = outcome()
        with mock.patch.object(OpBesideVllm, "is_running", True):
            theirs = outcome()
        exact = op.outcome(lambda: op.reference(layer, batch), layer, batch)[0]
    # Where the indexer drops keys, rounding may swap some.
    sees_all = (batch.positions < op.spec.ratio * op.spec.top_k) | (layer.indexer is None)
    return {
        "class": type(module).__name__,
        "kind": op.spec,
        "log": "\n".join(log),
        "ran ours": executed.called,
        "errors, ours and vLLM's": [
            worst_row_error(each[0][sees_all], exact[sees_all]) for each in (ours, theirs)
        ],
        "error in all that they write": op.error(ours, theirs),
        "the check left the caches": is_untouched,
    }


def _who_runs(module, config, tokens=4, mode=CUDAGraphMode.NONE, **changes):
    with _a_start(), decoding(module, config, 4, cudagraph_runtime_mode=mode) as (_, _, batch):
        window = get_forward_context().attn_metadata[module.swa_cache_layer.prefix]
        vars(window).update(changes)
        x = batch.x.new_zeros(tokens, batch.x.shape[1])
        return adapter.forward(lambda *_: "vLLM's", module, batch.positions, x)


def _log_of(module, config, change):
    with _a_start() as log, decoding(module, config, 4) as (_, _, batch), change:
        if call := adapter._read(module, batch.positions, batch.x):
            adapter._bound(module, *call)
    return "\n".join(log)


def _compiled_ahead(spec, config):
    """By layer, how the kernels that a first start compiles ahead differ from those it needs."""

    def variants(op):
        card = describe((12, 0), 188, "3.8.0")
        launches = [each for _, plan in op.schedule(card) for each in op.launches(plan, card)]
        return {(each.kernel.__name__, *kinds(compiled_for(each))) for each in launches}

    def compiled_for(launch):
        others = launch.kernel.kwargs.get("do_not_specialize") or ()
        return [value for name, value in launch.arguments.items() if name not in others]

    def kinds(values):
        for value in values:
            if isinstance(value, tuple):
                yield from kinds(value)
            else:  # Triton compiles for whether a number is one, or a multiple of 16.
                is_number = type(value) is int
                yield (value == 1, value % 16 == 0) if is_number else getattr(value, "dtype", value)

    ahead, checked = [], []

    def check(binding, plans):
        checked.append(binding.op)
        return {plan: plan for plan in plans}

    SERVER.__init__(SERVER.engine)
    with (
        mock.patch.object(SERVER, "compile_ahead", lambda op, _: ahead.append(op)),
        mock.patch.object(bind._Binding, "_check", check),
    ):
        size, module = config.cache_config.block_size, load_attention(spec, config)
        early = mock.patch.object(config.cache_config, "block_size", size)
        with early, set_forward_context(None, config):
            adapter._read(module, None, None)
        with decoding(module, config, 4) as (_, layer, batch):
            adapter._bound(module, layer, batch)
    by_spec = {op.spec: variants(op) for op in ahead}
    return {op.spec.key: by_spec.get(op.spec, set()) ^ variants(op) for op in checked}


def observe(kinds, faults):
    """Compare these kinds of layer with vLLM's, and plant these faults in them."""
    os.environ.update(SM12X_PLUGIN="1")
    load_general_plugins()
    found = {}
    for kind in kinds:
        config = config_for(small(kind), drafts=True)
        with without_binaries():
            with _a_start():
                module = load_attention(small(kind), config)
            found[kind] = _compare(module, config)
            for fault in (name for name in faults if FAULTS[name][0] == kind):
                found[fault] = _log_of(module, config, planted(fault))
            if kind == "v41-2":
                found["longer than a ring"] = _who_runs(module, config, max_decode_query_len=8)
        if kind == "v4-4":
            found |= _other_cases(module, config)
    return found


def _other_cases(module, config):
    found = {}
    window = module.swa_cache_layer
    changes = {
        "LoRA": mock.patch.object(config, "lora_config", True),
        "MXFP4 keys": mock.patch.object(module.indexer, "use_fp4_kv", True),
        "another cache": mock.patch.object(window, "kv_cache", window.kv_cache[:, :, :528]),
        "a builder that fails": mock.patch.object(window, "get_attn_backend", lambda: None),
    }
    with without_binaries():
        found["with a prefill"] = _who_runs(module, config, num_prefills=1)
        found["in a piecewise graph"] = _who_runs(module, config, mode=CUDAGraphMode.PIECEWISE)
        with mock.patch.object(SERVER, "options", lambda: Options(False, ("linear",))):
            found["not in SM12X_OPS"] = _who_runs(module, config)
        stored = Decision.of(Use.ALWAYS, "")._replace(timing=mock.Mock(knobs={"prefetch": 16}))
        raced = mock.patch.object(bind._Binding, "_decide", lambda _: stored)
        found["with a stored budget"] = _log_of(module, config, raced)
        found["padded"] = _who_runs(module, config, 5)
        found["large"] = _who_runs(module, config, 33, num_decode_tokens=33)
        return found | {name: _log_of(module, config, each) for name, each in changes.items()}


def compiled_ahead():
    os.environ.update(SM12X_PLUGIN="1")
    load_general_plugins()
    wide = small("v4-4", hidden=1024, rank=1024, heads=16, groups=2)
    config = config_for(wide)
    with without_binaries():
        return _compiled_ahead(wide, config)
