"""V4's and V4.1's attention beside vLLM's own, at every call that a running engine makes.

Random weights hide a fault in a model's log-probabilities, so this compares layer by layer: with
vLLM's layer, and with the op's reference in float32, from which neither may be further than vLLM.
"""

import collections
import contextlib
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from sm12x_plugin.bench.compare.server import free_port
from sm12x_plugin.ops.attention.caches import read_keys, write_keys
from sm12x_plugin.ops.attention.op import share_swapped
from sm12x_plugin.ops.attention.reference import reference_attention
from sm12x_plugin.ops.attention.spec import FAN_OUT
from sm12x_plugin.ops.base import worst_row_error
from tests.gpu import v4
from tests.gpu.serving import as_a_host
from tests.support.attention import FAULTS, SLIGHT, planted

# vLLM rounds the inputs of four projections in a row to FP8, and the op rounds none.
MOST_ERROR = 0.15


def written(layer, batch):
    """Each cache by its name, with the slots that a batch writes."""
    slots = batch.slots.present().items()
    return {name: (getattr(layer.caches, name), each[each >= 0]) for name, each in slots}


def take(cache, slots):
    """Read rows of a cache, and leave zeros, so that a kernel which fails to write them shows."""
    if cache.is_floating_point():
        places = slots // cache.shape[1], slots % cache.shape[1]
        rows, cache[places] = cache[places], 0
        return rows
    if len(rows := read_keys(cache, slots)):
        write_keys(cache, slots, torch.zeros_like(rows))
    return rows


def compare(errors, layer, batch, vllms, reference, ours):
    """Make the three calls, and note how far they differ. What ours wrote stays."""
    spec, is_alike, found = layer.spec, batch.window_slot >= 0, []
    lists = {"picks": (batch.picks, 1)} if spec.has_indexer else {}
    lists |= {"candidates": (batch.candidates, FAN_OUT)} if spec.names_candidates else {}
    for call in (vllms, reference, ours):
        out, read = call(), take if call is not ours else peek
        rows = {name: read(*where) for name, where in written(layer, batch).items()}
        found.append((out, rows, {name: each.clone() for name, (each, _) in lists.items()}))
    (theirs, their_rows, their_lists), (exact, *_), (actual, our_rows, our_lists) = found

    for name, wanted in their_rows.items():
        if len(wanted):
            errors[spec, name].append(worst_row_error(our_rows[name], wanted))
    for name, (each, size) in lists.items():
        drops = is_alike & ((batch.positions + 1) // spec.ratio > size * each.shape[1])
        if drops.any():
            swapped = share_swapped(our_lists[name], their_lists[name].where(drops[:, None], -1))
            errors[spec, name].append(swapped[drops].max().item())
            # Random keys have nothing in common, so other picks give another output.
            is_alike = is_alike & ~(drops & (swapped > 0) & (name == "picks"))
    if is_alike.any():
        errors[spec, "output"].append(worst_row_error(actual[is_alike], theirs[is_alike]))
        for whose, out in (("ours", actual), ("vLLM's", theirs)):
            errors[spec, whose].append(worst_row_error(out[is_alike], exact[is_alike]))
    return actual


def peek(cache, slots):
    if cache.is_floating_point():
        return cache[slots // cache.shape[1], slots % cache.shape[1]]
    return read_keys(cache, slots)


def compare_calls(tallies):
    """Have each call that our op takes be compared, into the latest of the tallies."""
    from vllm.distributed import tensor_model_parallel_all_reduce as all_reduce

    from sm12x_plugin.engines.vllm.ops import attention

    forward = attention.forward

    def compared(original, module, positions, x, *rest):
        def ours():
            return forward(original, module, positions, x, *rest)

        if not tallies or (call := attention._read(module, positions, x)) is None:
            return ours()
        assert attention._bound(module, *call).plan_for(x, len(x)), "the op was declined"
        return compare(
            tallies[-1],
            *call,
            lambda: original(module, positions, x, *rest),
            lambda: all_reduce(reference_attention(*call)),
            ours,
        )

    attention.forward = compared


def write_model(folder, name, ranks):
    from benchmarks.ranks import write_rank
    from tests.support.vllm_attention import V41_LAYERS

    write_rank(folder, name, 6 if name == "v4.1-flash" else 2, "dspark")
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {key: ranks * text[key] for key in ("num_attention_heads", "o_groups")}
    text |= dict(n_routed_experts=32, moe_intermediate_size=256 * ranks, vocab_size=1024)
    if name == "v4.1-flash":
        text |= V41_LAYERS | dict(candidate_topk_blocks=128)
        text["compress_ratios"] = [*text["compress_ratios"], 0, 0, 0]
    (folder / "config.json").write_text(json.dumps(config))


def unsettle(model):
    """Give the norms and sinks values of their own, as the random loader leaves them all alike."""
    for name, parameter in model.named_parameters():
        if ".attn." in name and ("norm" in name or "sink" in name):
            generator = torch.Generator(parameter.device).manual_seed(len(name))
            parameter.data.add_(torch.empty_like(parameter).normal_(0, 0.3, generator=generator))


def serve(folder, name, faults, variables):
    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(VLLM_DEEP_GEMM_WARMUP="skip", **v4.ALL_OURS, **variables)
    from vllm import LLM, SamplingParams

    from benchmarks.ranks import LOAD_FORMAT, leave_out_hoppers_mhc

    leave_out_hoppers_mhc()
    compare_calls(tallies := [])
    ranks = int(variables.get("WORLD_SIZE", 1))
    # sm_120 has none of Hopper's own kernels for V4.1.
    backend = dict(backend="FLASHMLA_SPARSE_DSV41", indexer_sparse_logits=False)
    llm = LLM(
        str(folder),
        load_format=LOAD_FORMAT,
        skip_tokenizer_init=True,
        enforce_eager=True,
        seed=0,
        max_model_len=8192,
        max_num_seqs=16,
        max_num_batched_tokens=1024,
        kv_cache_dtype="fp8",
        gpu_memory_utilization=0.03,
        kv_cache_memory_bytes=2**29,
        kernel_config={"enable_jit_warmup": False},
        speculative_config={"method": "dspark", "num_speculative_tokens": 5},
        tensor_parallel_size=ranks,
        distributed_executor_backend="external_launcher" if ranks > 1 else None,
        disable_custom_all_reduce=True,
        additional_config={"dspark_fused_markov": False},
        **(dict(language_model_only=True, attention_config=backend) if "4.1" in name else {}),
    )
    llm.apply_model(unsettle)
    # Short requests decode beside a long one's prefill, and most drafts are rejected.
    prompts = [{"prompt_token_ids": text} for text in v4.texts([3, 120, 250, 1020, 6140])]
    runs = {"cold": 12, "with prefix hits": 6} | dict.fromkeys(faults, 4)
    for run, tokens in runs.items():
        tallies.append(collections.defaultdict(list))
        with planted(run) if run in faults else contextlib.nullcontext():
            sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, seed=0)
            llm.generate(prompts, sampling, use_tqdm=False)
        if run in faults:
            llm.reset_prefix_cache()
    return {run: dict(tally) for run, tally in zip(runs, tallies, strict=True)}


def variables_of(ranks):
    if ranks == 1:
        return [{}]
    shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(ranks))
    shared |= dict(LOCAL_RANK="0", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
    return [shared | as_a_host(rank) | dict(RANK=str(rank)) for rank in range(ranks)]


def worst(tally):
    return max(max(each) for (_, what), each in tally.items() if what not in ("ours", "vLLM's"))


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("name", "kinds"), [("v4-flash", 3), ("v4.1-flash", 6)])
def test_every_call_agrees_with_vllm_and_is_as_close_to_float32(name, kinds, ranks, tmp_path):
    write_model(tmp_path, name, ranks)
    own = [f for f in FAULTS if FAULTS[f][0].startswith("v41") == (kinds > 3) and f != SLIGHT]
    faults = own if ranks == 1 else []
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(serve, tmp_path, name, faults, each) for each in variables_of(ranks)]
        runs, *_ = [job.result() for job in jobs]
    cold, warm = runs["cold"], runs["with prefix hits"]
    for (spec, what), each in cold.items():
        print(f"{spec}, {what}: mean {statistics.fmean(each):.3f}, worst {max(each):.3f}")
    print({run: round(worst(tally), 3) for run, tally in runs.items()})

    specs = {spec for spec, _ in cold}
    assert len(specs) == kinds and max(worst(cold), worst(warm)) <= MOST_ERROR
    for spec in specs:
        assert statistics.fmean(cold[spec, "ours"]) <= statistics.fmean(cold[spec, "vLLM's"])
        assert bool(cold.get((spec, "picks"))) == spec.has_indexer
        assert bool(cold.get((spec, "candidates"))) == spec.names_candidates
    assert [fault for fault in faults if worst(runs[fault]) <= MOST_ERROR] == []
