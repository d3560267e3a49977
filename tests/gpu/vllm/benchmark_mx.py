"""Time MXFP4 experts on our kernels, beside vLLM's TritonExperts on FP8 weights of their shape.

    python -m tests.gpu.vllm.benchmark_mx [--models ...] [--tokens ...]

As in `benchmark.py`. The MXFP4 layers come through vLLM's loader, with DeepSeek-V4's clamp.
"""

import argparse
import dataclasses
import os
import statistics

import torch

from sm12x_plugin.bench.card import microseconds
from sm12x_plugin.bench.floor import bytes_per_second
from sm12x_plugin.engines.vllm.baselines import experts_of, forward
from sm12x_plugin.moe.reference import reference_moe
from sm12x_plugin.moe.synthetic import normal_batch
from tests.gpu.vllm.benchmark import REST, start
from tests.layers import mean_relative_error, normal_batches, normal_case, seeded
from tests.support.models import MODELS
from tests.support.vllm_layers import load, modular_kernel

MXFP4 = [name for name, model in MODELS.items() if model.scheme == "mxfp4"]


def memory_floor(layer, batches, bandwidth):
    """The time to read each expert that is used, and to read and write the tokens."""
    expert = sum(t[0].nbytes for t in (layer.w13, layer.w2, layer.w13_scale, layer.w2_scale))
    used = statistics.mean(batch.topk_ids.unique().numel() for batch in batches)
    return (used * expert + 2 * batches[0].x.nbytes) / bandwidth


def served(layer, top_k, backend):
    loaded = load(layer, "v4-flash", top_k, backend=backend)
    return type(experts_of(loaded)).__name__, lambda batch: forward(loaded, batch)


def compare(name, sizes, bandwidth):
    model = MODELS[name]
    shape = model.shape
    mx = dataclasses.replace(normal_case(shape, "mxfp4", 1)[0], activation=model.activation)
    # vLLM refines the scales of a shard that splits a block.
    fp8, _ = normal_case(shape._replace(block=(32, 32) if shape.inner % 128 else None), "block", 1)
    stock = modular_kernel(fp8, shape.top_k, moe_backend="triton")[1]
    label, ours = served(mx, shape.top_k, "auto")
    assert label == "Sm12xExperts"
    kernels = [("TritonExperts", fp8, stock), (label, mx, ours)]
    probe = normal_batch(shape, 8, torch.bfloat16, seeded())
    try:
        label, theirs = served(mx, shape.top_k, "triton_unfused")
        theirs(probe)
        kernels.append((label, mx, theirs))
    except Exception as error:
        print(f"vLLM's Triton MXFP4 kernel does not run: {error!r}")

    batches = [normal_batches(shape, tokens) for tokens in sizes]
    rows = {}
    for label, layer, run in kernels:
        assert mean_relative_error(run(probe), reference_moe(layer, probe)) < 0.06, label
        rows[label] = [microseconds(run, of_one_size, REST) for of_one_size in batches]
    rows["memory floor"] = [memory_floor(mx, of_one_size, bandwidth) for of_one_size in batches]
    for label, times in rows.items():
        print(f"| {name} | {label} | {' | '.join(f'{t:.1f}' for t in times)} |")
    gains = (a / b for a, b in zip(rows["TritonExperts"], rows["Sm12xExperts"], strict=True))
    print(f"| {name} | speed-up | {' | '.join(f'{gain:.2f}x' for gain in gains)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", choices=MXFP4, default=MXFP4[:2])
    sizes = [1, 2, 4, 8, 16, 32, 64, 256, 1024, 8192]
    parser.add_argument("--tokens", nargs="+", type=int, default=sizes)
    options = parser.parse_args()

    os.environ["SM12X_OPS"] = "moe"
    print(start())
    bandwidth = bytes_per_second() / 1e6
    print(f"Microseconds by token count. Memory reads {bandwidth / 1e6:.2f} TB/s.")
    print(f"| Layer | Kernel | {' | '.join(map(str, options.tokens))} |")
    for name in options.models:
        compare(name, options.tokens, bandwidth)


if __name__ == "__main__":
    main()
