"""Time each stage of the MoE op alone, beside the least that it has to do.

    python -m benchmarks.profile_moe [--model NAME] [--format SCHEME] [--tokens ...]

Bytes count each input and output once. Products count whole tiles, padding included.
"""

import argparse
import statistics

import torch

from benchmarks.clock import microseconds
from sm12x_plugin.ops.moe.pipeline import Pipeline
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.launch import ceil_div
from tests.layers import DEVICE, FP8_FORMATS, normal_batches, normal_case
from tests.support.models import MODELS
from tests.support.plans import plan_for

STAGES = {"gate_up": "gate/up", "down": "down", "combine": "sum"}
OTHERS = "quantize, sort"


def stage_of(launch):
    return next((name for key, name in STAGES.items() if key in launch.kernel.__name__), OTHERS)


def least_work(shape, plan, batch):
    """Bytes and operations, by stage."""
    counts = batch.topk_ids.flatten().bincount()
    matrix, routes = shape.hidden * shape.inner, batch.topk_ids.numel()
    weights, x = counts.count_nonzero().item() * matrix, batch.x.numel()
    h, outputs = routes * shape.inner, routes * shape.hidden

    if plan.decode:
        return {
            OTHERS: (3 * x + 3 * h, 0),
            "gate/up": (2 * weights + x + 2 * h, 0),
            "down": (weights + h + 2 * x, 0),
        }

    def products(tile):
        return 2 * matrix * tile.m * ceil_div(counts, tile.m).sum().item()

    return {
        OTHERS: (3 * x + 3 * h, 0),
        "gate/up": (2 * weights + x + 2 * h, 2 * products(plan.gate_up)),
        "down": (weights + h + 2 * outputs, products(plan.down)),
        "sum": (2 * outputs + 2 * x, 0),
    }


def profile(layer, shape, tokens):
    device = device_of(DEVICE)
    plan = plan_for(shape, tokens, device)
    if plan.down.early:
        raise SystemExit(f"{tokens} tokens make early reads, so the stages overlap")
    batches = normal_batches(shape, tokens)
    calls = [Pipeline(layer, b, torch.empty_like(b.x)).launches(plan, device) for b in batches]
    work = [least_work(shape, plan, batch) for batch in batches]
    for stage in work[0]:
        moved, operations = map(statistics.fmean, zip(*(w[stage] for w in work), strict=True))
        parts = [[launch for launch in call if stage_of(launch) == stage] for call in calls]
        for call, part in zip(calls, parts, strict=True):
            # Later stages overwrite this one's input.
            last = next(index for index, launch in enumerate(call) if launch is part[-1])
            run(call[:last])
        time = microseconds(run, parts, rest=0.2)
        rate = f"{operations / time / 1e6:.0f}" if operations else ""
        cells = f"{time:.1f} | {moved / 1e6:.0f} | {moved / time / 1e6:.2f} | {rate}"
        print(f"| {tokens} | {stage} | {cells} |", flush=True)


def run(launches):
    for launch in launches:
        launch.run()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=MODELS, default="deepseek-v3-tp8")
    parser.add_argument("--format", choices=FP8_FORMATS, default="block")
    parser.add_argument("--tokens", nargs="+", type=int, default=[4, 64, 1024, 8192])
    options = parser.parse_args()

    shape = MODELS[options.model].shape
    layer, _ = normal_case(shape, options.format, 1)
    print("| Tokens | Stage | Microseconds | MB | TB/s | TFLOP/s |")
    for tokens in options.tokens:
        profile(layer, layer.spec(shape.top_k), tokens)


if __name__ == "__main__":
    main()
