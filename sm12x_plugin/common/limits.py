"""Sizes that the kernels take. Imports neither torch nor Triton."""

BLOCK_SIZES = (128, 64, 32)

# The MoE kernels hold a row, or one count an expert, in a single program.
MAX_WIDTH = 65536
MAX_EXPERTS = 16384
MAX_TOP_K = 256
MAX_ROUTES = 2**24
