"""NVFP4 weights: e2m1 values, with an e4m3 scale for every 16. The caller applies the global scale.

The FP4 MMA takes them as they lie, beside activations in the same format. For the plain MMA, a
value times its scale is exact in either 16-bit type, and the activations stay as they came.
"""

import triton
import triton.language as tl

from sm12x_plugin.core.formats import NVFP4
from sm12x_plugin.kernels import mx_bf16
from sm12x_plugin.kernels.loads import Operand, load_run, scale_bytes

GROUP = tl.constexpr(NVFP4.group)
# The widened scales leave this much of `mx_bf16.tiny_pairs`'s factor, as more would overflow.
WIDENED_TOO_SMALL_BY = tl.constexpr(2.0**7)


@triton.jit
def _as_e4m3(scales: tl.tensor) -> tl.tensor:
    return scale_bytes(scales).to(tl.float8e4nv, bitcast=True)


@triton.jit
def load_packed(
    operand: Operand, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr, EVEN_K: tl.constexpr
) -> tl.tensor:
    return load_run(
        operand.rows, operand.live[:, None], k, K, BLOCK_K, EVEN_K, 2, skip=operand.skip
    )


@triton.jit
def accumulate_packed(acc: tl.tensor, lhs: tl.tuple, rhs: tl.tuple) -> tl.tensor:
    return tl.dot_scaled(
        lhs[0], _as_e4m3(lhs[1]), "e2m1", tl.trans(rhs[0]), _as_e4m3(rhs[1]), "e2m1", acc
    )


@triton.jit
def accumulate_widened(acc: tl.tensor, a: tl.tensor, weights: tl.tuple) -> tl.tensor:
    words, scales = weights[0], _as_e4m3(weights[1])
    GROUPS: tl.constexpr = scales.shape[1]
    w = tl.reshape(mx_bf16.halves_of(mx_bf16.tiny_pairs(words)), (words.shape[0], GROUPS, 8, 2))
    factors = scales.to(tl.float32) * (mx_bf16.PAIRS_TOO_SMALL_BY / WIDENED_TOO_SMALL_BY)
    w = mx_bf16.times(w, factors.to(tl.bfloat16)[:, :, None, None])
    return mx_bf16.dot_by_thread(acc, mx_bf16.as_fp4_pairs(a, GROUP), w, NARROWEST_LOAD=8)
