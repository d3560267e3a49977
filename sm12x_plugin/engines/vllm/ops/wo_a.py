"""DeepSeek-V4's and V4.1's grouped output projection, which vLLM hands straight to DeepGEMM."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.autotune.dense import bind_linear, try_linear
from sm12x_plugin.core.formats import MXFP8, fp8_blocks
from sm12x_plugin.core.worker import one_line
from sm12x_plugin.engines.linear import Process, processed_copy
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.enable import note_taken
from sm12x_plugin.engines.vllm.ops.linear import is_offered
from sm12x_plugin.engines.vllm.server import SERVER, why_not_linear
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.ops.linear.args import Batch, LinearArgs
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.dtypes import FP8, PACKED_SCALES, view_scales
from sm12x_plugin.runtime.launch import ceil_div

Scaled = tuple[torch.Tensor, torch.Tensor]

_DEEP_GEMM = compat.ENGINE.baseline("linear", "fp8", "deep_gemm")
_BLOCK = fp8_blocks((128, 128), ue8m0=True)
_WORD_COLUMNS, _MX_GROUP = 128, 32
# The width of a head, and of its rotary part.
_HEAD, _ROPE = 512, 64
_differences: dict[LinearSpec, str | None] = {}


def keep_in_fp8(widen: Process, self: Any, layer: Any) -> None:
    """Keep DeepSeek-V4.1's wo_a from being widened. vLLM then quantizes its input."""
    groups, (rows, k) = self.config.bmm_batch_size, layer.weight.shape[-2:]
    # Ampere's attention cannot quantize it.
    is_wo_a = groups and layer.prefix.endswith("wo_a") and SERVER.capability() >= (8, 9)
    if is_wo_a and is_offered(self, layer, spec := LinearSpec(rows // groups, k, MXFP8, groups)):
        x = layer.weight.new_zeros(1, groups, k, dtype=FP8)
        x_scale = x.new_zeros(1, groups, ceil_div(k, _WORD_COLUMNS), dtype=PACKED_SCALES)
        call = _mx_call((x, x_scale), (layer.weight, layer.weight_scale))
        if not (bound := bind_linear(SERVER, call, torch.bfloat16, None)).is_taken:
            SERVER.leave("this layer", bound.why, bound.level)
        elif _agrees(spec, widen, self, layer):
            note_taken(spec)
            return
    widen(self, layer)


def recipe(original: Callable[..., Any], block_size: int = 128) -> Any:
    """Have the input of an MXFP8 wo_a quantized in groups of 32, as vLLM does only from sm_100."""
    return ((1, 1, _MX_GROUP), True) if block_size == _MX_GROUP else original(block_size)


def einsum(original: Callable[..., Any], equation: str, *tensors: Any, **options: Any) -> Any:
    """Run DeepGEMM's einsum on the faster kernel, if it is wo_a's product."""

    def deep_gemm(*operands: Any) -> Any:
        return original(equation, *operands, **options)

    is_known = equation == "bhr,hdr->bhd" and len(tensors) == 3 and options.keys() == {"recipe"}
    return None if is_known and _try_einsum(deep_gemm, *tensors) else deep_gemm(*tensors)


def _agrees(spec: LinearSpec, widen: Process, kernel: Any, layer: Any) -> bool:
    """Return whether vLLM's projection gives the same with the layer in FP8 as with it widened.

    That tries what the self-check cannot: the order in which vLLM packs the input's scales.
    """
    if spec not in _differences:
        own = None if layer.weight.is_meta else _why_differ(spec, widen, kernel, layer)
        _differences[spec] = SERVER.agreed().group.first(f"a look at {spec.key}", own)
    if reason := _differences[spec]:
        SERVER.leave(str(spec), reason, logging.ERROR)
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
        group_sizes, is_aligned = compat.o_proj.compute_fp8_einsum_recipe(_MX_GROUP)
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
            einsum_recipe=group_sizes,
            tma_aligned_scales=is_aligned,
        )

    op = op_for(spec)
    try:
        widened = project(processed_copy(kernel, layer, widen, layer.weight)[1])
        difference = op.error([widened], [project(layer)], by_row=False)
    except Exception as error:  # vLLM's kernels fail with errors of every type.
        return f"the two could not be compared: {one_line(error)}"
    is_alike = difference <= op.agreement
    return None if is_alike else f"the two kernels' results differ by over {op.agreement:.0%}"


def _mx_call(a: Scaled, b: Scaled) -> LinearArgs:
    (x, x_scale), (weight, scale) = a, (each.unflatten(0, (a[0].shape[1], -1)) for each in b)
    return LinearArgs(x, weight, scale, MXFP8, x_scale)


def _try_einsum(
    deep_gemm: Callable[[Scaled, Scaled, torch.Tensor], Any],
    a: Scaled,
    b: Scaled,
    out: torch.Tensor,
) -> bool:
    """Run the product into `out`, or return False if DeepGEMM is to. `a` is [T, G, K]."""
    (x, x_scale), (weight, scale) = a, b
    if weight.dim() == 2:  # As `keep_in_fp8` leaves it, which DeepGEMM cannot read.
        return try_linear(SERVER, _mx_call(a, b), out.dtype, None, out=out) is not None
    is_packed = scale.dtype == PACKED_SCALES
    if scale.shape[-1] != ceil_div(weight.shape[-1], 512 if is_packed else 128):
        return False  # MXFP8 on a card where DeepGEMM has it.
    if why_not_linear("fp8_block_w8a8", out.dtype):
        return False  # The other block-FP8 layers have logged it.

    def kernel(weights: LinearArgs, batch: Batch) -> torch.Tensor:
        result = weights.on(batch).new_output(out.dtype)
        deep_gemm((batch.x, _for_tma(batch.x_scale)), (weights.weight, scale), result)
        return result

    by_block = view_scales(_DEEP_GEMM.layout, _BLOCK, weight, scale)
    call = LinearArgs(x, weight, by_block, _BLOCK, x_scale)
    return try_linear(SERVER, call, out.dtype, _DEEP_GEMM, kernel, out) is not None


@functools.lru_cache(maxsize=1)
def _for_tma(scale: torch.Tensor) -> torch.Tensor:
    """Lay out scales for DeepGEMM's TMA. The last copy is kept, so that a race does not time it."""
    tokens, groups, columns = scale.shape
    aligned = scale.new_zeros(groups, columns, 4 * ceil_div(tokens, 4))
    return aligned[..., :tokens].permute(2, 0, 1).copy_(scale)
