"""The op under torch.compile, as vLLM runs dense layers."""

import subprocess
import sys

import pytest
import torch

import sm12x_plugin
from sm12x_plugin.ops.linear import api  # noqa: F401  (registers the custom ops)
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.dtypes import FP8
from tests.support.linears import arguments, exact_call

EXTRAS = dict(bias=torch.empty(()), row_scale=torch.empty(()))
CALLS = {
    "plain": (LinearSpec(40, 256), torch.float16, {}),
    "grouped, FP8 in, bias and row scale": (LinearSpec(40, 256, groups=2), FP8, EXTRAS),
}


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, tracing, monkeypatch):
    # The schema check compares inputs before and after, which torch cannot do in FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: allclose(a.float(), b.float(), **k))
    shape, dtype, extras = CALLS[name]
    call = exact_call(shape, 3, dtype, **extras)
    values = [*call[:3], "{}x{}".format(*call.format.block), *call[4:]]
    torch.library.opcheck(torch.ops.sm12x.linear, values)
    torch.library.opcheck(torch.ops.sm12x.linear_out, [*values, call.new_output(torch.float16)])


@pytest.mark.parametrize("name", CALLS)
def test_one_full_graph_serves_every_batch_size(name, tracing):
    shape, dtype, extras = CALLS[name]

    def layer(call):
        first = sm12x_plugin.fp8_linear(**call)
        return first, sm12x_plugin.fp8_linear(**call, out=torch.empty_like(first))

    compiled = torch.compile(layer, fullgraph=True)
    for tokens in (5, 9, 20):
        call = arguments(exact_call(shape, tokens, dtype, **extras))
        for by_token in (call[name] for name in ("x", "x_scale", "row_scale")):
            if by_token is not None:
                torch._dynamo.mark_dynamic(by_token, 0)
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            assert all(map(torch.equal, compiled(call), layer(call)))


@pytest.mark.exhaustive
def test_the_first_use_may_be_inside_a_compiled_function():
    script = (
        "import torch, sm12x_plugin\n"
        "from tests.layers import DEVICE\n"
        "torch.set_default_device(DEVICE)\n"
        "w = torch.ones(8, 8).to(torch.float8_e4m3fn)\n"
        "f = lambda x: sm12x_plugin.fp8_linear(x, w, torch.ones(1, 1))\n"
        "out = torch.compile(f, fullgraph=True, backend='eager')(torch.ones(2, 8).bfloat16())\n"
        "assert (out == 8).all()\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
