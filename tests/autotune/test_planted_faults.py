"""Faults of the kinds that a new card or compiler could bring. The self-check must catch each."""

import dataclasses

import numpy as np
import pytest
import torch
from triton.runtime import interpreter

from sm12x_plugin.autotune.selfcheck import Probe
from sm12x_plugin.core.formats import FORMATS
from sm12x_plugin.ops.linear import op as linear
from sm12x_plugin.ops.linear.reference import reference_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe import op as moe
from sm12x_plugin.ops.moe import scratch
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.schedules import plan_at
from tests.conftest import ON_GPU
from tests.layers import DEVICE

EXPERTS = MoeSpec(3, 2, 256, 32, activation=Activation(limit=7.0))
DENSE = LinearSpec(128, 512)


def op_of(name, spec=EXPERTS):
    if name == "dense":
        return linear.LinearOp.of(DENSE)
    return moe.MoeOp.of(spec._replace(format=FORMATS[name]))


def result_of(op, tokens, largest=0):
    """Of the variant that serves this many tokens."""
    result = Probe(op, DEVICE, largest).check(plan_at(op.schedule(device_of(DEVICE)), tokens))
    assert result.failure is None
    return result


def in_lane(lane, change):
    return lambda codes: np.where(np.arange(codes.shape[-1]) % 32 == lane, change(codes), codes)


# Each changes e4m3 codes on their way into the MMA.
OPERANDS = {
    "the mantissa is lost": lambda codes: codes & 0xF8,
    "its last bit is lost": lambda codes: codes & 0xFE,
    "subnormals are flushed": lambda codes: np.where(codes & 0x78, codes, 0),
    "the top binade saturates": lambda codes: codes & 0x80 | np.minimum(codes & 0x7F, 0x77),
    "the exponent's top bit sticks": lambda codes: np.where(codes & 0x7F, codes | 0x40, codes),
    "one lane loses its sign": in_lane(17, lambda codes: codes & 0x7F),
    "one lane is dropped": in_lane(31, lambda codes: 0 * codes),
}


@pytest.fixture
def mma(monkeypatch):
    """Plants a fault in the interpreter's MMA. For these plans, its left operand is the weights."""
    if ON_GPU:
        pytest.skip("a GPU's MMA cannot be changed")
    create_dot = interpreter.InterpreterBuilder.create_dot

    def plant(weights=lambda codes: codes, activations=lambda codes: codes, sums=lambda sums: sums):
        def faulty(builder, a, b, *rest):
            a = interpreter.TensorHandle(weights(a.data).astype(a.data.dtype), a.dtype)
            b = interpreter.TensorHandle(activations(b.data.T).T.astype(b.data.dtype), b.dtype)
            product = create_dot(builder, a, b, *rest)
            return interpreter.TensorHandle(sums(product.data).astype(np.float32), product.dtype)

        monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", faulty)

    return plant


@pytest.mark.parametrize("format", ["block", "dense"])
@pytest.mark.parametrize("operand", ["weights", "activations"])
@pytest.mark.parametrize("fault", OPERANDS)
def test_an_operand_that_loses_bits(mma, fault, operand, format):
    mma(**{operand: OPERANDS[fault]})
    assert not result_of(op_of(format), 8).passed


@pytest.mark.parametrize("format", ["block", "dense", "channel", "tensor", "static", "mxfp8"])
def test_sums_that_are_kept_in_float16(mma, format):
    tokens = 1 if format == "mxfp8" else 8  # More would not be multiplied in FP8.
    mma()
    assert result_of(op_of(format), tokens).passed
    mma(sums=lambda sums: sums.astype(np.float16))
    assert not result_of(op_of(format), tokens).passed


@pytest.mark.parametrize("operand", ["weights", "activations"])
@pytest.mark.parametrize(
    "fault",
    [lambda bits: bits & 0xFFE0, in_lane(17, lambda bits: bits & 0x7FFF)],
    ids=["e4m3's last bit is lost", "one lane loses its sign"],
)
def test_a_bfloat16_operand_that_loses_bits(mma, fault, operand):
    op = linear.LinearOp.of(DENSE._replace(format=FORMATS["mxfp8"]))
    mma(**{operand: fault})
    assert not result_of(op, 8).passed


def codes(change):
    return lambda tensor: change(tensor.view(torch.uint8)).view(tensor.dtype)


def wrapping_at(limit):
    """Every expert's offset, in bytes."""

    def wrap(stack):
        flat, size = stack.view(torch.uint8).flatten(), stack.stride(0)
        starts = [expert * size % limit for expert in range(len(stack))]
        return torch.cat([flat[at : at + size] for at in starts]).view(stack.dtype).view_as(stack)

    return wrap


def with_layer(**changes):
    def card(layer, batch):
        changed = {name: change(getattr(layer, name)) for name, change in changes.items()}
        return reference_moe(dataclasses.replace(layer, **changed), batch)

    return card


def with_batch(**changes):
    def card(layer, batch):
        changed = {name: change(getattr(batch, name)) for name, change in changes.items()}
        return reference_moe(layer, batch._replace(**changed))

    return card


def with_output(change):
    return lambda layer, batch: change(reference_moe(layer, batch))


def zeroed(rows):
    return lambda out: out.index_fill(0, torch.arange(len(out), device=DEVICE)[rows], 0)


MANY = MoeSpec(40, 2, 128, 32, global_experts=80, activation=Activation(limit=7.0))
IN_THE_OP = {
    "nibbles are swapped": ("mxfp4", with_layer(w2=lambda packed: packed << 4 | packed >> 4)),
    "FP4's subnormal is flushed": ("mxfp4", with_layer(w13=lambda w: w - (w & 7 == 1).byte())),
    "up has gate's global scale": ("nvfp4", with_layer(w13_global_scale=lambda s: s[:, 0])),
    "one global scale for all": ("nvfp4", with_layer(w2_global_scale=lambda s: s[-1].expand(40))),
    "gate and up change places": ("nvfp4", with_layer(up_first=lambda _: True)),
    "e4m3 scales lose a bit": ("nvfp4", with_layer(w2_scale=codes(lambda s: s & 0xFE))),
    "tiny scales are flushed": ("nvfp4", with_layer(w13_scale=codes(lambda s: s * (s > 7)))),
    "the clamp is ignored": ("mxfp4", with_layer(activation=lambda _: Activation())),
    "scales are one group late": ("mxfp8", with_layer(w13_scale=lambda s: s.roll(1, 2))),
    "UE8M0 loses its top bit": ("mxfp4", with_layer(w13_scale=codes(lambda s: s & 0x7F))),
    "UE8M0 loses its last bit": ("mxfp8", with_layer(w2_scale=codes(lambda s: s & 0xFE))),
    "scales are 3% off": ("block", with_layer(w2_scale=lambda s: s * 1.03)),
    "scales round to UE8M0": ("block", with_layer(w13_scale=lambda s: s.log2().round().exp2())),
    "up has gate's scales": ("channel", with_layer(w13_scale=lambda s: s[:, :32].repeat(1, 2, 1))),
    "all have one expert's scale": ("tensor", with_layer(w2_scale=lambda s: s[-1:].expand_as(s))),
    "the static scale is ignored": ("static", with_layer(a1_scale=lambda _: None)),
    "w13's offsets wrap": ("block", with_layer(w13=wrapping_at(2**18))),
    "w2's offsets wrap": ("mxfp4", with_layer(w2=wrapping_at(2**16))),
    "the scales' offsets wrap": ("mxfp8", with_layer(w13_scale=wrapping_at(2**13))),
    "remote routes run here": ("block", with_layer(expert_map=lambda map: map.clamp(min=0))),
    "ids lose a bit": ("block", with_batch(topk_ids=lambda ids: ids.where(ids < 0, ids & 63))),
    "padding is routed": ("block", with_batch(topk_ids=lambda ids: ids % 80)),
    "router weights are swapped": ("block", with_batch(topk_weights=lambda w: w.flip(1))),
    "rows past 4096 are lost": ("block", with_output(zeroed(slice(4096, None)))),
    "one row in 8192 is lost": ("tensor", with_output(zeroed(slice(5003, 5005)))),
    "row offsets wrap": ("block", with_output(lambda out: out[torch.arange(len(out)) % 4096])),
}


@pytest.mark.parametrize("fault", IN_THE_OP)
def test_a_fault_in_scales_addresses_or_a_large_batch(monkeypatch, fault):
    """The reference stands in for the kernels, as the interpreter is slow at these sizes."""
    format, card = IN_THE_OP[fault]
    for run, is_sound in ((reference_moe, True), (card, False)):
        monkeypatch.setattr(moe, "execute", lambda layer, batch, *_, run=run: run(layer, batch))
        assert result_of(op_of(format, MANY), 8192, largest=8192).passed == is_sound


@pytest.mark.parametrize(
    ("tokens", "change"),
    [
        (8192, zeroed(slice(128, 192))),
        (8192, zeroed(slice(8191, None))),
        (1, lambda out: out * (len(out) > 1)),
    ],
    ids=["the third tile", "the largest batch's last row", "a lone token"],
)
def test_a_dense_layer_that_is_wrong_at_one_size(monkeypatch, tokens, change):
    for spoil, is_sound in ((lambda out: out, True), (change, False)):
        monkeypatch.setattr(
            linear, "execute", lambda call, out, _, f=spoil: f(reference_linear(call, out.dtype))
        )
        assert result_of(op_of("dense"), tokens, largest=8192).passed == is_sound


@pytest.mark.parametrize(
    ("kernel", "name", "most"),
    [("sort_kernel", "routes", 140), ("prefill_down_kernel", "slab_start", 0)],
    ids=["the sort stops early", "the second slab has the first's weights"],
)
def test_a_kernel_that_is_wrong_only_past_a_few_tiles(monkeypatch, kernel, name, most):
    def launches(*arguments):
        found = sound(*arguments)
        for launch in found:
            if launch.kernel.fn.__name__ == kernel:
                launch.arguments[name] = min(launch.arguments[name], most)
        return found

    sound, op = moe._launches, op_of("block", MoeSpec(2, 2, 512, 32))
    monkeypatch.setattr(moe, "_launches", launches)
    monkeypatch.setattr(scratch, "_MOST_OUTPUTS_AT_ONCE", 140 * 512)
    monkeypatch.setattr(scratch, "_layout", scratch._layout.__wrapped__)
    assert result_of(op, 64).passed
    assert not result_of(op, 64, largest=80).passed
