"""Layers and batches for tests, and ways to run them."""

import dataclasses

import torch
import triton
from packaging.version import Version

import sm12x_plugin
from sm12x_plugin.core.formats import FORMATS, formats_of
from sm12x_plugin.ops.base import Op, worst_row_error
from sm12x_plugin.ops.moe import synthetic
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.op import execute
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.scratch import scratch_bytes
from sm12x_plugin.ops.samples import exact_activations
from sm12x_plugin.runtime.device import device_of
from tests.conftest import ON_GPU
from tests.support.plans import plan_for, reachable_plans

DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")
# The interpreter has it from Triton 3.8 on.
HAS_DOT_SCALED = ON_GPU or Version(triton.__version__) >= Version("3.8")
# Triton cannot emulate this one on another card.
HAS_FP4_MMA = HAS_DOT_SCALED and device_of(DEVICE).capability >= (12, 0)
# Op tests run over these, so a new row of the table is tested.
FP8_FORMATS = tuple(format.name for format in formats_of("moe") if not format.microscaled)
MX_FORMATS = tuple(format.name for format in formats_of("moe") if format.is_mx)


def in_format(shape, name):
    """A shape's own blocks stay."""
    return shape if shape.format.name == name else shape._replace(format=FORMATS[name])


def seeded(seed=0):
    return torch.Generator(DEVICE).manual_seed(seed)


def normal_batch(spec, tokens, dtype, generator):
    """Normal activations, routed uniformly."""
    device, experts = generator.device, spec.global_experts or spec.experts
    x = torch.randn(tokens, spec.hidden, generator=generator, device=device, dtype=dtype)
    logits, ids = torch.randn(tokens, experts, generator=generator, device=device).topk(spec.top_k)
    return Batch(x, logits.softmax(1), ids.int())


def exact_case(shape, format, /, tokens, dtype=torch.bfloat16, seed=0, **changes):
    """Inputs on which the kernels must match the reference closely on any tensor core."""
    generator = seeded(seed)
    layer = synthetic.exact_layer(synthetic.meta_layer(in_format(shape, format)), generator)
    _, weights, ids = normal_batch(shape, tokens, dtype, generator)
    layer = dataclasses.replace(layer, **changes)
    x = exact_activations(layer.format, tokens, shape.hidden, generator, layer.a1_scale)
    return layer, Batch(x.to(dtype), weights, ids)


def normal_case(shape, format, tokens, dtype=torch.bfloat16, seed=0):
    generator = seeded(seed)
    layer = synthetic.normal_layer(synthetic.meta_layer(in_format(shape, format)), generator)
    return layer, normal_batch(shape, tokens, dtype, generator)


def normal_batches(shape, tokens):
    """For a timed graph: each is routed afresh, so that its weights are not in L2."""
    generator, count = seeded(tokens), 32 if tokens <= 16 else 4
    return [normal_batch(shape, tokens, torch.bfloat16, generator) for _ in range(count)]


def arguments(layer, batch):
    """The public call's keywords for a layer and a batch."""
    name, limit, alpha, beta = layer.activation
    internal = ("format", "activation", "weight_gate_up", "output_scale")
    internal += ("down_block", "global_experts", "up_first")
    tensors = {k: v for k, v in vars(layer).items() if k not in internal}
    return dict(
        **tensors,
        **batch._asdict(),
        block_shape=layer.format.block,
        per_token=layer.format.activations != "tensor",
        activation=name,
        swiglu_limit=limit,
        swiglu_alpha=alpha,
        swiglu_beta=beta,
    )


def call(layer, batch, **changes):
    return sm12x_plugin.fused_moe(**arguments(layer, batch) | changes)


def expected_of_call(layer, batch, last=None):
    """For the last rows. Activations are rounded or not, by the whole batch's plan."""
    tokens, top_k = batch.topk_ids.shape
    plan = plan_for(layer.spec(top_k), tokens, device_of(DEVICE))
    tail = batch._make(tensor[-(last or tokens) :] for tensor in batch)
    return reference_moe(layer, tail, plan)


def spread(tensor):
    """A copy whose third slice starts past 2 ** 31. Untouched pages cost nothing."""
    strides = (2**30 + 2**20, *tensor.contiguous().stride()[1:])
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def has_scaled_mma(format):
    return HAS_FP4_MMA if format.is_nvfp4 else HAS_DOT_SCALED


def plans_of(layer, batch):
    return plans_on_either_mma(layer.spec(batch.topk_ids.shape[1]))


def plans_on_either_mma(shape):
    """MX weights have plans of their own for the block-scaled MMA, which other cards emulate."""
    device = device_of(DEVICE)
    choices = [device.block_scaled_mma]
    if shape.format.microscaled and has_scaled_mma(shape.format):
        choices = [False, True]
    devices = [dataclasses.replace(device, block_scaled_mma=choice) for choice in choices]
    return [*dict.fromkeys(plan for device in devices for plan in reachable_plans(shape, device))]


def sorted_plans_of(layer, batch):
    return [plan for plan in plans_of(layer, batch) if plan.is_sorted]


def one_plan_of_each_path(layer, batch):
    plans = plans_of(layer, batch)[::-1]
    return list({(plan.decode, plan.grouped): plan for plan in plans}.values())[::-1]


def run_poisoned(layer, batch, plan):
    """With NaN in the output and all through scratch, so that a stale read shows."""
    tokens, top_k = batch.topk_ids.shape
    size = scratch_bytes(layer.spec(top_k), tokens, batch.x.dtype)
    memory = torch.full((size,), 0xFF, dtype=torch.uint8, device=DEVICE)
    return execute(layer, batch, batch.x.new_full(batch.x.shape, torch.nan), plan, memory)


def run_every_plan(layer, batch):
    return {str(plan): run_poisoned(layer, batch, plan) for plan in plans_of(layer, batch)}


def assert_rows_match(actual, expected, label=""):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    assert worst_row_error(actual, expected) <= Op.tolerance, label


def expected_of_every_plan(layer, batch):
    """By the plan's name. Plans that round their activations alike share a reference."""
    by_rounding, expected = {}, {}
    for plan in plans_of(layer, batch):
        if (rounding := (plan.block_scaled_mma, plan.unrounded)) not in by_rounding:
            by_rounding[rounding] = reference_moe(layer, batch, plan)
        expected[str(plan)] = by_rounding[rounding]
    return expected


def assert_every_plan_matches(layer, batch):
    expected = expected_of_every_plan(layer, batch)
    for plan in plans_of(layer, batch):
        assert_rows_match(run_poisoned(layer, batch, plan), expected[str(plan)], plan)
    return next(iter(expected.values()))


def mean_relative_error(actual, expected):
    return ((actual.float() - expected.float()).abs().mean() / expected.float().abs().mean()).item()
