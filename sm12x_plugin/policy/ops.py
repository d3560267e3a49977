"""Which layers the plugin's own kernels take. Each function returns why not, or None."""

from collections.abc import Sequence
from typing import NamedTuple

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability, dotted, emulates_fp8, has_fp8, is_sm12x
from sm12x_plugin.core.layers import BLOCK_SIZES, MAX_EXPERTS, MAX_TOP_K, MAX_WIDTH, MX_BLOCK

# Above this many tokens, a linear layer goes to the engine's native kernel if it has one.
MOST_TOKENS_BEFORE_HANDOVER = 128
ASKING_FOR_OURS = f"{settings.OPS}={','.join(settings.ALL_OPS)} asks for the plugin's kernel"


class Options(NamedTuple):
    """What the user asked of the plugin."""

    force: bool
    ops: tuple[str, ...] = settings.ALL_OPS
    # The user named those ops, and did not just leave all of them on.
    named: bool = False

    @classmethod
    def from_environment(cls) -> "Options":
        return cls(settings.is_on(settings.FORCE), settings.chosen_ops(), settings.names_ops())

    @classmethod
    def if_enabled(cls) -> "Options | None":
        return cls.from_environment() if settings.is_on(settings.PLUGIN) else None


def problem(op: str, capability: Capability, options: Options) -> str | None:
    card = f"this GPU has capability {dotted(capability)}"
    if op not in options.ops:
        return f"{settings.OPS} leaves out {op}"
    if not has_fp8(capability):
        return f"{card}, and FP8 needs 8.9"
    # The engines have no native block-FP8 GEMM for sm_89 but their Triton ones.
    if is_sm12x(capability) or options.force or (op == "linear" and capability == (8, 9)):
        return None
    cards = "8.9 or 12.x" if op == "linear" else "12.x"
    return f"{card}, not {cards} ({settings.FORCE}=1 overrides this)"


def native_mx_problem(native: str | None, options: Options) -> str | None:
    """`native` is the engine's kernel for MX experts, unless it is weight-only or missing.

    No measurement says that ours is faster than such a one.
    """
    return unless_named(f"{native} has this format natively", options) if native else None


def emulated_mx_problem(capability: Capability, triton: str, options: Options) -> str | None:
    """Without the block-scaled MMA, a large batch would be slower than on a weight-only kernel."""
    if not emulates_fp8(capability, triton):
        return None
    return unless_named(f"Triton {triton} lacks this card's block-scaled MMA", options)


def unless_named(reason: str, options: Options) -> str | None:
    return None if options.named else f"{reason} ({ASKING_FOR_OURS})"


def mx_size_problem(hidden: int, inner: int) -> str | None:
    for what, size in (("hidden size", hidden), ("intermediate size on a rank", inner)):
        if size % MX_BLOCK[1]:
            return f"the {what} is {size}, which splits a group of {MX_BLOCK[1]} scaled weights"
    return None


def block_problem(block: Sequence[int]) -> str | None:
    if all(side in BLOCK_SIZES for side in block):
        return None
    return f"the plugin has no kernel for scale blocks of {'x'.join(map(str, block))}"


def moe_size_problem(hidden: int, inner: int, experts: int, top_k: int) -> str | None:
    for what, size, most in (
        ("hidden size", hidden, MAX_WIDTH),
        ("intermediate size", inner, MAX_WIDTH),
        ("expert count", experts, MAX_EXPERTS),
        ("top-k", top_k, MAX_TOP_K),
    ):
        if size > most:
            return f"the {what} of {size} is over the kernel's limit of {most}"
    return None
