"""Device functions for programmatic dependent launch. `launch.chain` states the contract."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_LINE = tl.constexpr(128)
# Only a program's first thread asks.
_PREFETCH = tl.constexpr(
    "{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;"
    " @first cp.async.bulk.prefetch.L2.global [$1], $2; }"
)


@triton.jit
def release_next(PDL: tl.constexpr) -> None:
    """Let the next launch start, once every program of this one has got this far."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def await_previous(PDL: tl.constexpr) -> None:
    """Block until the previous launch has ended and its stores are visible."""
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor, PDL: tl.constexpr) -> None:
    """Have L2 fetch so many bytes of weights, without waiting for them. 16 divides both numbers."""
    if PDL:
        tl.inline_asm_elementwise(
            _PREFETCH, "=r,l,r", [start, tl.cast(size, tl.int32)], tl.int32, False, 1
        )


@triton.jit
def prefetch_share(start: tl.tensor, size: tl.tensor, PDL: tl.constexpr) -> None:
    """Prefetch this program's share of so many bytes."""
    share = tl.cdiv(size, _LINE * tl.num_programs(0)) * _LINE
    first = tl.program_id(0) * share
    if first < size:
        prefetch(start.to(tl.pointer_type(tl.uint8)) + first, tl.minimum(share, size - first), PDL)
