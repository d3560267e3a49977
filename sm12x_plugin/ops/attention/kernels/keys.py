"""Device functions that turn keys by RoPE, and write and read them in the engine's caches."""

from typing import NamedTuple

import triton
import triton.language as tl

from sm12x_plugin.kernels.loads import as_float
from sm12x_plugin.kernels.quantize import exponent_above
from sm12x_plugin.ops.attention import spec
from sm12x_plugin.ops.attention.args import KEY_BYTES
from sm12x_plugin.runtime.device import interpreting
from sm12x_plugin.runtime.dtypes import FP8_MAX

HEAD, INDEX_HEAD, ROPE = map(tl.constexpr, (spec.HEAD, spec.INDEX_HEAD, spec.ROPE))
# A head's key is in groups as wide as its turned part, which is the last of them.
_GROUPS = tl.constexpr(spec.HEAD // spec.ROPE)
_VALUE_BYTES = tl.constexpr(KEY_BYTES[spec.HEAD][0])
_FP8_MAX, _INTERPRETING = tl.constexpr(FP8_MAX), tl.constexpr(interpreting())
# The engine takes a key's scale from at least this maximum.
SMALLEST_KEY = 1e-4
_SMALLEST_KEY = tl.constexpr(SMALLEST_KEY)


class Cache(NamedTuple):
    """A paged cache. Its rows a page are a constexpr of the kernel."""

    start: tl.tensor
    page_stride: tl.tensor


@triton.jit
def load_rotation(rotations: tl.tensor, position: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Return a cosine and a sine for each pair of a head's values. Only the last pairs turn."""
    pair = tl.arange(0, WIDTH // 2)[None, :] - (WIDTH - ROPE) // 2
    row = rotations + position * ROPE + pair
    cos = tl.load(row, mask=pair >= 0, other=1.0)
    return cos, tl.load(row + ROPE // 2, mask=pair >= 0, other=0.0)


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """Turn the adjacent pairs in each row of x."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), x.shape)


@triton.jit
def normalized(x: tl.tensor, norm: tl.tensor, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / x.shape[1] + EPS) * norm


@triton.jit
def to_fp8(x: tl.tensor, SMALLEST: tl.constexpr) -> tl.tuple:
    """Quantize each row of x. Returns e4m3 values, and each row's scale as a UE8M0 exponent."""
    amax = tl.maximum(tl.max(tl.abs(x), axis=1), SMALLEST)
    exponent = exponent_above(tl.div_rn(amax, _FP8_MAX))
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return (x * inverse[:, None]).to(tl.float8e4nv), exponent.to(tl.uint8)


@triton.jit
def page_of(cache: Cache, slot: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return cache.start + (slot // ROWS).to(tl.int64) * cache.page_stride


@triton.jit
def store_key(cache: Cache, slot: tl.tensor, key: tl.tensor, ROWS: tl.constexpr) -> None:
    """Write a head's key or an indexer's, which is [1, width], to its slot."""
    page, row, key = page_of(cache, slot, ROWS), slot % ROWS, key.to(tl.bfloat16)
    if key.shape[1] == INDEX_HEAD:
        values, scale = to_fp8(key.to(tl.float32), _SMALLEST_KEY)
        places = page + row * INDEX_HEAD + tl.arange(0, INDEX_HEAD)[None, :]
        tl.store(places, values.to(tl.uint8, bitcast=True))
        scales = (page + ROWS * INDEX_HEAD).to(tl.pointer_type(tl.float32))
        tl.store(scales + row + tl.arange(0, 1), as_float(scale))
    else:
        key = tl.reshape(key, (_GROUPS, ROPE))
        group, column = tl.arange(0, _GROUPS), tl.arange(0, ROPE)
        values, scale = to_fp8(key.to(tl.float32), _SMALLEST_KEY)
        is_fp8 = group < _GROUPS - 1
        groups = (page + row * _VALUE_BYTES + group * ROPE)[:, None]
        tl.store(groups + column, values.to(tl.uint8, bitcast=True), mask=is_fp8[:, None])
        tl.store(groups.to(tl.pointer_type(tl.bfloat16)) + column, key, mask=~is_fp8[:, None])
        tl.store(page + ROWS * _VALUE_BYTES + row * _GROUPS + group, tl.where(is_fp8, scale, 0))


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return a * b + c, in pairs of bfloat16.

    Declared impure, it also hides the 8-bit load from Triton. That would otherwise keep keys in
    shared memory twice, in a layout for each of their two products.
    """
    if _INTERPRETING:
        return a * b + c
    else:
        PAIRED: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(PAIRED, "=r,r,r,r", [a, b, c], tl.bfloat16, False, pack=2)


@triton.jit
def load_keys(pages: tl.tensor, row: tl.tensor, rows: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Return [N, HEAD] keys in bfloat16, which holds them exactly. Those not `live` are zero."""
    column, group, live = tl.arange(0, HEAD)[None, :], tl.arange(0, _GROUPS)[None, :], live[:, None]
    start, is_fp8 = tl.multiple_of(pages + row * _VALUE_BYTES, 16)[:, None], column < HEAD - ROPE
    values = tl.load(start.to(tl.pointer_type(tl.float8e4nv)) + column, live & is_fp8, other=0.0)
    turned = (start - (HEAD - ROPE)).to(tl.pointer_type(tl.bfloat16))
    turned = tl.load(turned + column, mask=live & ~is_fp8, other=0.0)
    scales = (pages + rows * _VALUE_BYTES + row * _GROUPS)[:, None] + group
    scales = as_float(tl.load(scales, mask=live & (group < _GROUPS - 1), other=0)).to(tl.bfloat16)
    scales = tl.broadcast_to(scales[:, :, None], (row.shape[0], _GROUPS, ROPE))
    return _fma(values.to(tl.float32).to(tl.bfloat16), tl.reshape(scales, turned.shape), turned)
