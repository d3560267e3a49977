"""What the self-check and the race cost one rank in vLLM, and how well the race chooses.

    python -m benchmarks.race PRESET [--starts 5] [--bench FILE]

Each start loads one layer of each shape, at vLLM's default sizes, with no tuning file. The first
also has an empty Triton cache. FILE is the JSON of a separate `sm12x bench` of the same preset.
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

GRAPHS = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
LARGEST = 8192


def start(layers, folder):
    """Returns its seconds. The engine's own layers are built too, which a server does anyway."""
    import torch

    from sm12x_plugin.core import tuning
    from sm12x_plugin.engines import race
    from sm12x_plugin.engines.vllm import baselines, linear, moe
    from sm12x_plugin.measure.layer_bench import op_for
    from sm12x_plugin.runtime.device import device_of

    os.environ["SM12X_CACHE_DIR"] = str(folder)
    for forget in (device_of.cache_clear, tuning.load.cache_clear, race._timings.clear):
        forget()
    moe.plans.tables.clear(), linear.plans.tables.clear()
    generator, started = torch.Generator("cuda").manual_seed(0), time.monotonic()
    for layer in layers:
        op = op_for(layer)
        ((_, run),) = baselines.load(layer, [op.weights(generator)], "auto")
        run(next(op.batches(1, "uniform", generator)))
    return time.monotonic() - started


def ratios_in(folder):
    """The engine's time over ours, by layer and batch size."""
    from sm12x_plugin.core import tuning

    return {
        (timing.layer, size): (theirs / ours, timing)
        for path in folder.glob("sm*.json")
        for timing in tuning.read(path).timings
        for size, ours, theirs in zip(*timing[8:11], strict=True)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("preset")
    parser.add_argument("--starts", type=int, default=5)
    parser.add_argument("--bench", type=Path)
    options = parser.parse_args()
    root = Path(tempfile.mkdtemp())
    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1", TRITON_CACHE_DIR=str(root / "triton"))

    from sm12x_plugin.bench import workload
    from sm12x_plugin.engines import race
    from sm12x_plugin.engines.vllm import layers, register
    from sm12x_plugin.policy.findings import we_win

    register()
    object.__setattr__(layers.chooser, "serving", lambda: race.Serving(GRAPHS, LARGEST))
    found = workload.find(options.preset, None).layers
    shapes = [layer for layer in found if getattr(layer, "groups", 1) == 1]
    folders = [root / str(index) for index in range(options.starts)]
    print(f"First start: {start(shapes, folders[0]):.1f} s; tuning files are in {root}")
    print(f"Later start: {start(shapes, folders[0]):.1f} s", flush=True)
    for folder in folders[1:]:
        print(f"First start, with kernels compiled: {start(shapes, folder):.1f} s", flush=True)

    first, *others = map(ratios_in, folders)
    cells = {cell: [run[cell][0] for run in (first, *others) if cell in run] for cell in first}
    differing = {c: r for c, r in cells.items() if len({we_win(1 / ratio) for ratio in r}) > 1}
    print(f"{len(differing)} of {len(cells)} choices differ between starts:")
    for cell, ratios in differing.items():
        print(f"  {cell}: {min(ratios):.3f} to {max(ratios):.3f}")
    if options.bench:
        compare(first, json.loads(options.bench.read_text()))


def compare(raced, report):
    from sm12x_plugin.policy.findings import we_win

    losses = {}
    for table in report["layers"]:
        ours, *peers = (kernel for kernel in table["kernels"] if not kernel["problem"])
        for index, size in enumerate(report["tokens"]):
            if (cell := (table["shape"], size)) in raced:
                ratio, timing = raced[cell]
                family = timing.baseline.split()[0].lower()
                rival = next(p for p in peers if family in p["kernel"].lower())
                times = [kernel["microseconds"][index] for kernel in (ours, rival)]
                is_ours = we_win(1 / ratio if timing.shared else timing.speedup)
                losses[cell] = times[not is_ours] / min(times)
    over = {cell: loss for cell, loss in losses.items() if loss > 1.03}
    print(f"In bench, the kernel chosen is over 3% behind in {len(over)} of {len(losses)} cells:")
    for cell, loss in over.items():
        print(f"  {cell}: {loss:.3f}")


if __name__ == "__main__":
    main()
