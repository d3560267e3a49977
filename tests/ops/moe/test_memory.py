"""What the call reads, writes and needs as scratch."""

import dataclasses
import itertools

import pytest
import torch

from sm12x_plugin.core.formats import FP8_BLOCKS
from sm12x_plugin.ops.moe import scratch
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.op import execute
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.scratch import scratch_bytes
from sm12x_plugin.ops.moe.spec import MoeSpec
from tests.conftest import ON_GPU
from tests.layers import (
    DEVICE,
    arguments,
    assert_every_plan_matches,
    assert_rows_match,
    call,
    exact_case,
    expected_of_call,
    normal_case,
    one_plan_of_each_path,
    plans_of,
    spread,
)
from tests.support.tiers import tiered

SHAPE = MoeSpec(4, 2, 128, 32)


@pytest.mark.parametrize("format", ["block", "tensor", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_out_may_be_x(format, tokens):
    layer, batch = exact_case(SHAPE, format, tokens)
    expected = expected_of_call(layer, batch)
    assert call(layer, batch, out=batch.x) is batch.x
    assert_rows_match(batch.x, expected)


@pytest.mark.parametrize("tokens", [1, 9])
def test_x_and_out_may_be_unaligned_windows(tokens):
    layer, batch = exact_case(SHAPE._replace(hidden=100), "channel", tokens)
    x, out = (batch.x.new_full((tokens + 2, 111), torch.nan) for _ in range(2))
    x[1:-1, 3:103] = batch.x
    call(layer, batch, x=x[1:-1, 3:103], out=out[1:-1, 5:105])
    assert_rows_match(out[1:-1, 5:105], reference_moe(layer, batch))
    assert out.isnan().sum() == out.numel() - batch.x.numel()


@pytest.mark.parametrize("tokens", [1, 9])
def test_inputs_are_left_as_they_were(tokens):
    layer, batch = normal_case(SHAPE._replace(global_experts=8), "static", tokens)

    def contents():
        tensors = [t for t in arguments(layer, batch).values() if torch.is_tensor(t)]
        return [t.flatten().view(torch.uint8).tolist() for t in tensors]

    before = contents()
    call(layer, batch)
    assert contents() == before


def test_an_empty_batch():
    layer, batch = exact_case(SHAPE, "block", 1)
    out = call(layer, Batch(*(tensor[:0] for tensor in batch)))
    assert (out.shape, out.dtype) == ((0, 128), torch.bfloat16)


@pytest.mark.parametrize("format", tiered(["block", "mxfp4", "nvfp4"], always=["block"]))
def test_repeated_calls_are_bit_identical(format):
    shape = MoeSpec(256, 10, 2048, 256) if ON_GPU else MoeSpec(12, 10, 64, 32)
    layer, batch = normal_case(shape, format, 16)
    first = call(layer, batch)
    for _ in range(50 if ON_GPU else 2):
        assert torch.equal(call(layer, batch), first)


@pytest.mark.parametrize("format", ["tensor", "mxfp4", "nvfp4"])
def test_offsets_past_32_bits(format):
    layer, batch = exact_case(MoeSpec(3, 3, 64, 32), format, 3)
    expected = reference_moe(layer, batch)
    layer = dataclasses.replace(layer, w13=spread(layer.w13), w2=spread(layer.w2))
    x = spread(batch.x)
    for plan in one_plan_of_each_path(layer, batch):
        x.copy_(batch.x)
        assert_rows_match(execute(layer, batch._replace(x=x), x, plan), expected, plan)


def test_nothing_is_written_past_the_scratch_size():
    layer, batch = exact_case(SHAPE, "tensor", 3)
    size = scratch_bytes(layer.spec(2), 3, batch.x.dtype)
    memory = torch.full((size + 4096,), 0xAB, dtype=torch.uint8, device=DEVICE)
    for plan in plans_of(layer, batch):
        execute(layer, batch, torch.empty_like(batch.x), plan, memory)
    assert (memory[size:] == 0xAB).all()


@pytest.mark.parametrize("format", tiered(["block", "channel", "mxfp4"], ["block"]))
def test_a_large_batch_is_summed_in_slabs_of_columns(monkeypatch, format):
    layer, batch = exact_case(MoeSpec(3, 2, 1056, 32), format, 3)
    whole = call(layer, batch)
    monkeypatch.setattr(scratch, "_MOST_OUTPUTS_AT_ONCE", 0)
    assert scratch.slabs(layer.spec(2), 3) == [(0, 256), (256, 512), (768, 512)]
    assert_every_plan_matches(layer, batch)
    assert torch.equal(call(layer, batch, out=batch.x), whole)


@pytest.mark.exhaustive
def test_a_tuned_plan_sums_in_slabs_that_fit_l2():
    assert {width for _, width in scratch.slabs(MoeSpec(256, 8, 7168, 256), 8192, 64)} == {512}
    layer, batch = exact_case(MoeSpec(2, 2, 768, 32), "channel", 520)
    plan = plans_of(layer, batch)[-1]
    assert len(scratch.slabs(layer.spec(2), 520, mib=1)) == 3
    in_slabs = execute(layer, batch, torch.empty_like(batch.x), plan._replace(slab_mib=1))
    assert torch.equal(in_slabs, execute(layer, batch, torch.empty_like(batch.x), plan))


def test_scratch_grows_no_faster_than_the_batch():
    shape = MoeSpec(256, 8, 7168, 256, FP8_BLOCKS[128, 128])
    small, large = (scratch_bytes(shape, tokens, torch.bfloat16) for tokens in (8000, 80_000))
    assert large <= 10 * small


def test_scratch_never_shrinks_as_the_batch_grows():
    shape = MoeSpec(256, 8, 7168, 256, FP8_BLOCKS[128, 128])
    sizes = [scratch_bytes(shape, tokens, torch.bfloat16) for tokens in range(1, 4200)]
    assert all(a <= b for a, b in itertools.pairwise(sizes))
