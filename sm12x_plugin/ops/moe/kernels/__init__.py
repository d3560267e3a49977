"""Triton kernels of the MoE op. A route is one (token, top-k slot) pair, in row-major order."""
