"""Time TritonExperts on the best of many tile configs, to tell our gain from what tuning gives.

    python -m benchmarks.stock_tiles [--model NAME] [--format SCHEME] [--tokens ...]

Both run as vLLM serves them, by CUDA graph replay, with other routing for each call.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import os

import torch
import triton
import vllm
from triton.runtime.errors import OutOfResources
from vllm.model_executor.layers.fused_moe import override_config
from vllm.v1.worker import workspace

from benchmarks.clock import microseconds
from sm12x_plugin.core.formats import FP8_BLOCKS
from sm12x_plugin.engines.vllm import register
from tests.layers import DEVICE, FP8_FORMATS, normal_batches, normal_case
from tests.support.models import MODELS
from tests.support.vllm_layers import modular_kernel

FIELDS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "GROUP_SIZE_M", "num_warps", "num_stages"
FINALISTS = 3
# Each holds a layer on the card.
COMPILERS = min(10, len(os.sched_getaffinity(0)))
SIZES = [1, 4, 16, 64, 1024, 8192]
REST = 0.2


def start():
    """Sets vLLM up with the plugin, and names the card and the versions."""
    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1", VLLM_USE_DEEP_GEMM="0")
    register()
    workspace.init_workspace_manager(DEVICE)
    return f"{torch.cuda.get_device_name()}, vLLM {vllm.__version__}, Triton {triton.__version__}"


def kernels_of(name, format):
    """The layer's shape, and stock's and our function of a batch."""
    shape = MODELS[name].shape
    if format == "block" and shape.inner % shape.format.group:
        shape = shape._replace(format=FP8_BLOCKS[64, 64])  # As vLLM refines such a shard's.
    layer, _ = normal_case(shape, format, 1)
    _, stock = modular_kernel(layer, shape.top_k, moe_backend="triton")
    experts, ours = modular_kernel(layer, shape.top_k)
    assert type(experts).__name__ == "Sm12xExperts"
    return shape, stock, ours


def configs(shape, tokens):
    routes = tokens * shape.top_k / shape.experts
    rows = (16,) if routes <= 8 else (32, 64) if routes <= 64 else (64, 128)
    columns = (32, 64, 128, 256) if routes <= 8 else (64, 128, 256)
    groups = (1,) if routes <= 8 else (1, 32)
    grid = itertools.product(rows, columns, groups, (4, 8), (3, 4, 5))
    return [dict(zip(FIELDS, values, strict=True), BLOCK_SIZE_K=128, SPLIT_K=1) for values in grid]


def time_on(config, stock, batches, rest=0):
    with override_config(config), contextlib.suppress(OutOfResources):
        return microseconds(stock, batches, rest)
    return math.inf


def fill_triton_cache(options, share):
    start()
    shape, stock, _ = kernels_of(options.model, options.format)
    for tokens in options.tokens:
        batch = normal_batches(shape, tokens)[0]
        for config in configs(shape, tokens)[share::COMPILERS]:
            with override_config(config), contextlib.suppress(OutOfResources):
                stock(batch)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=MODELS, default="deepseek-v3-tp8")
    parser.add_argument("--format", choices=FP8_FORMATS, default="block")
    parser.add_argument("--tokens", nargs="+", type=int, default=SIZES)
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(COMPILERS) as pool:
        pool.starmap(fill_triton_cache, [(options, share) for share in range(COMPILERS)])

    print(start())
    shape, stock, ours = kernels_of(options.model, options.format)
    print(f"| Tokens | Stock | At its best | Ours | Configs tried | Best {', '.join(FIELDS)} |")
    for tokens in options.tokens:
        batches, tried = normal_batches(shape, tokens), configs(shape, tokens)
        tried.sort(key=lambda config, few=batches[:8]: time_on(config, stock, few))
        finals = [(time_on(config, stock, batches, REST), config) for config in tried[:FINALISTS]]
        best, config = min(finals, key=lambda final: final[0])
        default, mine = (microseconds(run, batches, REST) for run in (stock, ours))
        cells = [tokens, f"{default:.1f}", f"{best:.1f}", f"{mine:.1f}", len(tried)]
        cells.append(", ".join(str(config[field]) for field in FIELDS))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
