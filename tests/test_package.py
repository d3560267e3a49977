import inspect
import subprocess
import sys

import sm12x_plugin


def test_importing_loads_no_engine_and_no_gpu_library():
    script = (
        "import sys, sm12x_plugin, sm12x_plugin.engines.vllm\n"
        "assert not {'torch', 'triton', 'vllm', 'sglang'} & set(sys.modules)\n"
        "sm12x_plugin.fused_moe\n"
        "assert not {'vllm', 'sglang'} & set(sys.modules)\n"
        "assert not sys.modules['torch'].cuda.is_initialized()\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_public_call_keeps_its_parameters():
    signature = inspect.signature(sm12x_plugin.fused_moe)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    assert str(inspect.Signature(bare)) == (
        "(x, w13, w2, topk_weights, topk_ids, *, w13_scale, w2_scale, block_shape=None, "
        "per_token=True, a1_scale=None, a2_scale=None, activation='silu', swiglu_limit=None, "
        "swiglu_alpha=None, swiglu_beta=None, expert_map=None, out=None)"
    )
