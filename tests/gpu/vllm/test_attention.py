"""V4's and V4.1's attention beside vLLM's own, at every call that a running engine makes.

Random weights hide a fault in a model's log-probabilities, so this compares layer by layer. The op
has to agree with vLLM's layer, and be no further than that from the reference in float32.
"""

import collections
import contextlib
import statistics

import pytest
import torch

from sm12x_plugin.ops.attention.caches import read_keys, write_keys
from sm12x_plugin.ops.attention.op import share_swapped
from sm12x_plugin.ops.attention.reference import reference_attention
from sm12x_plugin.ops.attention.spec import FAN_OUT
from sm12x_plugin.ops.base import worst_row_error
from tests.gpu import v4
from tests.gpu.vllm import few_layers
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


def unsettle(model):
    """Vary the norms, sinks and biases, which the random loader leaves nearly alike."""
    for name, parameter in model.named_parameters():
        if ".attn." in name and any(part in name for part in ("norm", "sink", ".ape")):
            generator = torch.Generator(parameter.device).manual_seed(len(name))
            parameter.data.add_(torch.empty_like(parameter).normal_(0, 0.3, generator=generator))


def serve(folder, name, drafter, faults, variables):
    tallies = []
    llm = few_layers.start(folder, name, drafter, variables, lambda: compare_calls(tallies))
    from vllm import SamplingParams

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


def worst(tally):
    return max(max(each) for (_, what), each in tally.items() if what not in ("ours", "vLLM's"))


@pytest.mark.parametrize(
    ("name", "drafter", "ranks"),
    [*((name, "dspark", ranks) for name in KINDS for ranks in (1, 2)), ("v4-flash", "mtp", 1)],
)
def test_every_call_agrees_with_vllm_and_is_as_close_to_float32(name, drafter, ranks, tmp_path):
    few_layers.write_model(tmp_path, name, drafter, ranks)
    is_v41 = name == "v4.1-flash"
    own = [f for f in FAULTS if FAULTS[f][0].startswith("v41") == is_v41 and f != SLIGHT]
    faults = own if (drafter, ranks) == ("dspark", 1) else []
    runs, *_ = few_layers.on_ranks(ranks, serve, tmp_path, name, drafter, faults)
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
