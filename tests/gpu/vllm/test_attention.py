"""DeepSeek-V4's attention beside vLLM's own, at every call that a running engine makes.

Random weights hide a fault in a model's log-probabilities, so this compares layer by layer.
"""

import collections
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from sm12x_plugin.ops.attention.caches import read_keys, slots_in, write_keys
from sm12x_plugin.ops.base import worst_row_error
from tests.gpu import v4
from tests.support.v4_checkpoint import write_v4_checkpoint

# vLLM rounds the inputs of four projections in a row to FP8, and the op those of the last two.
MOST_ERROR = 0.15


def written(layer, batch):
    """Each cache, with the slots that a batch writes."""
    slots = [batch.window_slot, *(each for pair in batch.slots for each in pair)]
    return [(cache, each[each >= 0]) for cache, each in zip(layer.caches, slots, strict=True)]


def rows_in(cache, slots):
    if cache.is_floating_point():
        return cache[slots // cache.shape[1], slots % cache.shape[1]]
    return read_keys(cache, slots)


def erase(cache, slots):
    if cache.is_floating_point():
        cache[slots // cache.shape[1], slots % cache.shape[1]] = 0
    elif len(slots):
        write_keys(cache, slots, torch.zeros_like(read_keys(cache, slots)))


def compare_calls(errors):
    """Have each call that our op takes run on vLLM's layer first, and note how far they differ."""
    from sm12x_plugin.engines.vllm.ops import attention

    forward, execute, results = attention.forward, attention.execute, []
    attention.execute = lambda *call: results.append(execute(*call)) or results[-1]

    def both(original, module, positions, x, *rest):
        if not errors["is on"] or (call := attention._read(module, positions, x)) is None:
            return forward(original, module, positions, x, *rest)
        (layer, batch), expected = call, original(module, positions, x, *rest)
        theirs = [rows_in(*each) for each in written(*call)]
        for each in written(*call):
            erase(*each)
        results.clear()
        actual, kind = forward(original, module, positions, x, *rest), module.prefix
        for number, (each, wanted) in enumerate(zip(written(*call), theirs, strict=True)):
            if len(wanted):
                errors[f"{kind}, cache {number}"].append(worst_row_error(rows_in(*each), wanted))
        is_alike, ((_, _, picks),) = batch.window_slot >= 0, results
        if picks is not None:
            keys, own = module.topk_indices_buffer[: len(x)], layer.compressor
            where = own.key_table, own.keys.shape[1], batch.requests[:, None], keys.clamp(min=0)
            slots = slots_in(*where).where(keys >= 0, -1)
            missed = (picks[:, :, None] != slots[:, None, :]).all(dim=2).float().mean(dim=1)
            if (drops := is_alike & (positions >= 4 * (layer.spec.top_k + 1))).any():
                errors[f"{kind}, picks"].append(missed[drops].max().item())
            is_alike &= ~drops | (missed == 0)
        if is_alike.any():
            errors[f"{kind}, output"].append(worst_row_error(actual[is_alike], expected[is_alike]))
        return actual

    attention.forward = both


def serve(model):
    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(VLLM_DEEP_GEMM_WARMUP="skip", SM12X_OPS="linear,attention")
    from vllm import LLM, SamplingParams

    errors = collections.defaultdict(list)
    compare_calls(errors)
    llm = LLM(
        str(model),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=4096,
        max_num_seqs=16,
        max_num_batched_tokens=1024,
        kv_cache_dtype="fp8",
        gpu_memory_utilization=0.03,
        kv_cache_memory_bytes=2**29,
        kernel_config={"enable_jit_warmup": False},
        speculative_config={"method": "dspark", "num_speculative_tokens": 5},
    )
    errors["is on"].append(True)
    # Short requests decode beside a long one's prefill, and most drafts are rejected.
    prompts = [{"prompt_token_ids": text} for text in v4.texts([3, 120, 250, 1020, 3060])]
    for _ in ("cold", "with prefix hits"):
        llm.generate(prompts, SamplingParams(max_tokens=16, ignore_eos=True, detokenize=False))
    del errors["is on"]
    return {what: (max(each), len(each)) for what, each in errors.items()}


def test_every_call_agrees_with_vllms_layer_in_its_output_and_its_caches(tmp_path):
    model = write_v4_checkpoint(tmp_path, drafter="dspark")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        errors = process.submit(serve, model).result()
    print(*(f"{what}: {error:.3f} in {n} calls" for what, (error, n) in errors.items()), sep="\n")
    # Three layers and three of the drafter's. The second has five caches, and the third three.
    kinds = collections.Counter(what.rpartition(", ")[2].split()[0] for what in errors)
    assert kinds == {"output": 6, "cache": 12, "picks": 1}
    assert max(error for error, _ in errors.values()) <= MOST_ERROR
