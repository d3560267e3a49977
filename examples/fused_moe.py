"""Call the op directly. Without an FP8 GPU: TRITON_INTERPRET=1 python examples/fused_moe.py"""

import os

import torch

from sm12x_plugin import fused_moe

TOKENS, EXPERTS, TOP_K, HIDDEN, INNER = 3, 8, 2, 256, 128


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 values and a scale for each 128 x 128 block, as DeepSeek stores its experts."""
    blocks = weight.unflatten(2, (-1, 128)).unflatten(1, (-1, 128))
    scale = blocks.abs().amax(dim=(2, 4), keepdim=True) / 448
    return (blocks / scale).to(torch.float8_e4m3fn).view_as(weight), scale.squeeze((2, 4))


torch.manual_seed(0)
with torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
    w13, w13_scale = quantize(torch.randn(EXPERTS, 2 * INNER, HIDDEN) / HIDDEN**0.5)
    w2, w2_scale = quantize(torch.randn(EXPERTS, HIDDEN, INNER) / INNER**0.5)
    x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16)
    weights, ids = torch.randn(TOKENS, EXPERTS).softmax(dim=1).topk(TOP_K)

y = fused_moe(
    x, w13, w2, weights, ids, w13_scale=w13_scale, w2_scale=w2_scale, block_shape=(128, 128)
)
print(y.shape, y.dtype, y[0, :4].tolist())
