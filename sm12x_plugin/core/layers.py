"""Sizes that the kernels take. Imports neither torch nor Triton."""

BLOCK_SIZES = (128, 64, 32)
# The blocks of MXFP4 and MXFP8, which have UE8M0 scales.
MX_BLOCK = (1, 32)

# The MoE kernels hold a row, or one count an expert, in a single program.
MAX_WIDTH = 65536
MAX_EXPERTS = 16384
MAX_TOP_K = 256
MAX_ROUTES = 2**24

# A linear layer's N, K and row stride: offsets within a tile of weights are 32-bit.
MAX_LINEAR_WIDTH = 2**22
MAX_LINEAR_ROWS = 2**24
