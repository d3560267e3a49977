"""`sm12x check`: a DeepSeek-style layer through every kernel variant, in each scheme.

Imports wait for `run`, because Triton reads TRITON_INTERPRET as it is imported.
"""

import os

# Experts, top-k, hidden size and intermediate size.
_DEEPSEEK_V3_AT_TP8 = (256, 8, 7168, 256)
_SMALL = (4, 2, 256, 64)


def run() -> int:
    import torch

    from sm12x_plugin.common.capability import has_fp8

    has_gpu = torch.cuda.is_available() and not torch.version.hip
    if not (has_gpu and has_fp8(torch.cuda.get_device_capability())):
        os.environ["TRITON_INTERPRET"] = "1"

    import triton

    from sm12x_plugin.common.device import interpreting
    from sm12x_plugin.moe.layer import Shape
    from sm12x_plugin.moe.selfcheck import TOLERANCE, audit
    from sm12x_plugin.moe.synthetic import SCHEMES, normal_batch, outline

    if interpreting():
        device, shape, where = "cpu", Shape(*_SMALL), "Triton's interpreter on the CPU"
        if not has_gpu:
            where += " (no NVIDIA GPU found)"
        elif not has_fp8(torch.cuda.get_device_capability()):
            where += f" ({torch.cuda.get_device_name()} has no FP8)"
    else:
        major, minor = torch.cuda.get_device_capability()
        device, shape = "cuda", Shape(*_DEEPSEEK_V3_AT_TP8)
        where = f"{torch.cuda.get_device_name()} (sm_{major}{minor})"
    print(f"Running on {where}, Triton {triton.__version__}, torch {torch.__version__}")
    print(f"{shape.experts} experts, top-{shape.top_k}, H = {shape.hidden}, I = {shape.inner}\n")

    layers = {scheme: outline(shape, scheme) for scheme in SCHEMES}
    layers["block-ue8m0"] = outline(shape, "block", torch.float8_e8m0fnu)
    batch = normal_batch(shape, 1, torch.bfloat16, torch.Generator(device))
    failures = []
    print(f"{'scheme':<13}{'variants':<10}{'worst row error':<17}result")
    for name, layer in sorted(layers.items()):
        verdicts = audit(layer, batch).verdicts
        failed = [f"{name} {verdict}" for verdict in verdicts if not verdict.passed]
        worst = max(verdict.error for verdict in verdicts)
        result = "MISMATCH" if failed else "ok"
        print(f"{name:<13}{len(verdicts):<10}{worst:<17.1e}{result}", flush=True)
        failures += failed
    print("", *failures or [f"Every variant is within {TOLERANCE} of the reference."], sep="\n")
    return 1 if failures else 0
