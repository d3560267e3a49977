"""Rules of thumb for what a card must hold besides the weights and the KV cache."""

GIB = 2**30

# For activations and CUDA graphs.
SMALLEST_RESERVE = 4 * GIB
# Of memory that the CPU shares. The system hangs, rather than the server, if it runs out.
UNIFIED_SHARE = 0.85


def context_bytes(cards: int) -> int:
    """Return what a worker holds before it loads anything: CUDA's context, and NCCL's buffers."""
    return GIB // 2 if cards == 1 else 3 * GIB // 2
