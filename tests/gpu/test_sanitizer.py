"""compute-sanitizer on every variant of sm_120's code, which Hopper runs as with `--as-sm120`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sm12x_plugin.autotune.selfcheck import Probe, compile_plans
from sm12x_plugin.core.formats import FP8_BLOCKS, MXFP4, MXFP8, NVFP4, formats_of
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.mhc.spec import MhcSpec
from sm12x_plugin.ops.moe.op import MoeOp
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.moe_block.op import MoeBlockOp
from sm12x_plugin.ops.moe_block.spec import MoeBlockSpec
from sm12x_plugin.runtime.schedules import plans_in
from tests.support import sm120_on_hopper
from tests.support.attention import KINDS, small
from tests.support.blocks import UE8M0, as_deep_gemm_lays_out, block_of
from tests.support.models import with_packed_scales

# With enough experts that the planner has a batch size for each variant.
EXPERTS = MoeSpec(32, 4, 1024, 256)
_ATTENTION = dict(hidden=512, rank=512, heads=24, groups=3, window=128, top_k=32, context=2**14)
LAYERS = {
    **{format.name: EXPERTS._replace(format=format) for format in formats_of("moe")},
    "packed": EXPERTS._replace(format=MXFP4),
    "packed-swizzled": EXPERTS._replace(format=MXFP4),
    "packed-nvfp4": EXPERTS._replace(format=NVFP4),
    "ragged": MoeSpec(32, 3, 544, 160, FP8_BLOCKS[32, 32], global_experts=64),
    "wide": EXPERTS._replace(hidden=256, inner=2304),
    "wide-mxfp4": EXPERTS._replace(hidden=256, inner=2304, format=MXFP4),
    **{name: case.spec for name, case in MoeBlockSpec.examples(full_size=False).items()},
    "moe-block-ragged": block_of(MoeSpec(30, 3, 544, 160, MXFP4, global_experts=60), shared=MXFP8),
    "packed-moe-block": block_of(EXPERTS._replace(format=MXFP4), shared=UE8M0),
    "mhc": MhcSpec(4096),
    "mhc-delayed": MhcSpec(5120, delayed=True),
    **{f"attention-{kind}": small(kind, **_ATTENTION) for kind in KINDS},
    "linear": LinearSpec(2112, 1024),
    "linear-narrow": LinearSpec(128, 7168, groups=2),
    **{
        f"linear-{format.name}": LinearSpec(2080, 576, format)
        for format in formats_of("linear")
        if format.microscaled
    },
}
OURS = "quantize_ live_maxima sort_kernel decode_ prefill_ combine_ linear_kernel sum_parts mhc_"
OURS += " router_kernel top_k_kernel project_ index_logits attend_kernel merge_kernel"


def run_every_variant(name, cache):
    if torch.cuda.get_device_capability() == (9, 0):
        sm120_on_hopper.install(cache)
    op = op_for(LAYERS[name])
    if name == "packed-moe-block":
        op = MoeBlockOp(as_deep_gemm_lays_out(op.pattern), op.like)
    elif name.startswith("packed"):
        op = MoeOp(with_packed_scales(op.pattern, "swizzled" in name), op.like)
    probe = Probe(op, torch.device("cuda", 0))
    plans = plans_in(op.schedule(probe.card))
    plans = list(dict.fromkeys([*plans, *map(op.fallback, plans)]))
    compile_plans(op, probe.device, plans)
    for plan in plans:
        result = probe.check(plan)
        print(result, flush=True)
        assert result.passed


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("name", LAYERS)
def test_no_variant_has_a_bad_access_or_a_race(name, tool, pytestconfig):
    command = ["compute-sanitizer", "--tool", tool, "--target-processes", "application-only"]
    command += ["--report-api-errors", "no"]  # Triton tries a call that older drivers refuse.
    command += ["--launch-timeout", "300"]  # On a busy host, importing torch outlasts its 10 s.
    command += [f"--kernel-name=kns={kernel}" for kernel in OURS.split()]
    command += [sys.executable, "-m", __name__, name, pytestconfig.cache.mkdir("sm120-on-hopper")]
    # So that each tensor has bounds of its own.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    root = Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    print(name, tool, result.stdout.count(", limit"), "variants")
    is_clean = re.search("SUMMARY: 0 (errors|hazards)", result.stdout)
    assert result.returncode == 0 and is_clean, result.stdout[:6000] + result.stderr[-3000:]


if __name__ == "__main__":
    run_every_variant(*sys.argv[1:])
