"""`sm12x check`: DeepSeek-style layers through every kernel variant, in each format.

Imports wait for `run`, because Triton reads TRITON_INTERPRET as it is imported.
"""

import os

from sm12x_plugin.core.formats import formats_of
from sm12x_plugin.core.layers import LinearSpec, MoeSpec

# DeepSeek-V3's experts, first projection and shared expert at TP 8, and DeepSeek-V4's wo_a.
_EXPERTS, _SMALL_EXPERTS = MoeSpec(256, 8, 7168, 256), MoeSpec(4, 2, 256, 64)
_LINEAR = {
    "linear": LinearSpec(2112, 7168),
    "linear-narrow": LinearSpec(512, 7168),
    "linear-grouped": LinearSpec(1024, 4096, groups=2),
}
_SMALL_LINEAR = {"linear": LinearSpec(72, 384), "linear-grouped": LinearSpec(64, 256, groups=2)}


def run() -> int:
    from sm12x_plugin.bench.card import describe, why_not_the_gpu

    reason = why_not_the_gpu()
    os.environ["TRITON_INTERPRET"] = "1" if reason else "0"

    import torch
    import triton

    from sm12x_plugin.bench.layer_bench import op_for
    from sm12x_plugin.moe.op import MoeOp
    from sm12x_plugin.moe.synthetic import meta_layer
    from sm12x_plugin.verify.selfcheck import TOLERANCE, self_check

    device, spec = ("cpu", _SMALL_EXPERTS) if reason else ("cuda", _EXPERTS)
    where = f"Triton {triton.__version__}'s interpreter on the CPU ({reason})"
    print(f"Running on {where if reason else describe()}, torch {torch.__version__}")
    print(f"{spec.experts} experts, top-{spec.top_k}, H = {spec.hidden}, I = {spec.inner}\n")

    ops = {format.name: op_for(spec._replace(format=format)) for format in formats_of("moe")}
    ops["block-ue8m0"] = MoeOp(meta_layer(spec, torch.float8_e8m0fnu), MoeOp.of(spec).like)
    ops = dict(sorted(ops.items()))
    ops |= {name: op_for(each) for name, each in (_SMALL_LINEAR if reason else _LINEAR).items()}
    failures = []
    print(f"{'format':<16}{'variants':<10}{'worst row error':<17}result")
    for name, op in ops.items():
        results = self_check(op, torch.device(device)).results
        failed = [f"{name} {result}" for result in results if not result.passed]
        worst = max(result.error for result in results)
        result = "MISMATCH" if failed else "ok"
        print(f"{name:<16}{len(results):<10}{worst:<17.1e}{result}", flush=True)
        failures += failed
    print("", *failures or [f"Every variant is within {TOLERANCE} of the reference."], sep="\n")
    return 1 if failures else 0
