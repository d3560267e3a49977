"""A card, and what its compute capability can do."""

from typing import NamedTuple

from packaging.version import Version

Capability = tuple[int, int]


class Card(NamedTuple):
    """A GPU. Of one that is only asked about, little more than the capability is known."""

    capability: Capability
    # The version of the Triton that compiles for it.
    triton: str | None = None
    name: str = "the card asked about"
    sm_count: int = 0
    shared_bytes: int = 0
    l2_bytes: int = 0
    memory_bytes: int = 0

    def __str__(self) -> str:
        major, minor = self.capability
        return f"{self.name} (sm_{major}{minor}, {self.sm_count} SMs), Triton {self.triton}"


def dotted(capability: Capability) -> str:
    return f"{capability[0]}.{capability[1]}"


def has_fp8(capability: Capability) -> bool:
    return capability >= (8, 9)


def is_sm12x(capability: Capability) -> bool:
    return capability[0] == 12


def is_spark(capability: Capability) -> bool:
    """Return whether this is a DGX Spark, whose one GPU shares its memory with the CPU."""
    return capability == (12, 1)


def emulates_fp8(capability: Capability, triton_version: str | None) -> bool:
    """Return whether this Triton widens FP8 to 16 bits on a card that has FP8 tensor cores."""
    return capability == (12, 1) and Version(triton_version or "3.8").release < (3, 8)
