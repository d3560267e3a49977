import inspect
import subprocess
import sys
import tomllib

from packaging.requirements import Requirement

import sm12x_plugin
from sm12x_plugin.engines.sglang import compat as sglang
from sm12x_plugin.engines.vllm import compat as vllm
from tests.engines.processes import ROOT


def test_importing_loads_no_engine_and_no_gpu_library():
    script = (
        "import sys, sm12x_plugin, sm12x_plugin.engines.vllm, sm12x_plugin.engines.sglang\n"
        "assert not {'torch', 'triton', 'vllm', 'sglang'} & set(sys.modules)\n"
        "sm12x_plugin.fused_moe, sm12x_plugin.fp8_linear, sm12x_plugin.mx_linear\n"
        "assert not {'vllm', 'sglang'} & set(sys.modules)\n"
        "assert not sys.modules['torch'].cuda.is_initialized()\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


# A release may add keyword-only parameters with defaults after these, and change nothing else.
CONTRACT = {
    "fused_moe": (
        "(x, w13, w2, topk_weights, topk_ids, *, w13_scale, w2_scale, block_shape=None, "
        "per_token=True, a1_scale=None, a2_scale=None, activation='silu', swiglu_limit=None, "
        "swiglu_alpha=None, swiglu_beta=None, expert_map=None, out=None, w13_global_scale=None, "
        "w2_global_scale=None)"
    ),
    "fp8_linear": (
        "(x, weight, weight_scale, *, block_shape=(128, 128), x_scale=None, bias=None, "
        "row_scale=None, out=None)"
    ),
    "mx_linear": (
        "(x, weight, weight_scale, *, weight_format, global_scale=None, bias=None, "
        "row_scale=None, out=None)"
    ),
}


def test_every_public_function_keeps_its_parameters_and_defaults():
    def spelled(function):
        parameters = inspect.signature(function).parameters.values()
        return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))

    public = {name: getattr(sm12x_plugin, name) for name in sm12x_plugin.__all__}
    assert {name: spelled(value) for name, value in public.items() if callable(value)} == CONTRACT


def test_the_extras_and_the_readme_name_the_tested_releases():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for engine in (vllm.ENGINE, sglang.ENGINE):
        oldest, newest = engine.tested[0], engine.tested[-1]
        allowed = Requirement(extras[engine.package][0]).specifier
        assert oldest in allowed and "99" in allowed
        assert f"{engine.title} ({oldest} to {newest})" in (ROOT / "README.md").read_text()
        # The tests of the patches run only beside a release that has some.
        assert list((ROOT / f"patches/{engine.package}-{newest}").glob("*.patch"))
    assert f"FROM vllm/vllm-openai:v{vllm.ENGINE.tested[-1]}\n" in (ROOT / "Dockerfile").read_text()


def test_the_python_example_runs():
    result = subprocess.run([sys.executable, ROOT / "examples/fused_moe.py"], capture_output=True)
    assert result.returncode == 0 and result.stdout, result.stderr
