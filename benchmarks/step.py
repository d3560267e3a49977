"""A whole step of vLLM, with the plugin and without: the GPU's time, the host's, and the profile.

    python -m benchmarks.step {v4-flash,v4.1-flash,v3} [--layers 4] [--drafts {mtp,dspark}]
        [--long] [--apart] [vLLM's engine flags]

The model is one rank's share of some layers and of the whole head, with random weights and no
communication. The two engines load side by side, about 1.7 GB a layer each, and then take turns.
With few layers, the clock waits for the host's CPU. `--apart` has room for twice as many, and
leaves the card idle for the plugin's race.
`--long` compares one request at contexts of 4k and 128k, and adds a prompt of 128k to the prefill.
The plugin's rank splits the indexer as it would on a link of 25 GB/s, but gathers nothing.
"""

import argparse
import math
import multiprocessing.connection
import os
import re
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.profiles import Profile, measure

SPAWN = multiprocessing.get_context("spawn")
SIDES = {"stock": "0", "plugin": "1"}
# Requests, and the tokens in each one's prompt.
DECODES = {"1 request": (1, 4096), "4 requests": (4, 2048), "16 requests": (16, 512)}
LONG_DECODES = {"1 request": (1, 4096), "1 request at 128k": (1, 2**17)}
PROMPT = 8192
# The engine reads a longer prompt in chunks of PROMPT tokens.
PREFILLS, LONG_PREFILLS = {"prefill": PROMPT}, {"prefill": PROMPT, "prefill of 128k": 2**17}
# The indexer's gather of keys, its logits and its top-k. Only these are split over the ranks.
INDEXER = re.compile(
    r"gather_indexer_k|mqa_logits|topKPerRow|persistent_topk|^index_(logits|top_k)"
)
# Sparse attention itself, in which Hopper's stock kernels pad the heads and sm_120's do not.
ATTENTION = re.compile(r"attend_kernel|merge_kernel|flash_fwd|mla", re.IGNORECASE)
STEPS, PROFILED_STEPS, ROUNDS, KERNELS_SHOWN = 32, 8, 3, 20
FLAGS = (
    f"--skip-tokenizer-init --max-model-len {PROMPT + 256} --max-num-seqs 16 --disable-log-stats "
    f"--max-num-batched-tokens {PROMPT} --no-enable-prefix-caching --gpu-memory-utilization 0.05 "
    "--kv-cache-memory-bytes 2G"
)


class Result(NamedTuple):
    scores: list[float]
    rounds: list[dict[str, Profile]]
    memory: tuple[int, int]
    # By load, the distinct experts that a layer's batch goes to. NaN where our router runs.
    experts: dict[str, float]


class Engine:
    def __init__(self, folder, flags):
        from vllm import LLM, EngineArgs
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        from benchmarks.ranks import LOAD_FORMAT, leave_out_hoppers_mhc, watch_routes

        words = ["--model", folder, "--load-format", LOAD_FORMAT, *FLAGS.split(), *flags]
        arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words)
        leave_out_hoppers_mhc()
        self.routes_of = watch_routes()
        self.llm = LLM.from_engine_args(EngineArgs.from_cli_args(arguments))

    def request(self, requests, length, tokens, **options):
        import torch
        from vllm import SamplingParams

        from benchmarks.ranks import VOCABULARY

        seeded = torch.Generator().manual_seed(length)
        rows = torch.randint(2, VOCABULARY, (requests, length), generator=seeded).tolist()
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **options)
        return [{"prompt_token_ids": row} for row in rows], sampling

    def decode(self, requests, length, then):
        """Return what `then` makes of the engine's step, once these requests are decoding."""
        core = self.llm.llm_engine
        prompts, sampling = self.request(requests, length, 2 * STEPS)
        for index, prompt in enumerate(prompts):
            core.add_request(f"{index}", prompt, sampling)

        for _ in range(8 + length // PROMPT):  # Past the prompts.
            core.step()
        found = then(core.step)
        assert core.get_num_unfinished_requests() == requests, "too many drafts were accepted"
        while core.has_unfinished_requests():
            core.step()
        return found

    def distinct_experts(self, step):
        """Return the mean count of experts that a layer's batch goes to, over a few steps."""
        routes = [ids for _ in range(PROFILED_STEPS) for ids in self.routes_of(step)]
        return statistics.fmean([len(ids[ids >= 0].unique()) for ids in routes] or [math.nan])

    def prefill(self, length):
        request = self.request(1, length, 1)
        return measure(lambda: self.llm.generate(*request, use_tqdm=False), 1, 1)

    def round(self, loads, prefills):
        def timed(step):
            return measure(step, STEPS, PROFILED_STEPS)

        decodes = {name: self.decode(*load, timed) for name, load in loads.items()}
        return decodes | {name: self.prefill(length) for name, length in prefills.items()}

    def memory(self, length):
        """MiB: what stays, the KV cache included, and the most that a prefill adds to it."""
        import torch

        torch.cuda.reset_peak_memory_stats()
        self.llm.generate(*self.request(1, length, 1), use_tqdm=False)
        held = torch.cuda.memory_allocated()
        return held // 2**20, (torch.cuda.max_memory_allocated() - held) // 2**20

    def scores(self):
        """Of made-up prompts, short enough for the kernels that decode, and longer."""
        found = []
        for length in (4, 8, 16, 64, 600):
            request = self.request(1, length, 1, prompt_logprobs=0)
            (output,) = self.llm.generate(*request, use_tqdm=False)
            pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
            found += [entry[token].logprob for token, entry in pairs]
        return found


def serve(side, folder, flags, ranks, loads, prefills, all_idle, turn, results):
    os.environ.update(SM12X_PLUGIN=SIDES[side], SM12X_FORCE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    engine = Engine(folder, flags)
    if side == "plugin":
        from benchmarks.ranks import split_the_indexer

        split_the_indexer(ranks)
    engine.round(loads, prefills)
    scores, rounds, memory = engine.scores(), [], engine.memory(max(prefills.values()))
    experts = {name: engine.decode(*load, engine.distinct_experts) for name, load in loads.items()}
    for _ in range(ROUNDS):
        all_idle.wait()
        with turn:
            rounds.append(engine.round(loads, prefills))
    results[side] = Result(scores, rounds, memory, experts)
    all_idle.wait()  # An engine that shuts down would disturb the one being timed.


def without_attention(profile):
    """Return the GPU's time outside decode attention, or NaN if no kernel's name shows that."""
    times = profile.times()
    attention = sum(time for name, time in times.items() if ATTENTION.search(name))
    return times.total() - (attention or math.nan)


def in_the_indexer(profile):
    return sum(time for name, time in profile.times().items() if INDEXER.search(name))


def report(results, layers):
    last = {side: results[side].rounds[-1] for side in SIDES}
    loads = list(last["stock"])

    def row(title, cells):
        print(f"| {title} | {' | '.join(cells)} |")

    row("µs a step: median (range)", loads)
    for title, read in (
        ("GPU", lambda profile: profile.times().total()),
        ("GPU without attention", without_attention),
        ("GPU in the indexer", lambda profile: in_the_indexer(profile) or math.nan),
        ("Host", lambda profile: profile.host),
        ("Host in graph launches", lambda profile: profile.launching or math.nan),
        ("Clock", lambda profile: profile.clock),
    ):
        medians = []
        for side in SIDES:
            cells = [[read(each[load]) for each in results[side].rounds] for load in loads]
            medians.append([*map(statistics.median, cells)])
            texts = (f"{statistics.median(c):.0f} ({min(c):.0f} to {max(c):.0f})" for c in cells)
            row(f"{title}, {side}", texts)
        ratios = (f"{stock / ours:.2f}x" for stock, ours in zip(*medians, strict=True))
        row(f"{title}, speed-up", ratios)
    for side in SIDES:
        launches = (len(last[side][load].two_layers(layers)) / 2 for load in loads)
        row(f"Launches a layer, {side}", (f"{count:g}" for count in launches))
    for side in SIDES:
        shares = (in_the_indexer(each) / each.times().total() for each in last[side].values())
        row(f"The indexer's share of the GPU, {side}", (f"{share:.1%}" for share in shares))
    # Stock's router routes every batch size.
    row("Distinct experts a layer", (f"{n:.1f}" for n in results["stock"].experts.values()))

    stock, ours = (results[side].scores for side in SIDES)
    distance = statistics.fmean(abs(a - b) for a, b in zip(stock, ours, strict=True))
    spread = statistics.stdev(stock)
    print(f"\nLog-probabilities differ by {distance:.3f} on average, and spread by {spread:.3f}.")
    for side in SIDES:
        print("{}: {} MiB held, and {} more in prefill.".format(side, *results[side].memory))
    for load in loads:
        for side in SIDES:
            launches = last[side][load].launches()
            print(f"\n{load}, {side}: {sum(launches.values()):.0f} launches")
            for name, microseconds in last[side][load].times().most_common(KERNELS_SHOWN):
                print(f"{microseconds:9.1f} µs {launches[name]:5.1f} x  {name}")
    for side in SIDES:
        print(f"\nTwo layers at {loads[0]}, {side}: start, length and stream")
        kernels = last[side][loads[0]].two_layers(layers)
        for name, stream, start, end in kernels:
            print(f"{start - kernels[0].start:9.1f} {end - start:6.1f} µs {stream:4}  {name}")


def run(sides, job, results):
    shared = SPAWN.Barrier(len(sides)), SPAWN.Lock(), results
    processes = [SPAWN.Process(target=serve, args=(side, *job, *shared)) for side in sides]
    for process in processes:
        process.start()
    multiprocessing.connection.wait([process.sentinel for process in processes])
    shared[0].abort()  # If one ended early, the other must not wait for it.
    for process in processes:
        process.join()
    if not all(side in results for side in sides):
        raise SystemExit("An engine failed; its error is above.")


def main():
    from benchmarks.ranks import DRAFTS, RANKS, write_rank

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=RANKS)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--drafts", choices=DRAFTS)
    parser.add_argument("--long", action="store_true", help="a context of 128k tokens too")
    parser.add_argument("--apart", action="store_true", help="one engine after the other")
    options, flags = parser.parse_known_args()
    ranks, needed = RANKS[options.model]
    flags = [*needed, *DRAFTS.get(options.drafts, ()), *flags]
    flags += ["--max-model-len", str(2**17 + 256)] * options.long
    with tempfile.TemporaryDirectory() as folder, SPAWN.Manager() as manager:
        write_rank(Path(folder), options.model, options.layers, options.drafts)
        results = manager.dict()
        loads = (LONG_DECODES, LONG_PREFILLS) if options.long else (DECODES, PREFILLS)
        for sides in [[side] for side in SIDES] if options.apart else [SIDES]:
            run(sides, (folder, flags, ranks, *loads), results)
        report(dict(results), options.layers)


if __name__ == "__main__":
    main()
