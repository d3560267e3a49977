"""Time a MoE layer on our kernels and on vLLM's TritonExperts, both as vLLM serves them.

    python -m tests.gpu.vllm.benchmark [--models ...] [--schemes ...] [--tokens ...]

From 16-bit input and routing to 16-bit output, by CUDA graph replay. The calls in a graph have
different uniform routing, so that weights come from memory and not from L2.
"""

import argparse
import os
import statistics

import torch
import triton
import vllm
from vllm.v1.worker import workspace

from sm12x_plugin.bench.card import microseconds
from sm12x_plugin.engines.vllm import register
from sm12x_plugin.moe.synthetic import SCHEMES
from tests.layers import DEVICE, mean_relative_error, normal_batches, normal_case
from tests.support.models import HEADLINE, MODELS
from tests.support.vllm_layers import modular_kernel

SIZES = [1, 4, 16, 64, 1024, 8192]
REST = 0.2


def start():
    """Sets vLLM up with the plugin, and names the card and the versions."""
    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1", VLLM_USE_DEEP_GEMM="0")
    register()
    workspace.init_workspace_manager(DEVICE)
    return f"{torch.cuda.get_device_name()}, vLLM {vllm.__version__}, Triton {triton.__version__}"


def kernels_of(name, scheme):
    """The layer's shape, and stock's and our function of a batch."""
    shape = MODELS[name].shape
    if scheme == "block" and shape.inner % 128 and not shape.block:
        shape = shape._replace(block=(64, 64))  # As vLLM refines the scales for such a shard.
    layer, _ = normal_case(shape, scheme, 1)
    _, stock = modular_kernel(layer, shape.top_k, moe_backend="triton")
    experts, ours = modular_kernel(layer, shape.top_k)
    assert type(experts).__name__ == "Sm12xExperts"
    return shape, stock, ours


def scratch_megabytes(run, batch):
    """The most that a call holds beside its output, vLLM's workspace included."""
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = run(batch)
    return (torch.cuda.max_memory_allocated() - before - out.nbytes) / 1e6


def compare(name, scheme, sizes):
    """Print a table row, and return the speed-up at each size."""
    (shape, stock, ours), times = kernels_of(name, scheme), []
    for tokens in sizes:
        batches = normal_batches(shape, tokens)
        actual, expected = (torch.cat([run(batch) for batch in batches]) for run in (ours, stock))
        assert mean_relative_error(actual, expected) < 0.05
        times.append([microseconds(run, batches, REST) for run in (stock, ours)])
    cells = [f"{theirs:.1f} / {mine:.1f}" for theirs, mine in times]
    memory = " / ".join(f"{scratch_megabytes(run, batches[0]):.0f}" for run in (stock, ours))
    print(f"| {name} | {scheme} | {' | '.join(cells)} | {memory} |", flush=True)
    return [theirs / mine for theirs, mine in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=HEADLINE)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES[:3])
    parser.add_argument("--tokens", nargs="+", type=int, default=SIZES)
    options = parser.parse_args()

    print(start())
    print("Stock / ours: microseconds by token count, and scratch MB at the last.")
    print(f"| Layer | Scheme | {' | '.join(map(str, options.tokens))} | Scratch |")
    for scheme in options.schemes:
        rows = [compare(name, scheme, options.tokens) for name in options.models]
        means = [f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows, strict=True)]
        print(f"| geometric mean | {scheme} | {' | '.join(means)} | |", flush=True)


if __name__ == "__main__":
    main()
