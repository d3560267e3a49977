"""The whole MoE block for small batches: router, shared expert, routed experts and their sum."""
