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
