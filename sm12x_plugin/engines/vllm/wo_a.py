"""DeepSeek-V4's and V4.1's grouped output projection, which vLLM hands straight to DeepGEMM."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.core.formats import MXFP8, fp8_blocks
from sm12x_plugin.core.layers import LinearSpec
from sm12x_plugin.engines.dispatch import CheckedPlans
from sm12x_plugin.engines.proof import Names
from sm12x_plugin.engines.repacking import Process, processed_copy
from sm12x_plugin.engines.vllm import compat, layers, mxfp8_linear
from sm12x_plugin.engines.vllm.card import own_capability
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.enable import note_taken
from sm12x_plugin.linear.args import Batch, LinearArgs
from sm12x_plugin.measure.layer_bench import ERROR_LIMIT
from sm12x_plugin.measure.race import why_differ
from sm12x_plugin.measure.worker import one_line
from sm12x_plugin.runtime.dtypes import FP8, PACKED_SCALES
from sm12x_plugin.runtime.launch import ceil_div

Scaled = tuple[torch.Tensor, torch.Tensor]

plans = CheckedPlans(layers.chooser, Names("the plugin's kernels", "vLLM's own kernel"), "linear")
_DEEP_GEMM = compat.ENGINE.sharing("deep_gemm")
_BLOCK = fp8_blocks((128, 128), ue8m0=True)
_WORD_COLUMNS, _MX_GROUP = 128, 32
# The width of a head, and of its rotary part.
_HEAD, _ROPE = 512, 64
_differences: dict[LinearSpec, str | None] = {}


def keep_in_fp8(widen: Process, kernel: Any, layer: Any) -> None:
    """vLLM quantizes the input of a wo_a that it finds in FP8, but for Ampere's attention."""
    groups = kernel.config.bmm_batch_size
    is_wo_a = groups and layer.prefix.endswith("wo_a") and own_capability() >= (8, 9)
    if is_wo_a and mxfp8_linear.is_offered(kernel, layer, groups=groups):
        weight, k = layer.weight, layer.weight.shape[1]
        x = weight.new_zeros(1, groups, k, dtype=FP8)
        x_scale = weight.new_zeros(1, groups, ceil_div(k, _WORD_COLUMNS), dtype=PACKED_SCALES)
        call = _mx_call((x, x_scale), (weight, layer.weight_scale))
        if plans.takes_whole(call, torch.bfloat16) and _agrees(call.spec, widen, kernel, layer):
            note_taken(call.spec)
            return
    widen(kernel, layer)


def _agrees(spec: LinearSpec, widen: Process, kernel: Any, layer: Any) -> bool:
    """Return whether vLLM's projection gives the same with the layer in FP8 as with it widened.

    That tries what the self-check cannot: the order in which vLLM packs the input's scales.
    """
    if spec not in _differences:
        own = None if layer.weight.is_meta else _why_differ(spec, widen, kernel, layer)
        _differences[spec] = layers.chooser.agreed().group.first(f"a look at {spec.key}", own)
    if reason := _differences[spec]:
        log_once(logging.ERROR, f"vLLM's own kernel runs {spec}: {reason}")
    return reason is None


def _why_differ(spec: LinearSpec, widen: Process, kernel: Any, layer: Any) -> str | None:
    device, heads = layer.weight.device, spec.k // _HEAD
    generator = torch.Generator(device).manual_seed(0)
    size = 2, spec.groups * heads, _HEAD // _MX_GROUP, _MX_GROUP
    # Each group of columns has a size of its own, so that a misplaced scale shows.
    sizes = torch.rand((*size[:3], 1), generator=generator, device=device).mul(6).exp2()
    o = (torch.randn(size, generator=generator, device=device) * sizes).flatten(2).bfloat16()
    unturned = torch.eye(2, dtype=torch.float32, device=device)[:1].repeat_interleave(_ROPE // 2, 1)

    def project(wo_a: Any) -> torch.Tensor:
        recipe, is_aligned = compat.o_proj.compute_fp8_einsum_recipe(_MX_GROUP)
        return compat.o_proj.deep_gemm_fp8_o_proj(
            o,
            o.new_zeros(len(o), dtype=torch.int64),
            unturned,
            wo_a,
            torch.nn.Identity(),
            n_groups=spec.groups,
            heads_per_group=heads,
            nope_dim=_HEAD - _ROPE,
            rope_dim=_ROPE,
            o_lora_rank=spec.n,
            einsum_recipe=recipe,
            tma_aligned_scales=is_aligned,
        )

    try:
        theirs = project(processed_copy(kernel, layer, widen, layer.weight)[1])
        return why_differ([project(layer)], [theirs], ERROR_LIMIT)
    except Exception as error:  # vLLM's kernels fail with errors of every type.
        return f"the two could not be compared: {one_line(error)}"


def _mx_call(a: Scaled, b: Scaled) -> LinearArgs:
    (x, x_scale), (weight, scale) = a, (each.unflatten(0, (a[0].shape[1], -1)) for each in b)
    return LinearArgs(x, weight, scale, MXFP8, x_scale)


def try_einsum(
    deep_gemm: Callable[[Scaled, Scaled, torch.Tensor], Any],
    a: Scaled,
    b: Scaled,
    out: torch.Tensor,
) -> bool:
    """Whether `out` has the result. `a` is [T, G, K]."""
    (x, x_scale), (weight, scale) = a, b
    if weight.dim() == 2:  # As `keep_in_fp8` leaves it, which DeepGEMM cannot read.
        return plans.try_linear(_mx_call(a, b), out.dtype, None, out=out) is not None
    is_packed = scale.dtype == PACKED_SCALES
    if scale.shape[-1] != ceil_div(weight.shape[-1], 512 if is_packed else 128):
        return False  # MXFP8 on a card where DeepGEMM has it.
    if layers.why_not_linear("fp8_block_w8a8", out.dtype):
        return False  # The other block-FP8 layers have logged it.

    def rival(weights: LinearArgs, batch: Batch) -> torch.Tensor:
        result = weights.on(batch).new_output(out.dtype)
        deep_gemm((batch.x, _for_tma(batch.x_scale)), (weights.weight, scale), result)
        return result

    # DeepGEMM repeats a block's packed scale for each of its rows.
    call = LinearArgs(x, weight, scale[:, ::128] if is_packed else scale, _BLOCK, x_scale)
    return plans.try_linear(call, out.dtype, _DEEP_GEMM, rival, out) is not None


@functools.lru_cache(maxsize=1)
def _for_tma(scale: torch.Tensor) -> torch.Tensor:
    """Tokens side by side, in rows of a multiple of 16 bytes. A race is not to time this copy."""
    tokens, groups, columns = scale.shape
    aligned = scale.new_zeros(groups, columns, 4 * ceil_div(tokens, 4))
    return aligned[..., :tokens].permute(2, 0, 1).copy_(scale)
