"""The experts against vLLM's, for tokens that share them, as a request's drafts do.

python -m benchmarks.sharing
"""

import functools
import os

import torch

from benchmarks.clock import microseconds
from sm12x_plugin.engines.vllm import standalone
from sm12x_plugin.ops.moe.op import MoeOp
from sm12x_plugin.runtime.device import device_of
from tests.layers import DEVICE, normal_batches, seeded
from tests.support.models import MODELS
from tests.support.plans import plan_for


def with_shared_routes(op, tokens, shared):
    """Return batches whose tokens have `shared` experts in common, and no other."""
    spec, batches = op.spec, normal_batches(op.spec, tokens)
    unread, own = (
        torch.randperm(spec.experts, generator=seeded(), device=DEVICE),
        spec.top_k - shared,
    )
    for batch in batches:
        batch.topk_ids[:, :shared] = unread[:shared]
        batch.topk_ids[:, shared:] = unread[shared:][: tokens * own].view(tokens, own)
        unread = unread.roll(-shared - tokens * own)
    return batches


def skewed(op, tokens):
    batches = op.batches(tokens, "skewed", seeded(tokens))
    return [next(batches) for _ in range(16)]


LAYERS = {
    ("deepseek-v4-flash-tp2-mxfp4", "marlin"): {
        f"6 tokens, {n} of 6 routes shared": functools.partial(
            with_shared_routes, tokens=6, shared=n
        )
        for n in (0, 3, 6)
    },
    ("deepseek-v3-tp8", "triton"): {
        f"{n} tokens, skewed": functools.partial(skewed, tokens=n) for n in (4, 16, 64)
    },
}


def main():
    os.environ["VLLM_USE_DEEP_GEMM"] = "0"
    for (model, backend), loads in LAYERS.items():
        op = MoeOp.of(MODELS[model].spec)
        weights = op.weights(seeded())
        ((name, stock),) = standalone.load(op.spec, [weights], backend)
        for load, make in loads.items():
            batches = make(op)
            plan = plan_for(op.spec, len(batches[0].x), device_of(DEVICE))
            kernels = stock, functools.partial(op.run, weights, plan=plan)
            theirs, ours = (microseconds(kernel, batches) for kernel in kernels)
            print(
                f"{model}, {load}: {name} {theirs:.1f} µs, {plan} {ours:.1f}, {theirs / ours:.2f}x"
            )


if __name__ == "__main__":
    main()
