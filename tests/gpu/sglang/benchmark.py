"""Time a MoE layer through SGLang's runner, on its Triton kernel and on ours.

    python -m tests.gpu.sglang.benchmark [--models ...] [--tokens ...]

The method is that of the vLLM benchmark. Each row ends with the largest mean relative difference.
"""

import argparse
import importlib.metadata
import os
import statistics
import tempfile
from pathlib import Path

import torch

from sm12x_plugin.bench.card import microseconds
from sm12x_plugin.moe.synthetic import normal_batch
from tests.engines.processes import plugin
from tests.formats import write_format
from tests.layers import mean_relative_error, normal_case, seeded
from tests.support.models import MODELS
from tests.support.sglang_launches import become_scheduler

HEADLINE = ["deepseek-v3-shared-expert", "deepseek-v4-flash-tp4", "minimax-m2.5-tp4", "qwen3.5-35b"]


def compare(name, sizes):
    from tests.support.sglang_layers import runner_for

    shape, generator = MODELS[name].shape, seeded()
    layer, _ = normal_case(shape, "block", 1)
    # Not in place, so that every replay has the same input.
    run = runner_for(layer, shape.top_k, inplace=False, routed_scaling_factor=2.5)
    times, differences = [], []
    for tokens in sizes:
        count = 32 if tokens <= 16 else 4
        batches = [normal_batch(shape, tokens, torch.bfloat16, generator) for _ in range(count)]
        outputs, cell = [], []
        for enabled in (False, True):
            with plugin(enabled):
                outputs.append(torch.cat([run(batch) for batch in batches]))
                cell.append(microseconds(run, batches))
        differences.append(mean_relative_error(*outputs))
        times.append(cell)
    assert 0 < max(differences) < 0.05
    cells = " | ".join(f"{stock:.1f} / {ours:.1f}" for stock, ours in times)
    print(f"| {name} | {cells} | {max(differences):.1%} |", flush=True)
    return [stock / ours for stock, ours in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=HEADLINE)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16, 64, 1024, 8192])
    options = parser.parse_args()

    os.environ["SM12X_FORCE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        become_scheduler(write_format(Path(folder), "block"))
    print(f"{torch.cuda.get_device_name()}, SGLang {importlib.metadata.version('sglang')}")
    print(f"| Stock / ours, microseconds | {' | '.join(map(str, options.tokens))} | Difference |")
    rows = [compare(name, options.tokens) for name in options.models]
    means = [f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows, strict=True)]
    print(f"| geometric mean | {' | '.join(means)} | |")


if __name__ == "__main__":
    main()
