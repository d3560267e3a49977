"""What a compute capability can do. Imports neither torch nor Triton."""

from packaging.version import Version

Capability = tuple[int, int]


def dotted(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"


def has_fp8(capability: Capability) -> bool:
    return capability >= (8, 9)


def is_sm12x(capability: Capability) -> bool:
    return capability[0] == 12


def emulates_fp8(capability: Capability, triton_version: str) -> bool:
    """Whether this Triton widens FP8 to 16 bits on a card that has FP8 tensor cores."""
    return capability == (12, 1) and Version(triton_version).release < (3, 8)
