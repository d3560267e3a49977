"""The most memory that a MoE call holds beside its output, vLLM's workspace included.

python -m benchmarks.scratch [--models NAME ...] [--tokens N]
"""

import argparse

import torch
from vllm.v1.worker import workspace

from benchmarks.stock_tiles import kernels_of, start
from tests.layers import DEVICE, normal_batches
from tests.support.models import HEADLINE, MODELS


def megabytes(run, batch):
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(DEVICE)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = run(batch)
    return (torch.cuda.max_memory_allocated() - before - out.nbytes) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=HEADLINE)
    parser.add_argument("--tokens", type=int, default=8192)
    options = parser.parse_args()
    print(start(), "| Layer | Stock, MB | Ours |", sep="\n")
    for name in options.models:
        shape, *kernels = kernels_of(name, "block")
        batch = normal_batches(shape, options.tokens)[0]
        kernels[1](batch)  # The self-check's memory is not the call's.
        print(f"| {name} | {' | '.join(f'{megabytes(run, batch):.0f}' for run in kernels)} |")


if __name__ == "__main__":
    main()
