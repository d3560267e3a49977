"""Time a block-FP8 linear layer on our kernels and on vLLM's, input quantization included.

    python -m benchmarks.dense [--layers ...] [--tokens ...]

By CUDA graph replay. Each call in a graph has its own weights, so that they come from memory.
"""

import argparse
import functools
import os
import statistics

import torch
import triton
import vllm
from vllm import _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.utils.deep_gemm import fp8_gemm_nt

from benchmarks.clock import microseconds
from sm12x_plugin import fp8_linear
from sm12x_plugin.autotune.dense import DenseLayer
from sm12x_plugin.core.formats import FP8_BLOCK
from sm12x_plugin.engines.vllm.ops import block_linear as adapter
from tests.layers import mean_relative_error
from tests.support.linears import normal_call
from tests.support.models import LINEARS

BF16, BLOCK, COPIES = torch.bfloat16, [128, 128], 48


def quantized(x, by_column):
    return fp8_utils.per_token_group_quant_fp8(
        x, 128, column_major_scales=by_column, use_ue8m0=False
    )


def cutlass(x, weight, scale):
    values, scales = quantized(x, True)
    return _custom_ops.cutlass_scaled_mm(values, weight.T, scales, scale.T, BF16)


def vllms_triton(x, weight, scale):
    values, scales = quantized(x, False)
    return fp8_utils.w8a8_triton_block_scaled_mm(values, weight, scales, scale, BLOCK, BF16)


BESIDE_CUTLASS = DenseLayer(
    adapter.SERVER, FP8_BLOCK, adapter._CUTLASS, functools.partial(adapter._on_cutlass, BF16)
)


def as_vllm_serves_it(x, weight, scale):
    values, scales = quantized(x, True)
    return BESIDE_CUTLASS(values, [weight, scale], scales)


def deep_gemm(x, weight, scale):
    """With float32 scales, which it takes on Hopper only."""
    values, scales = fp8_utils.per_token_group_quant_fp8(
        x, 128, column_major_scales=True, tma_aligned_scales=True, use_ue8m0=False
    )
    out = x.new_empty(len(x), len(weight))
    fp8_gemm_nt((values, scales), (weight, scale), out, is_deep_gemm_e8m0_used=False)
    return out


KERNELS = {
    "CUTLASS": cutlass,
    "Triton": vllms_triton,
    "fp8_linear": fp8_linear,
    "plugin": as_vllm_serves_it,
}


def rested_microseconds(kernel, calls):
    return microseconds(lambda call: kernel(*call), calls, rest=0.5)


def compare(name, sizes):
    """Print a table row, and return each kernel's time at each size."""
    shape = LINEARS[name]
    copies = [normal_call(shape, 1, seed=seed) for seed in range(COPIES)]
    times = []
    for tokens in sizes:
        x = normal_call(shape, tokens).x[:, 0]
        calls = [(x, copy.weight[0], copy.weight_scale[0]) for copy in copies]
        for kernel in KERNELS.values():
            assert mean_relative_error(kernel(*calls[0]), cutlass(*calls[0])) < 0.01
        times.append([rested_microseconds(kernel, calls) for kernel in KERNELS.values()])
    cells = [" / ".join(f"{t:.1f}" for t in cell) for cell in times]
    print(f"| {shape.n} x {shape.k} | {' | '.join(cells)} |", flush=True)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    plain = [name for name, shape in LINEARS.items() if shape[2:] == (FP8_BLOCK, 1)]
    parser.add_argument("--layers", nargs="+", choices=plain, default=plain[:4])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 4096])
    parser.add_argument("--deep-gemm", action="store_true", help="time it too (Hopper and nvcc)")
    options = parser.parse_args()
    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1")
    if options.deep_gemm:
        KERNELS["DeepGEMM"] = deep_gemm

    print(f"{torch.cuda.get_device_name()}, vLLM {vllm.__version__}, Triton {triton.__version__}")
    print(f"Microseconds by token count: {' / '.join(KERNELS)}")
    print(f"| N x K | {' | '.join(map(str, options.tokens))} |")
    with set_current_vllm_config(VllmConfig()):
        rows = [compare(name, options.tokens) for name in options.layers]
    for index, name in list(enumerate(KERNELS))[2:]:
        by_size = zip(*rows, strict=True)
        means = (statistics.geometric_mean(t[0] / t[index] for t in cells) for cells in by_size)
        print(f"| {name} against CUTLASS | {' | '.join(f'{mean:.2f}x' for mean in means)} |")


if __name__ == "__main__":
    main()
