"""Compile a layer's launches for a card that is not here. Runs outside the interpreter."""

import dataclasses
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from sm12x_plugin.bench.tune.compiler import AbsentCard
from sm12x_plugin.comm import int8
from sm12x_plugin.ops.attention.op import AttentionOp
from sm12x_plugin.ops.base import for_each
from sm12x_plugin.ops.linear.pipeline import launches as linear_launches
from sm12x_plugin.ops.linear.synthetic import meta_layer as linear_meta_layer
from sm12x_plugin.ops.mhc.op import MhcOp
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.pipeline import Pipeline
from sm12x_plugin.ops.moe.synthetic import meta_layer
from sm12x_plugin.ops.moe_block.op import MoeBlockOp
from sm12x_plugin.runtime.device import describe
from sm12x_plugin.runtime.launch import Launch
from sm12x_plugin.runtime.schedules import plans_in
from tests.support import sm120_on_hopper
from tests.support.blocks import as_deep_gemm_lays_out
from tests.support.models import swizzled_like, with_packed_scales
from tests.support.plans import reachable_plans
from tests.support.plans import reachable_plans as linear_plans

SM_COUNTS = {(8, 9): 142, (12, 0): 188, (12, 1): 48}


class Kernel(NamedTuple):
    name: str
    is_gemm: bool
    shared_bytes: int
    stack_bytes: int
    mma_instructions: set
    asks_for_fma: bool
    # In its longest loop of MMAs, for each of them.
    other_instructions: float


def build(model, capability, plain_mma=False):
    """Every kernel of every reachable plan."""
    pipeline, device = _pipeline(model, 4), _card(capability)
    plans = reachable_plans(pipeline.spec, device)
    if plain_mma:
        plans = dict.fromkeys(plan.fallback() for plan in plans)
    return [_inspect(launch, plan) for plan in plans for launch in pipeline.launches(plan, device)]


def build_linear(shape, capability, fused_epilogue=False, packed=False, plain_mma=False):
    """Every kernel of every reachable plan."""
    device = _card(capability, plain_mma)
    plans = linear_plans(shape, device)
    if plain_mma:
        plans = [*plans, *(plan.fallback() for plan in linear_plans(shape, _card(capability)))]
    return [
        _inspect(launch, plan)
        for plan in dict.fromkeys(plans)
        for launch in linear_launches(*_linear_call(shape, 4, fused_epilogue, packed), plan, device)
    ]


def linear_builds_by_batch_size(shape, capability, sizes):
    device = _card(capability)
    return {
        tokens: {
            launch.compile().hash
            for plan in linear_plans(shape, device)
            for launch in linear_launches(*_linear_call(shape, tokens, False), plan, device)
        }
        for tokens in sizes
    }


def _linear_call(shape, tokens, fused_epilogue, packed=False):
    call = linear_meta_layer(shape)
    call = call._replace(x=call.x.new_empty(tokens, shape.groups, shape.k))
    if packed and shape.format.microscaled:
        call = call._replace(weight_scale=swizzled_like(call.weight_scale))
    elif packed:
        words = call.x.new_empty(-(-shape.k // 512), shape.n, dtype=torch.int32)
        call = call._replace(weight_scale=words.T[None, ::128])
    if fused_epilogue:
        empty = call.x.new_empty
        call = call._replace(bias=empty(shape.groups, shape.n), row_scale=empty(call.x.shape[:2]))
    return call, call.new_output(call.x.dtype)


def build_with_ptx(spec):
    """Every kernel of every plan, with its PTX."""
    op, device = {"mhc": MhcOp, "attention": AttentionOp}[spec.op].of(spec), _card((12, 0))
    plans = plans_in(op.schedule(device))
    launches = [(launch, plan) for plan in plans for launch in op.launches(plan, device)]
    return [(_inspect(*each), each[0].compile().asm["ptx"]) for each in launches]


def build_block(spec, sizes, packed):
    """Every kernel of every reachable plan, and the hashes of all of them at each batch size."""
    op, device, hashes = MoeBlockOp.of(spec), _card((12, 0)), []
    if packed:
        op = MoeBlockOp(as_deep_gemm_lays_out(op.pattern), op.like)
    plans = plans_in(op.schedule(device))
    for tokens in sizes:
        op.like = for_each(op.like, lambda rows, n=tokens: rows.new_empty(n, *rows.shape[1:]))
        launches = [(launch, plan) for plan in plans for launch in op.launches(plan, device)]
        hashes.append({launch.compile().hash for launch, _ in launches})
    return [_inspect(*each) for each in launches], hashes


def build_all_reduce(ranks):
    _card((12, 0))
    launches, x = [], torch.empty(8192, 7168, dtype=torch.bfloat16, device="meta")
    with mock.patch.object(Launch, "run", lambda launch: launches.append(launch)):
        int8.all_reduce(x, int8.Wires(ranks, mock.Mock(), mock.Mock()), x)
    return [(_inspect(launch, "int8"), launch.compile().asm["ptx"]) for launch in launches]


def build_for_hopper(model, shape):
    """As `--as-sm120` does it. Returns how many of sm_120's MMAs were replaced."""
    with tempfile.TemporaryDirectory() as cache, triton.knobs.cache.scope():
        triton.knobs.cache.dir = cache
        with mock.patch.object(CUDABackend, "make_cubin", CUDABackend.make_cubin):
            sm120_on_hopper.assemble_for_hopper()
            kernels = build(model, (12, 0)) + build_linear(shape, (12, 0))
    return sum("block_scale" in mma for kernel in kernels for mma in kernel.mma_instructions)


def builds_by_batch_size(model, capability, sizes):
    """For each size, the hashes of the kernels that all plans together would run."""
    device, hashes = _card(capability), {}
    for tokens in sizes:
        pipeline = _pipeline(model, tokens)
        plans = reachable_plans(pipeline.spec, device)
        hashes[tokens] = {k.compile().hash for p in plans for k in pipeline.launches(p, device)}
    return hashes


def _card(capability, plain_mma=False):
    triton.runtime.driver.set_active(AbsentCard(capability))
    device = describe(capability, SM_COUNTS[capability], triton.__version__)
    return dataclasses.replace(device, block_scaled_mma=False) if plain_mma else device


def _pipeline(model, tokens):
    is_packed = model.scale_dtype == torch.int32
    layer = meta_layer(model.spec, None if is_packed else model.scale_dtype)
    layer = with_packed_scales(layer, model.as_flashinfer) if is_packed else layer
    top_k = model.shape.top_k
    with torch.device("meta"):
        x = torch.empty(tokens, model.shape.hidden, dtype=model.dtype)
        # The routing starts at a different alignment for each batch size.
        weights = torch.empty(2 * tokens, top_k)[tokens:]
        ids = torch.empty(2 * tokens, top_k, dtype=torch.int32)[tokens:]
    return Pipeline(layer, Batch(x, weights, ids), x)


def _inspect(launch, plan):
    compiled = launch.compile()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        is_prefill = launch.arguments.get("BLOCK_M", 0) >= 64
        others = _other_instructions(cubin.name) if is_prefill else 0
    return Kernel(
        f"{plan} {compiled.name}",
        "w" in launch.arguments,
        compiled.metadata.shared,
        int(re.search(r"STACK:(\d+)", usage)[1]),
        set(re.findall(r"mma\.sync\S+", compiled.asm["ptx"])),
        launch.arguments.get("enable_fp_fusion"),
        others,
    )


def _other_instructions(cubin):
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", cubin]
    code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    loops = []
    for branch in re.finditer(r"BRA\S* .*`\((\S+)\)", code):
        body = code[code.index(f"{branch[1]}:") : branch.end()]
        if mmas := len(re.findall(r"\b[HOQ]MMA", body)):
            loops.append((mmas, body.count(" ;") / mmas - 1))
    return max(loops, default=(0, 0))[1]
