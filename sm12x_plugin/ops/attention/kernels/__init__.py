"""The Triton kernels of the attention op."""
