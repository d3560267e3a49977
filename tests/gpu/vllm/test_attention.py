"""V4's and V4.1's attention beside vLLM's own, at every call that a running engine makes.

Random weights hide a fault in a model's log-probabilities, so this compares layer by layer. The op
has to agree with vLLM's layer, and be no further than that from the reference in float32.
"""

import collections
import contextlib
import json
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from sm12x_plugin.bench.server import free_port
from sm12x_plugin.core.imports import when_imported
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
# The kinds of layer in each model, its drafter's included.
KINDS = {"v4-flash": 3, "v4.1-flash": 6}


def written(layer, batch):
    """Each cache by its name, with the slots that a batch writes."""
    slots = batch.slots.present().items()
    return {name: (getattr(layer.caches, name), each[each >= 0]) for name, each in slots}


def peek(cache, slots):
    if cache.is_floating_point():
        return cache[slots // cache.shape[1], slots % cache.shape[1]]
    return read_keys(cache, slots)


def erase(cache, slots):
    if cache.is_floating_point():
        cache[slots // cache.shape[1], slots % cache.shape[1]] = 0
    elif len(slots):
        write_keys(cache, slots, torch.zeros_like(read_keys(cache, slots)))


def compare(errors, layer, batch, vllms, reference, ours):
    """Call vLLM's layer, the op and any reference, and note how far they differ."""
    spec, is_real, found = layer.spec, batch.window_slot >= 0, []
    lists = {"picks": (batch.picks, 1)} if spec.has_indexer else {}
    lists |= {"candidates": (batch.candidates, FAN_OUT)} if spec.names_candidates else {}
    for call in filter(None, (vllms, reference, ours)):
        for where in written(layer, batch).values():  # So that a row which is not written shows.
            erase(*where)
        out = call()
        rows = {name: peek(*where) for name, where in written(layer, batch).items()}
        found.append((out, rows, {name: each.clone() for name, (each, _) in lists.items()}))
    (theirs, their_rows, their_lists), *exact, (actual, our_rows, our_lists) = found

    for name, wanted in their_rows.items():
        if len(wanted):
            errors[spec, name].append(worst_row_error(our_rows[name], wanted))
    is_alike = is_real
    for name, (each, size) in lists.items():
        drops = is_real & ((batch.positions + 1) // spec.ratio > size * each.shape[1])
        if drops.any():
            swapped = share_swapped(our_lists[name], their_lists[name].where(drops[:, None], -1))
            errors[spec, name].append(swapped[drops].max().item())
            if name == "picks":  # Random keys have nothing in common, so others change the output.
                is_alike = is_real & ~(drops & (swapped > 0))
    if is_alike.any():
        errors[spec, "output"].append(worst_row_error(actual[is_alike], theirs[is_alike]))
    if exact and is_real.any():
        for whose, out in (("ours", actual), ("vLLM's", theirs)):
            errors[spec, whose].append(worst_row_error(out[is_real], exact[0][0][is_real]))
    return actual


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
            # It is slow, so only the first run has it.
            (lambda: all_reduce(reference_attention(*call))) if len(tallies) == 1 else None,
            ours,
        )

    attention.forward = compared


def write_model(folder, name, drafter, ranks):
    from benchmarks.ranks import write_rank
    from tests.support.vllm_attention import V41_LAYERS

    write_rank(folder, name, 6 if name == "v4.1-flash" else 2, drafter)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {key: ranks * text[key] for key in ("num_attention_heads", "o_groups")}
    text |= dict(n_routed_experts=32, moe_intermediate_size=256 * ranks, vocab_size=1024)
    if name == "v4.1-flash":
        text |= V41_LAYERS | dict(candidate_topk_blocks=128)
        text["compress_ratios"] = [*text["compress_ratios"], 0, 0, 0]
    (folder / "config.json").write_text(json.dumps(config))


def unsettle(model):
    """Vary the norms, sinks and biases, which the random loader leaves nearly alike."""
    for name, parameter in model.named_parameters():
        if ".attn." in name and any(part in name for part in ("norm", "sink", ".ape")):
            generator = torch.Generator(parameter.device).manual_seed(len(name))
            parameter.data.add_(torch.empty_like(parameter).normal_(0, 0.3, generator=generator))


def serve(folder, name, drafter, faults, variables):
    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update(VLLM_DEEP_GEMM_WARMUP="skip", **v4.ALL_OURS, **variables)
    from vllm import LLM, SamplingParams

    from benchmarks.ranks import DRAFTS, LOAD_FORMAT, leave_out_hoppers_mhc

    # sm_120 has none of Hopper's own kernels for V4.1, and does not widen its weights.
    leave_out_hoppers_mhc()
    dense = "vllm.models.deepseek_v41.nvidia.quantization"
    when_imported(dense, lambda: setattr(sys.modules[dense], "mxfp8_linear_as_bf16", lambda: False))
    backend = dict(backend="FLASHMLA_SPARSE_DSV41", indexer_sparse_logits=False)
    own = dict(language_model_only=True, attention_config=backend, max_num_batched_tokens=1024)
    compare_calls(tallies := [])
    ranks = int(variables.get("WORLD_SIZE", 1))
    llm = LLM(
        str(folder),
        load_format=LOAD_FORMAT,
        skip_tokenizer_init=True,
        enforce_eager=True,
        seed=0,
        max_model_len=8192,
        max_num_seqs=8,
        kv_cache_dtype="fp8",
        gpu_memory_utilization=0.03,
        kv_cache_memory_bytes=2**29,
        kernel_config={"enable_jit_warmup": False},
        speculative_config=json.loads(DRAFTS[drafter][1]),
        tensor_parallel_size=ranks,
        distributed_executor_backend="external_launcher" if ranks > 1 else None,
        disable_custom_all_reduce=True,
        additional_config={"dspark_fused_markov": False},
        # For V4, vLLM would compile its hyper-connections anew for each larger size of batch.
        **(own if name == "v4.1-flash" else dict(max_num_batched_tokens=128)),
    )
    llm.apply_model(unsettle)
    # Requests first decode beside others' prefills, and then into a new page. Most drafts fail.
    prompts = [{"prompt_token_ids": text} for text in v4.texts([6125, 1010, 240, 115, 3])]
    runs = {"cold": 24, "with prefix hits": 12} | dict.fromkeys(faults, 12)
    for run, tokens in runs.items():
        tallies.append(collections.defaultdict(list))
        with planted(run) if run in faults else contextlib.nullcontext():
            sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, seed=0)
            llm.generate(prompts, sampling, use_tqdm=False)
    return {run: dict(tally) for run, tally in zip(runs, tallies, strict=True)}


def variables_of(ranks):
    if ranks == 1:
        return [{}]
    shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(ranks))
    shared |= dict(LOCAL_RANK="0", VLLM_ALLREDUCE_USE_SYMM_MEM="0")
    return [shared | as_a_host(rank) | dict(RANK=str(rank)) for rank in range(ranks)]


def worst(tally):
    return max(max(each) for (_, what), each in tally.items() if what not in ("ours", "vLLM's"))


@pytest.mark.parametrize(
    ("name", "drafter", "ranks"),
    [*((name, "dspark", ranks) for name in KINDS for ranks in (1, 2)), ("v4-flash", "mtp", 1)],
)
def test_every_call_agrees_with_vllm_and_is_as_close_to_float32(name, drafter, ranks, tmp_path):
    write_model(tmp_path, name, drafter, ranks)
    is_v41 = name == "v4.1-flash"
    own = [f for f in FAULTS if FAULTS[f][0].startswith("v41") == is_v41 and f != SLIGHT]
    faults = own if (drafter, ranks) == ("dspark", 1) else []
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        job = serve, tmp_path, name, drafter, faults
        runs, *_ = [each.result() for each in [pool.submit(*job, v) for v in variables_of(ranks)]]
    cold, warm = runs["cold"], runs["with prefix hits"]
    for (spec, what), each in cold.items():
        print(f"{spec}, {what}: mean {statistics.fmean(each):.3f}, worst {max(each):.3f}")
    print({run: round(worst(tally), 3) for run, tally in runs.items()})

    specs = {spec for spec, _ in cold}
    assert len(specs) == KINDS[name] and max(worst(cold), worst(warm)) <= MOST_ERROR
    for spec in specs:
        assert statistics.fmean(cold[spec, "ours"]) <= statistics.fmean(cold[spec, "vLLM's"])
        assert bool(cold.get((spec, "picks"))) == spec.has_indexer
        assert bool(cold.get((spec, "candidates"))) == spec.names_candidates
    assert [fault for fault in faults if worst(runs[fault]) <= MOST_ERROR] == []
