"""Device functions for programmatic dependent launch. `launch.chain` states the contract."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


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
def prefetch(start: tl.tensor, BYTES: tl.constexpr, PDL: tl.constexpr) -> None:
    """Have L2 fetch weights, which a program is to read once the previous launch has ended."""
    if PDL:
        line = tl.arange(0, triton.next_power_of_2(BYTES // 128)) * 128
        lines = start.to(tl.pointer_type(tl.uint8)) + tl.minimum(line, BYTES - 128)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1
        )
