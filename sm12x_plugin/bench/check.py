"""`sm12x check`: DeepSeek-style layers through every kernel variant, in each scheme.

Imports wait for `run`, because Triton reads TRITON_INTERPRET as it is imported.
"""

import os
from functools import partial

# Experts, top-k, hidden size and intermediate size.
_DEEPSEEK_V3_AT_TP8 = (256, 8, 7168, 256)
_SMALL = (4, 2, 256, 64)
# N and K of that model's first projection and its shared expert's, and DeepSeek-V4's wo_a.
_LINEAR = {"linear": (2112, 7168), "linear-narrow": (512, 7168), "linear-grouped": (1024, 4096)}
_SMALL_LINEAR = {"linear": (72, 384), "linear-grouped": (64, 256)}


def run() -> int:
    from sm12x_plugin.bench.card import why_not_the_gpu

    reason = why_not_the_gpu()
    os.environ["TRITON_INTERPRET"] = "1" if reason else "0"

    import torch
    import triton

    from sm12x_plugin.linear import args, selfcheck, synthetic
    from sm12x_plugin.moe.args import Shape
    from sm12x_plugin.moe.selfcheck import audit
    from sm12x_plugin.moe.synthetic import MX_SCHEMES, SCHEMES, meta_layer, normal_batch
    from sm12x_plugin.verify.selfcheck import TOLERANCE

    if reason:
        device, shape, where = "cpu", Shape(*_SMALL), f"Triton's interpreter on the CPU ({reason})"
    else:
        major, minor = torch.cuda.get_device_capability()
        device, shape = "cuda", Shape(*_DEEPSEEK_V3_AT_TP8)
        where = f"{torch.cuda.get_device_name()} (sm_{major}{minor})"
    print(f"Running on {where}, Triton {triton.__version__}, torch {torch.__version__}")
    print(f"{shape.experts} experts, top-{shape.top_k}, H = {shape.hidden}, I = {shape.inner}\n")

    layers = {scheme: meta_layer(shape, scheme) for scheme in SCHEMES + MX_SCHEMES}
    layers["block-ue8m0"] = meta_layer(shape, "block", torch.float8_e8m0fnu)
    batch = normal_batch(shape, 1, torch.bfloat16, torch.Generator(device))
    audits = {name: partial(audit, layer, batch) for name, layer in sorted(layers.items())}
    for name, (n, k) in (_SMALL_LINEAR if reason else _LINEAR).items():
        pattern = synthetic.meta_layer(
            args.Shape(n, k, groups=2 if name == "linear-grouped" else 1)
        )
        audits[name] = partial(selfcheck.audit, pattern, torch.bfloat16, device=batch.x.device)
    failures = []
    print(f"{'scheme':<16}{'variants':<10}{'worst row error':<17}result")
    for name, run_audit in audits.items():
        results = run_audit().results
        failed = [f"{name} {result}" for result in results if not result.passed]
        worst = max(result.error for result in results)
        result = "MISMATCH" if failed else "ok"
        print(f"{name:<16}{len(results):<10}{worst:<17.1e}{result}", flush=True)
        failures += failed
    print("", *failures or [f"Every variant is within {TOLERANCE} of the reference."], sep="\n")
    return 1 if failures else 0
