"""Computes the hyper-connections in two kernels, laid out for decode's chain of waits.

The four streams are a tuple of tensors. As a side of one tensor they would land on different
warps, and every sum over them would go through shared memory.
"""

import triton
import triton.language as tl

from sm12x_plugin.kernels.pdl import await_previous, release_next
from sm12x_plugin.ops.mhc.spec import LOGITS

_LOGITS = tl.constexpr(LOGITS)
# A token's sums: its logits, and then its streams' squares.
SUMS = tl.constexpr(LOGITS + 1)


@triton.jit
def _load_four(first: tl.tensor, stride: tl.constexpr, mask: tl.tensor = None) -> tl.tuple:
    return (
        tl.load(first, mask=mask),
        tl.load(first + stride, mask=mask),
        tl.load(first + 2 * stride, mask=mask),
        tl.load(first + 3 * stride, mask=mask),
    )


@triton.jit
def _sum_of_products(a: tl.tuple, b: tl.tuple, start: tl.tensor = 0.0) -> tl.tensor:
    return start + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@triton.jit
def _partial(
    sums: tl.tensor, index: tl.tensor, part: tl.tensor, PARTS: tl.constexpr, LARGE: tl.constexpr
) -> tl.tensor:
    """Return the address of one part of one of a token's sums.

    Decode waits for the reads, so it keeps each sum's parts together. A large batch would scatter
    too many writes that way, so it keeps each part's sums together.
    """
    return sums + part * SUMS + index if LARGE else sums + index * PARTS + part


@triton.jit
def _in_two_terms(weights: tl.tensor) -> tl.tuple:
    """Split float32 weights into two bfloat16 terms, which keep 16 bits of a product."""
    high = weights.to(tl.bfloat16)
    return high, (weights - high).to(tl.bfloat16)


@triton.jit
def _project_in_turn(streams: tl.tensor, weights: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """Multiply tiles of the streams by their weights one at a time, as all four would spill."""
    products = tl.zeros((streams.shape[0], weights.shape[0]), tl.float32)
    for stream in tl.range(4, num_stages=3):
        values = tl.load(streams + stream * H)
        high, low = _in_two_terms(tl.load(weights + stream * H))
        products = tl.dot(values, tl.trans(high), tl.dot(values, tl.trans(low), products))
    return products


@triton.jit(do_not_specialize=["tokens"])
def mhc_project_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    projection: tl.tensor,
    new_residual: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    LARGE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute BLOCK_H columns of the new streams, and their part of each of a token's sums.

    In the kernel for LARGE batches, `new_residual` may be `residual` itself.
    """
    PARTS: tl.constexpr = H // BLOCK_H
    release_next(PDL)
    part, logit = tl.program_id(0) % PARTS, tl.arange(0, 32)
    token = tl.program_id(0) // PARTS * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    live, token = token < tokens, tl.minimum(token, tokens - 1)
    column = part * BLOCK_H + tl.arange(0, BLOCK_H)[None, :]
    rows = projection + tl.minimum(logit[:, None], _LOGITS - 1) * (4 * H)
    if BLOCK_T == 1:
        weights = _load_four(rows + column, H)
    elif not LARGE:
        index = tl.arange(0, 4 * BLOCK_H)[None, :]
        in_all_streams = index // BLOCK_H * H + part * BLOCK_H + index % BLOCK_H
        high, low = _in_two_terms(tl.load(rows + in_all_streams))
    await_previous(PDL)

    output = tl.load(x + token * H + column)
    old = _load_four(residual + token * (4 * H) + column, H)
    gains, new = _load_four(post + token * 4, 1), old[:0]
    for to in tl.static_range(4):
        mixed = _sum_of_products(_load_four(comb + token * 16 + to, 4), old, gains[to] * output)
        new += (mixed.to(output.dtype).to(tl.float32),)
    if LARGE:
        tl.debug_barrier()  # No warp is to overwrite a value that another has yet to read.
    for to in tl.static_range(4):
        tl.store(new_residual + (token * 4 + to) * H + column, new[to], mask=live)

    sums = _partial(partials + token * (SUMS * PARTS), 0, part, PARTS, LARGE)
    squares = tl.sum(_sum_of_products(new, new), axis=1)[:, None]
    tl.store(_partial(sums, _LOGITS, 0, PARTS, LARGE), squares, mask=live)
    if BLOCK_T == 1:
        products = tl.sum(_sum_of_products(weights, new), axis=1)[None, :]
    else:
        # Read back, as Triton would otherwise convert each load above to the MMA's layout in turn.
        tl.debug_barrier()
        streams = new_residual + token * (4 * H)
        if LARGE:
            products = _project_in_turn(streams + column, rows + column, H)
        else:
            values = tl.load(streams + in_all_streams)
            products = tl.dot(values, tl.trans(high), tl.dot(values, tl.trans(low)))
    places = _partial(sums, logit[None, :], 0, PARTS, LARGE)
    tl.store(places, products, mask=live & (logit[None, :] < _LOGITS))


@triton.jit
def _projected(
    sums: tl.tensor,
    logit: tl.tensor,
    eps: tl.constexpr,
    H: tl.constexpr,
    PARTS: tl.constexpr,
    LARGE: tl.constexpr,
) -> tl.tensor:
    """Return these rows of the projection, times the normalized streams."""
    part = tl.arange(0, triton.next_power_of_2(PARTS))[None, :]
    products = tl.load(
        _partial(sums, logit[:, None], part, PARTS, LARGE), mask=part < PARTS, other=0.0
    )
    last = tl.zeros_like(logit)[:, None] + _LOGITS
    squares = tl.load(_partial(sums, last, part, PARTS, LARGE), mask=part < PARTS, other=0.0)
    return tl.sum(products, axis=1) * tl.rsqrt(tl.sum(squares, axis=1) / (4 * H) + eps)


@triton.jit
def _apart(values: tl.tensor) -> tl.tuple:
    """Split a tensor along its last axis."""
    even, odd = tl.split(tl.reshape(values, values.shape[:-1] + [2, 2]))  # noqa: RUF005
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _together(values: tl.tuple) -> tl.tensor:
    index = tl.arange(0, 4)
    early = tl.where(index == 0, values[0], values[1])
    return tl.where(index < 2, early, tl.where(index == 2, values[2], values[3]))


@triton.jit
def _normalize(
    entries: tl.tuple, own: tl.tuple, across: tl.tuple, STEP: tl.constexpr, eps: tl.constexpr
) -> tl.tuple:
    """Return new divisors for the rows or the columns, which start STEP entries apart."""
    inverses, new = own[:0], own[:0]
    for index in tl.static_range(4):
        root = tl.rsqrt(across[index])  # A division would add its checks of range to the chain.
        inverses += (root * root,)
    for line in tl.static_range(4):
        total = eps * own[line]
        for index in tl.static_range(4):
            total += entries[line * STEP + index * (4 // STEP)] * inverses[index]
        new += (total,)
    return new


@triton.jit
def _sinkhorn(matrix: tl.tensor, eps: tl.constexpr, ITERATIONS: tl.constexpr) -> tl.tensor:
    """Divide columns and rows by their sums plus eps in turn, but keep only the divisors.

    They are scalars, so that no step waits for another thread.
    """
    a, b, c, d = _apart(matrix)
    entries = _apart(a) + _apart(b) + _apart(c) + _apart(d)
    one = tl.full((), 1.0, tl.float32)
    rows = one, one, one, one
    columns = _normalize(entries, rows, rows, 4, eps)
    for _ in range(ITERATIONS - 1):
        rows = _normalize(entries, rows, columns, 1, eps)
        columns = _normalize(entries, columns, rows, 4, eps)
    return matrix / (_together(rows)[:, None] * _together(columns)[None, :])


@triton.jit
def mhc_mix_kernel(
    partials: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    pre: tl.tensor,
    new_x: tl.tensor,
    new_residual: tl.tensor,
    new_post: tl.tensor,
    new_comb: tl.tensor,
    new_pre: tl.tensor,
    RMS_EPS: tl.constexpr,
    PRE_EPS: tl.constexpr,
    SINKHORN_EPS: tl.constexpr,
    POST_GAIN: tl.constexpr,
    ITERATIONS: tl.constexpr,
    NORM_EPS: tl.constexpr,
    H: tl.constexpr,
    PARTS: tl.constexpr,
    LARGE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Finish a token in three programs side by side: for `comb`, `post` and `pre`, and `x`."""
    token, job, stream = tl.program_id(0) // 3, tl.program_id(0) % 3, tl.arange(0, 4)
    sums = partials + token * (SUMS * PARTS)
    if job == 0:
        pair = 8 + tl.arange(0, 16)
        comb_scale, comb_bias = tl.load(scale + 2), tl.load(bias + pair)
        await_previous(PDL)
        logits = _projected(sums, pair, RMS_EPS, H, PARTS, LARGE) * comb_scale + comb_bias
        matrix = tl.reshape(logits, (4, 4))
        matrix = tl.exp(matrix - tl.max(matrix, axis=1)[:, None])
        matrix = matrix / tl.sum(matrix, axis=1)[:, None] + SINKHORN_EPS
        places = new_comb + token * 16 + stream[:, None] * 4 + stream[None, :]
        tl.store(places, _sinkhorn(matrix, SINKHORN_EPS, ITERATIONS))
    elif job == 1:
        both = tl.arange(0, 8)
        scales, biases = tl.load(scale + both // 4), tl.load(bias + both)
        await_previous(PDL)
        gates = tl.sigmoid(_projected(sums, both, RMS_EPS, H, PARTS, LARGE) * scales + biases)
        tl.store(new_post + token * 4 + both % 4, gates * POST_GAIN, mask=both >= 4)
        if pre is not None:
            tl.store(new_pre + token * 4 + both % 4, gates + PRE_EPS, mask=both < 4)
    else:
        column = tl.arange(0, triton.next_power_of_2(H))
        gains = tl.load(norm + column, mask=column < H)
        pre_scale, pre_bias = tl.load(scale), tl.load(bias + stream)
        await_previous(PDL)
        streams = _load_four(new_residual + token * (4 * H) + column, H, column < H)
        if pre is None:
            own = _projected(sums, stream, RMS_EPS, H, PARTS, LARGE) * pre_scale + pre_bias
            shares = _apart(tl.sigmoid(own) + PRE_EPS)
        else:
            shares = _load_four(pre + token * 4, 1)
        x = tl.where(column < H, _sum_of_products(shares, streams), 0.0)
        x = x.to(gains.dtype).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x) / H + NORM_EPS)
        tl.store(new_x + token * H + column, x * gains, mask=column < H)
