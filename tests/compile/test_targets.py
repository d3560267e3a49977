"""Every reachable kernel, compiled for the target cards. Nothing here runs on one."""

import contextlib
import dataclasses
import itertools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import triton

from sm12x_plugin.core.capability import emulates_fp8
from sm12x_plugin.core.formats import BLOCK_SIZES, FP8_BLOCKS, MXFP4
from sm12x_plugin.ops.attention.spec import AttentionSpec
from sm12x_plugin.ops.mhc.spec import MAX_MHC_WIDTH, MhcSpec
from sm12x_plugin.ops.moe.spec import MoeSpec
from tests.compile.build import (
    build,
    build_all_reduce,
    build_block,
    build_for_hopper,
    build_linear,
    build_with_ptx,
    builds_by_batch_size,
    linear_builds_by_batch_size,
)
from tests.support.attention import KINDS, full_size
from tests.support.blocks import REAL_BLOCKS
from tests.support.models import LINEARS, MODELS, MX_LINEARS, NVFP4_EXPERTS, PACKED_LINEARS, Model
from tests.support.tiers import tiered

SHARED_MEMORY = 101_376

# The planner chooses tiles by a block's rows and by its columns, so each pair has its own.
_V3 = MODELS["deepseek-v3-tp8"]
LAYERS = MODELS | {
    f"blocks-of-{rows}x{columns}": _V3._replace(
        shape=_V3.shape._replace(format=FP8_BLOCKS[rows, columns])
    )
    for rows, columns in itertools.permutations(BLOCK_SIZES, 2)
}
LAYERS["few-wide-experts-block"] = MODELS["few-wide-experts"]._replace(format="block")
# In DeepGEMM's layout, which pads V4.1's share at TP 8 and at TP 4.
_PACKED = MODELS["deepseek-v4-flash-tp2-mxfp4"]._replace(scale_dtype=torch.int32)
LAYERS["deepseek-v4-flash-tp2-mxfp4-packed"] = _PACKED
for _hidden, _inner in ((4096, 1024), (4096, 512), (4096, 256), (5120, 1152)):
    _shape = _PACKED.shape._replace(hidden=_hidden, inner=_inner)
    LAYERS[f"mxfp4-swizzled-{_hidden}x{_inner}"] = _PACKED._replace(
        shape=_shape, as_flashinfer=True
    )
for _hidden, _inner in ((4096, 256), (4096, 512), (5120, 384), (5120, 640)):
    _shape = _PACKED.shape._replace(hidden=_hidden, inner=_inner)
    LAYERS[f"mxfp4-packed-{_hidden}x{_inner}"] = _PACKED._replace(shape=_shape)
NVFP4 = {f"{name}-nvfp4": Model(shape, "nvfp4") for name, shape in NVFP4_EXPERTS.items()}
NVFP4["short-loops-nvfp4"] = Model(MoeSpec(32, 4, 1024, 512), "nvfp4")
NVFP4 |= {f"{name}-swizzled": m._replace(scale_dtype=torch.int32) for name, m in NVFP4.items()}
NVFP4["glm-5-tp8-nvfp4-float16"] = NVFP4["glm-5-tp8-nvfp4"]._replace(dtype=torch.float16)


@contextlib.contextmanager
def compiling():
    """A process of its own, since Triton either interprets or compiles from import on."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "0")
            process.submit(int).result()
        yield lambda function, *args: process.submit(function, *args).result()


@pytest.fixture(scope="module")
def compiler():
    with compiling() as call:
        yield call


PLAIN_MMA = ["row.col.f32.e4m3.e4m3.f32"]


def mma_of(capability):
    if capability == (8, 9):
        return PLAIN_MMA
    emulated = emulates_fp8(capability, triton.__version__)
    return ["f16.f16"] if emulated else ["block_scale", "e4m3.e4m3"]


def assert_fit_and_use(kernels, instruction, fewest_gemms=6):
    assert [k for k in kernels if k.shared_bytes > SHARED_MEMORY] == []
    assert [k for k in kernels if k.stack_bytes] == []
    assert all(k.asks_for_fma for k in kernels)
    gemms = [k for k in kernels if k.is_gemm]
    assert len(gemms) >= fewest_gemms
    for kernel in gemms:
        parts = ["bf16.bf16"] if "16-bit" in kernel.name else instruction
        assert kernel.mma_instructions, kernel
        assert all(part in mma for mma in kernel.mma_instructions for part in parts), kernel


# DeepSeek's own formats. The exhaustive cases build the rest.
ALWAYS = {
    "deepseek-v3-tp8-sm_120",
    "deepseek-v4-flash-tp2-mxfp4-packed-sm_120",
    "mxfp4-swizzled-4096x1024-sm_120",
    "shared-gate-up-sm_120",
}


def on_targets(**names_by_target):
    return [
        pytest.param(
            name,
            divmod(int(target[3:]), 10),
            id=f"{name}-{target}",
            marks=() if f"{name}-{target}" in ALWAYS else pytest.mark.exhaustive,
        )
        for target, names in names_by_target.items()
        for name in names
    ]


# The two sm_12x targets share their instructions, so only some layers are built for both.
ON_SM121 = [
    "deepseek-v3-tp8",
    "gemma-4-26b",
    "blocks-of-32",
    "deepseek-v4-flash-tp2-mxfp4",
    "deepseek-v4-flash-ep2-mxfp8",
]


@pytest.mark.parametrize(("model", "capability"), on_targets(sm_120=LAYERS, sm_121=ON_SM121))
def test_kernels_fit_and_use_the_block_scaled_fp8_mma(compiler, model, capability):
    assert_fit_and_use(compiler(build, LAYERS[model], capability), mma_of(capability))


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [(12, 0), (8, 9)], ids=["sm_120", "sm_89"])
@pytest.mark.parametrize("model", ["deepseek-v3-tp8", "gemma-4-26b", "blocks-of-32"])
def test_the_plain_mma_variants_fit_too(compiler, model, capability):
    kernels = compiler(build, MODELS[model], capability, True)
    assert_fit_and_use(kernels, PLAIN_MMA)


_IN_A_LOOP = "deepseek-v3-tp8", "deepseek-v4-flash-tp2-mxfp4-packed"


@pytest.mark.newest
@pytest.mark.parametrize(
    "model", tiered([*_IN_A_LOOP, "glm-5-tp8-nvfp4-swizzled"], always=_IN_A_LOOP)
)
def test_a_prefill_loop_has_at_most_ten_other_instructions_for_each_mma(compiler, model):
    """An sm_120 SM issues 15 while it runs one."""
    kernels = compiler(build, (NVFP4 | LAYERS)[model], (12, 0))
    counts = [kernel.other_instructions for kernel in kernels]
    assert 0 < max(counts) <= 10


@pytest.mark.oldest_triton
@pytest.mark.parametrize(
    "model", tiered(["deepseek-v3-tp8", "deepseek-v3-tp8-channel"], ["deepseek-v3-tp8"])
)
def test_a_sweep_keeps_its_weights_in_the_pipeline(compiler, model):
    """Where Triton cannot, it says nothing and takes less shared memory."""
    kernels = {kernel.name: kernel for kernel in compiler(build, MODELS[model], (12, 0))}
    three_stages = 3 * (64 + 128) * 128
    for rows in (64, 128):
        assert kernels[f"prefill-{rows}/scaled-mma prefill_down_kernel"].shared_bytes > three_stages


@pytest.mark.exhaustive
def test_sm120s_code_can_be_assembled_for_hopper():
    mxfp4 = MODELS["deepseek-v4-flash-tp4-mxfp4"]
    with compiling() as compiler:  # Triton would hand these builds to later tests.
        assert compiler(build_for_hopper, mxfp4, LINEARS["ragged"]) > 6
        assert compiler(build_for_hopper, NVFP4["glm-5-tp8-nvfp4"], PACKED_LINEARS["o-nvfp4"]) > 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [(12, 0), (8, 9)], ids=["sm_120", "sm_89"])
@pytest.mark.parametrize("model", [name for name in MODELS if "mxfp" in name])
def test_mx_experts_fit_on_the_plain_mma_too(compiler, model, capability):
    kernels = compiler(build, MODELS[model], capability, True)
    assert_fit_and_use(kernels, [], fewest_gemms=4)
    widest = next(k for k in reversed(kernels) if k.is_gemm)
    assert all("bf16.bf16" in mma for mma in widest.mma_instructions)


@pytest.mark.parametrize(
    "model",
    tiered(
        [
            "deepseek-v3-shared-expert",
            "deepseek-v3-tp8-tensor",
            "deepseek-v4.1-flash-tp8-mxfp4",
            "glm-5-tp8-nvfp4",
        ],
        always=(),
    ),
)
def test_no_batch_size_needs_a_new_build(compiler, model):
    sizes = [1, 2, 15, 16, 17, 33, 255, 257, 4097, 80_000]
    hashes = compiler(builds_by_batch_size, (NVFP4 | MODELS)[model], (12, 0), sizes)
    assert hashes[1] and all(hashes[tokens] == hashes[1] for tokens in sizes)


@pytest.mark.parametrize(
    ("layer", "capability"), on_targets(sm_89=LINEARS, sm_120=LINEARS, sm_121=list(LINEARS)[:6])
)
def test_linear_kernels_fit_and_use_the_fp8_mma(compiler, layer, capability):
    kernels = compiler(build_linear, LINEARS[layer], capability, layer == "ragged")
    assert_fit_and_use(kernels, mma_of(capability), fewest_gemms=4)


@pytest.mark.parametrize("layer", tiered(["q-b", "o", "shared-gate-up"], always=()))
def test_so_do_those_that_read_deep_gemms_packed_scales(compiler, layer):
    kernels = compiler(build_linear, LINEARS[layer], (12, 0), False, True)
    assert_fit_and_use(kernels, mma_of((12, 0)), fewest_gemms=4)


@pytest.mark.parametrize("layer", tiered(MX_LINEARS, always=()))
def test_mxfp8_linear_kernels_fit_and_use_the_block_scaled_mma(compiler, layer):
    shape = MX_LINEARS[layer]
    is_swizzled = shape.format.block[0] == shape.groups == 1
    kernels = compiler(build_linear, shape, (12, 0), False, is_swizzled)
    assert_fit_and_use(kernels, mma_of((12, 0)), fewest_gemms=4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [(12, 0), (8, 9)], ids=["sm_120", "sm_89"])
@pytest.mark.parametrize("layer", MX_LINEARS)
def test_mxfp8_linear_kernels_fit_in_bfloat16_too(compiler, layer, capability):
    kernels = compiler(build_linear, MX_LINEARS[layer], capability, False, False, True)
    assert_fit_and_use(kernels, ["bf16.bf16"], fewest_gemms=4)


def assert_nvfp4_fits(kernels, capability):
    """Large batches get the FP4 MMA where there is one, and the rest keep 16-bit activations."""
    native = [kernel for kernel in kernels if kernel.is_gemm and "scaled-mma" in kernel.name]
    assert bool(native) is (
        capability != (8, 9) and not emulates_fp8(capability, triton.__version__)
    )
    assert_fit_and_use(native, ["m16n8k64", "block_scale", "e2m1.e2m1.f32.ue4m3"], 0)
    assert_fit_and_use([kernel for kernel in kernels if kernel not in native], ["m16n8k16"], 3)


@pytest.mark.parametrize(
    ("model", "capability"),
    on_targets(sm_120=NVFP4, sm_121=["glm-5-tp8-nvfp4"], sm_89=["glm-5-tp8-nvfp4"]),
)
def test_nvfp4_experts_fit_and_prefill_on_the_fp4_mma(compiler, model, capability):
    assert_nvfp4_fits(compiler(build, NVFP4[model], capability), capability)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "model", ["deepseek-v3-tp8-nvfp4", "gemma-4-26b-nvfp4-swizzled", "deepseek-v3-ep8-nvfp4"]
)
def test_nvfp4_experts_fit_without_the_fp4_mma_too(compiler, model):
    assert_fit_and_use(compiler(build, NVFP4[model], (12, 0), True), ["bf16.bf16"])


WEIGHT_ONLY = {
    f"{name}-mxfp4-weights": Model(shape._replace(format=MXFP4._replace(weight_only=True)), "mxfp4")
    for name, shape in (NVFP4_EXPERTS | {"short-loops": MoeSpec(32, 8, 1024, 512)}).items()
    if shape.inner % 32 == 0
}


@pytest.mark.parametrize(("model", "capability"), on_targets(sm_120=WEIGHT_ONLY))
def test_weight_only_mxfp4_experts_fit_and_multiply_in_16_bits(compiler, model, capability):
    assert_fit_and_use(compiler(build, WEIGHT_ONLY[model], capability), ["bf16.bf16"])


_PACKED_O = [name for name in PACKED_LINEARS if name.startswith("o-")]


@pytest.mark.parametrize(
    ("layer", "capability"), on_targets(sm_120=PACKED_LINEARS, sm_121=_PACKED_O, sm_89=_PACKED_O)
)
def test_four_and_six_bit_linear_kernels_fit(compiler, layer, capability):
    shape = PACKED_LINEARS[layer]
    if shape.format.is_nvfp4:
        for is_swizzled in (False, True):
            kernels = compiler(build_linear, shape, capability, not is_swizzled, is_swizzled)
            assert_nvfp4_fits(kernels, capability)
    else:
        is_native = "block_scale" in mma_of(capability)
        kernels = compiler(build_linear, shape, capability, True)
        assert_fit_and_use(kernels, mma_of(capability) if is_native else ["bf16.bf16"], 4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layer", PACKED_LINEARS)
def test_they_fit_without_the_block_scaled_mmas_too(compiler, layer):
    kernels = compiler(build_linear, PACKED_LINEARS[layer], (12, 0), False, False, True)
    assert_fit_and_use(kernels, ["bf16.bf16"], fewest_gemms=4)


@pytest.mark.oldest_triton
@pytest.mark.parametrize("name", tiered([*REAL_BLOCKS, "v4 packed"], always=["v4 packed"]))
def test_the_moe_blocks_kernels_fit_and_no_batch_size_needs_a_new_build(compiler, name):
    kernels, hashes = compiler(
        build_block, REAL_BLOCKS[name.split()[0]], [1, 2, 7, 16], "packed" in name
    )
    assert_fit_and_use(kernels, [], fewest_gemms=4)
    assert hashes[0] and all(each == hashes[0] for each in hashes)


_MHC = {"v4": MhcSpec(4096), "v4.1": MhcSpec(5120, delayed=True), "widest": MhcSpec(MAX_MHC_WIDTH)}


@pytest.mark.parametrize("name", tiered(_MHC, always=["v4.1"]))
def test_the_hyper_connections_kernels_fit(compiler, name):
    kernels, _ = zip(*compiler(build_with_ptx, _MHC[name]), strict=True)
    assert_fit_and_use(kernels, [], fewest_gemms=0)
    assert [bool(k.mma_instructions) for k in kernels] == [False, False, *[True, False] * 2]


@pytest.mark.oldest_triton
def test_barriers_part_the_old_streams_from_the_new(compiler):
    """The interpreter has no warps, so it would miss a load that the compiler had moved."""
    *_, (kernel, ptx), _ = compiler(build_with_ptx, _MHC["v4.1"])
    assert not kernel.stack_bytes
    letters = {"ld.global.v4": "r", "bar.sync": "|", "st.global.v4": "w", "cp.async.cg": "p"}
    order = "".join(letters[name] for name in re.findall("|".join(letters), ptx))
    # It reads the old streams, writes the new ones, and reads those for the projection.
    assert re.fullmatch(r"[r|]+\|w[w|]+\|p[p|]+", order)


_ATTENTION = {
    **{kind: full_size(kind) for kind in KINDS},
    "v41-tp2": dataclasses.replace(full_size("v41-2"), heads=32, groups=4),
    "v4-flash-tp8": AttentionSpec(4096, 1024, 8, 1, 4),
    "v4-pro": AttentionSpec(7168, 1536, 16, 2, 4, top_k=1024),
}


@pytest.mark.parametrize("name", tiered(_ATTENTION, always=["v4-4", "v41-1"]))
def test_attentions_kernels_fit_and_read_keys_in_whole_vectors(compiler, name):
    for kernel, ptx in compiler(build_with_ptx, _ATTENTION[name]):
        assert kernel.shared_bytes <= SHARED_MEMORY and not kernel.stack_bytes, kernel
        # Only scales are read by the byte.
        assert len(re.findall(r"ld\.global\.[bus]8", ptx)) <= 2, kernel


def test_the_all_reduces_kernels_move_whole_vectors_and_do_not_spill(compiler):
    built = compiler(build_all_reduce, 8)
    assert len(built) == 3 and not any(kernel.stack_bytes for kernel, _ in built)
    assert all(".global.v" in ptx and not re.search(r"\.global\.[bus]8", ptx) for _, ptx in built)


@pytest.mark.parametrize("layer", tiered(["shared-gate-up", "o-nvfp4"], always=["shared-gate-up"]))
def test_no_batch_size_needs_a_new_linear_build(compiler, layer):
    sizes = [1, 2, 15, 16, 17, 33, 255, 257, 4097, 80_000]
    hashes = compiler(
        linear_builds_by_batch_size, (LINEARS | PACKED_LINEARS)[layer], (12, 0), sizes
    )
    assert hashes[1] and all(hashes[tokens] == hashes[1] for tokens in sizes)
