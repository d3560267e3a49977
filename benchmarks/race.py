"""What the plugin adds to vLLM's first start and to a later one, and whether its choices repeat.

    python -m benchmarks.race {v4-flash,v4.1-flash,v3} [--layers 8] [--drafts {mtp,dspark}]
        [--starts 5] [vLLM's engine flags]

The model is that of `benchmarks.step`, and each start is a process of its own. The engine's own
kernels are built first, by a start with the plugin and one without. The plugin's first start then
has no tuning file and none of the plugin's kernels in Triton's cache.
"""

import argparse
import importlib
import os
import tempfile
import time
from pathlib import Path

from benchmarks import step
from sm12x_plugin.core import tuning
from sm12x_plugin.policy.timings import we_win, winners

APART = 1.05


def _start(folder, flags, variables, seconds):
    os.environ.update(variables, SM12X_FORCE="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    for module in ("vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker", "benchmarks.ranks"):
        importlib.import_module(module)
    began = time.time()
    engine = step.Engine(folder, flags)
    seconds.value = time.time() - began
    del engine


def seconds_to_start(folder, flags, **variables):
    """The time from vLLM's import, which the plugin has no part in, until its engine is ready."""
    seconds = step.SPAWN.Value("d")
    process = step.SPAWN.Process(target=_start, args=(folder, flags, variables, seconds))
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit("The engine failed; its error is above.")
    return seconds.value


def choices_in(cache):
    """By layer and batch size: our time over the engine's, and whether our kernels run it."""
    found = {}
    for timing in (t for path in cache.glob("sm*.json") for t in tuning.read(path).timings):
        if not timing.shared:
            found[timing.layer, "all"] = timing.engine_speedup, we_win(timing.engine_speedup)
            continue
        times = timing.plugin_microseconds, timing.engine_microseconds
        for size, ours, engine, wins in zip(timing.tokens, *times, winners(timing), strict=True):
            found[timing.layer, size] = ours / engine, wins
    return found


def report_choices(caches):
    starts = [choices_in(cache) for cache in caches]
    cells = {cell: [start[cell] for start in starts if cell in start] for cell in starts[0]}
    differing = {cell: runs for cell, runs in cells.items() if len({w for _, w in runs}) > 1}
    print(f"{len(differing)} of {len(cells)} choices differ between {len(starts)} first starts")
    for cell, runs in differing.items():
        ratios = sorted(ratio for ratio, _ in runs)
        middle = ratios[len(ratios) // 2]
        mark = " (over 5% apart)" * (max(middle, 1 / middle) > APART)
        print(f"  {cell}: {ratios[0]:.3f} to {ratios[-1]:.3f}{mark}")


def main():
    from benchmarks.ranks import DRAFTS, RANKS, write_rank

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=RANKS)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--starts", type=int, default=5)
    parser.add_argument("--drafts", choices=DRAFTS)
    options, flags = parser.parse_known_args()
    flags = [*RANKS[options.model][1], *DRAFTS.get(options.drafts, ()), *flags]
    with tempfile.TemporaryDirectory() as name:
        (model := (root := Path(name)) / "model").mkdir()
        write_rank(model, options.model, options.layers, options.drafts)

        def start(title, cache=None):
            variables = dict(SM12X_PLUGIN="1", SM12X_CACHE_DIR=str(cache)) if cache else {}
            print(f"{title}: {seconds_to_start(str(model), flags, **variables):.0f} s", flush=True)

        for name, cache in (("triton-spent", root / "spent"), ("triton", None)):
            os.environ["TRITON_CACHE_DIR"] = str(root / name)
            start("Building the engine's kernels", cache)
        start("Without the plugin")
        caches = [root / str(index) for index in range(options.starts)]
        start("First start", caches[0])
        start("Later start", caches[0])
        for cache in caches[1:]:
            start("First start, with the kernels compiled", cache)
        report_choices(caches)


if __name__ == "__main__":
    main()
