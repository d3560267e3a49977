"""Rules of thumb for what a card must hold besides the weights and the KV cache."""

GIB = 2**30

# The least that activations and CUDA graphs need.
SMALLEST_RESERVE = 4 * GIB
# The largest share to take of memory that the CPU also uses. If that runs out, the system hangs.
UNIFIED_SHARE = 0.85


def context_bytes(cards: int) -> int:
    """Return what a worker holds before it loads anything: CUDA's context, and NCCL's buffers."""
    return GIB // 2 if cards == 1 else 3 * GIB // 2
