"""The MoE block's products that every token takes: the router's and the shared expert's.

The shared expert's run as some of the programs of other kernels, so each product is one argument.
Activations keep their 16 bits, which leaves nothing to quantize.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import Operand, scale_offset
from sm12x_plugin.kernels.matmul import tile_product
from sm12x_plugin.runtime.launch import ceil_div


class Product(NamedTuple):
    """`out` = `a` @ `w`.T, and the tiles that compute it. `a` and `out` have dense rows."""

    a: tl.tensor
    w: tl.tensor
    w_scales: tl.tensor
    out: tl.tensor
    # The columns of `a` and of `out`, and the programs that share the latter.
    K: tl.constexpr
    N: tl.constexpr
    STRIPS: tl.constexpr
    W_STRIDE_N: tl.constexpr
    W_SCALE_STRIDE_N: tl.constexpr
    W_SCALE_STRIDE_K: tl.constexpr
    SCALE_ROWS: tl.constexpr
    SWIZZLED: tl.constexpr
    FORMAT: tl.constexpr
    GROUP: tl.constexpr
    BLOCK_M: tl.constexpr
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    UNROLL: tl.constexpr
    LANES: tl.constexpr
    STAGES: tl.constexpr


def program_count(product: Product | None, tokens: int) -> int:
    return ceil_div(tokens, product.BLOCK_M.value) * product.STRIPS.value if product else 0


@triton.jit
def programs_of(product: Product, tokens: tl.tensor) -> tl.tensor:
    """Return `program_count`, in a kernel."""
    return tl.cdiv(tokens, product.BLOCK_M) * product.STRIPS


@triton.jit
def multiply(
    product: Product, program: tl.tensor, tokens: tl.tensor, GATED: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return one program's [BLOCK_M, BLOCK_N] sums, with their tokens and their columns of `out`.

    GATED alternates the rows of w's two halves, so a pair of sums makes one column. K is dealt out
    over LANES copies of each row, and the products of like copies are added.
    """
    M: tl.constexpr = product.BLOCK_M
    N: tl.constexpr = product.BLOCK_N
    LANES: tl.constexpr = product.LANES
    HALVES: tl.constexpr = 2 if GATED else 1
    first_token, first = program // product.STRIPS * M, program % product.STRIPS * (N // HALVES)
    a_index, w_index = tl.arange(0, M * LANES), tl.arange(0, N * LANES)
    token, column = first_token + a_index // LANES, first + w_index // LANES // HALVES
    row = column + w_index // LANES % HALVES * product.N
    scales = product.w_scales
    if product.w_scales is not None:
        scales += scale_offset(row, product.W_SCALE_STRIDE_N, product.SCALE_ROWS, product.SWIZZLED)
    inside = (column < product.N) | (product.N % (N // HALVES) == 0)
    w_rows = product.w + row * product.W_STRIDE_N
    total = tile_product(
        Operand(product.a + token * product.K, token < tokens, None, lane=a_index % LANES),
        Operand(w_rows, inside, scales, product.W_SCALE_STRIDE_K, lane=w_index % LANES),
        product.K, product.FORMAT, product.GROUP, product.BLOCK_K, product.UNROLL, product.STAGES,
        SCALED_MMA=False, WEIGHTS_FIRST=True, LANES=LANES,
    )  # fmt: skip
    total = tl.where(a_index[:, None] % LANES == w_index[None, :] % LANES, total, 0.0)
    total = tl.sum(tl.sum(tl.reshape(total, (M, LANES, N, LANES)), axis=3), axis=1)
    return total, first_token + tl.arange(0, M), first + tl.arange(0, N // HALVES)


@triton.jit
def store(
    product: Product, values: tl.tensor, token: tl.tensor, column: tl.tensor, tokens: tl.tensor
) -> None:
    inside = (token[:, None] < tokens) & (column[None, :] < product.N)
    tl.store(product.out + token[:, None] * product.N + column[None, :], values, mask=inside)


@triton.jit
def shared_down(
    product: Product, program: tl.tensor, tokens: tl.tensor, padding: tl.tensor
) -> None:
    """Compute one tile of the shared expert's output, which is zero in rows of padding."""
    total, token, column = multiply(product, program, tokens)
    is_padding = tl.load(padding + token, mask=token < tokens, other=1) != 0
    store(product, tl.where(is_padding[:, None], 0.0, total), token, column, tokens)
