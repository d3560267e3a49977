"""Rules of thumb for what a card must hold besides the weights and the KV cache."""

GIB = 2**30

# For activations and CUDA graphs.
SMALLEST_RESERVE = 4 * GIB
# Of memory that the CPU shares. The system hangs, rather than the server, if it runs out.
UNIFIED_SHARE = 0.85
# In what that leaves, nvcc may run this many times at once. One of FlashInfer's takes several GiB.
UNIFIED_COMPILE_JOBS = 2


def context_bytes(cards: int) -> int:
    """Return what a worker holds before it loads anything: CUDA's context, and NCCL's buffers."""
    return GIB // 2 if cards == 1 else 3 * GIB // 2
