"""A recorded call must hand the kernels what Triton's own dispatch would."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from sm12x_plugin.core.formats import MXFP4
from sm12x_plugin.ops.attention.spec import AttentionSpec
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.ops.linear import op as linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.mhc.spec import MhcSpec
from sm12x_plugin.ops.moe import op as moe
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.moe_block import op as block
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.launch import Launch
from tests.layers import DEVICE, exact_case, plans_of, plans_on_either_mma
from tests.support import blocks, linears, mhc


@pytest.fixture
def launched(monkeypatch):
    """Lists what each call replays, beside what it would have launched without a recording."""
    calls = SimpleNamespace(replayed=[], direct=[], compiled=0)

    class Compiled:
        def __init__(self, _):
            calls.compiled += 1

        def __getitem__(self, grid):
            return lambda *values: calls.replayed.append((grid[0], *values))

    def run(build, where, *arguments):
        replay.replay(build, where, device_of(where), arguments)
        for kernel, programs, named in build(device_of(where), *arguments):
            calls.direct.append((programs, *(addresses(named[n]) for n in kernel.arg_names)))

    def addresses(value):
        if isinstance(value, tuple):
            return tuple(map(addresses, value))
        return value.data_ptr() if isinstance(value, torch.Tensor) else value

    monkeypatch.setattr(Launch, "compile", lambda launch: Compiled(launch))
    monkeypatch.setattr(replay, "run", run)
    replay._record.cache_clear()
    yield calls
    replay._record.cache_clear()


def shifted(tensor, elements):
    return tensor.new_empty(tensor.numel() + elements)[elements:].view(tensor.shape)


@pytest.mark.parametrize("format", ["block", "tensor", "static", "mxfp4"])
def test_experts_get_their_own_tensors_though_the_first_call_was_in_place(launched, format):
    shape = MoeSpec(4, 2, 256, 128, global_experts=8)
    (first, batch), (second, other) = (exact_case(shape, format, 3, seed=n) for n in (0, 1))
    for plan in plans_of(first, batch):
        moe.execute(first, batch, batch.x, plan)
        compiled = launched.compiled
        moe.execute(second, other, torch.empty_like(other.x), plan)
        assert launched.compiled == compiled
    assert launched.replayed == launched.direct != []


@pytest.mark.parametrize("case", AttentionSpec.examples(full_size=False).values(), ids=str)
def test_attention_gets_its_own_caches_inside_nested_tuples(launched, case):
    op = op_for(case.spec)
    plan = op.schedule(device_of(DEVICE))[0][1]
    for seed in (0, 1):
        compiled, generator = launched.compiled, torch.Generator(DEVICE).manual_seed(seed)
        layer = op.exact_weights(generator)
        op.run(layer, op.exact_batch(layer, plan, generator), plan)
    assert launched.compiled == compiled and launched.replayed == launched.direct != []


def test_each_slab_of_hyper_connections_gets_its_own_rows(launched):
    op = op_for(MhcSpec(64, delayed=True))
    plan = op.schedule(device_of(DEVICE))[-1][1]._replace(slab=64)
    for run in (op.run_reusing, op.run):
        run(*mhc.case(op.spec, 129), plan)
    assert launched.compiled == 6 and launched.replayed == launched.direct


def test_a_block_gets_its_own_tensors_inside_tuples_too(launched):
    spec = blocks.block_of(MoeSpec(4, 2, 128, 128, MXFP4), blocks.HASH_ROUTER)
    first, second = (blocks.exact_block(spec, 3, seed) for seed in (0, 1))
    for plan in plans_on_either_mma(spec):
        block.execute(*first, first[1].x, plan)
        compiled = launched.compiled
        block.execute(*second, torch.empty_like(second[1].x), plan)
        assert launched.compiled == compiled
    assert launched.replayed == launched.direct != []


def test_another_alignment_stride_or_setting_is_another_recording(launched):
    layer, batch = exact_case(MoeSpec(4, 2, 256, 128, MXFP4), "mxfp4", 3)
    wide = torch.empty(3, 512, dtype=batch.x.dtype, device=DEVICE)[:, :256]
    for changes, x in [
        ({}, batch.x),
        ({}, shifted(batch.x, 1)),
        ({}, wide),
        ({"w2_scale": shifted(layer.w2_scale, 1)}, batch.x),
        ({"output_scale": 2.5}, batch.x),
    ]:
        compiled, call = launched.compiled, batch._replace(x=x)
        moe.execute(dataclasses.replace(layer, **changes), call, x, plans_of(layer, batch)[0])
        assert launched.compiled > compiled
    assert launched.replayed == launched.direct


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_dense_layer_whose_groups_have_to_be_copied(launched, dtype):
    shape = LinearSpec(64, 4096, groups=2)
    call = linears.exact_call(shape, 3, dtype)
    call = call._replace(x=call.x.transpose(0, 1).contiguous().transpose(0, 1))
    for plan in linears.every_plan(shape):
        linear.execute(call, call.new_output(torch.bfloat16), plan)
    assert launched.replayed == launched.direct != []
