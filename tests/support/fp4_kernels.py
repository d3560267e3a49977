"""In place of the engines' NVFP4 binaries, which need a card."""

import torch
import torch.nn.functional as F

from sm12x_plugin.core.formats import NVFP4
from sm12x_plugin.ops.reference import dequantize_weights
from tests.layers import normal_case

LARGEST = 6 * 448


def widened(values, scale):
    """From 128 x 4 tiles of scales."""
    values = values.view(torch.uint8)
    tiles = scale.view(torch.uint8).reshape(-1, -(-values.shape[1] // 32), 32, 4, 4)
    rows = tiles.transpose(1, 3).flatten(0, 2).flatten(1)
    return dequantize_weights(NVFP4, values, rows[: len(values)])


def scaled(x, divisor):
    """It clips as they do, and skips their rounding."""
    return (x.float() * divisor).clamp(-LARGEST, LARGEST)


def quantize(x, divisor, *_, **__):
    """The values travel in place of the scales."""
    return x.new_zeros(len(x), x.shape[1] // 2, dtype=torch.uint8), scaled(x, divisor.flatten()[0])


class Kernels:
    def __init__(self):
        self.calls = []

    def multiply(self, a, b, a_scale, b_scale, alpha, dtype, *_, **__):
        self.calls.append(len(a))
        b, b_scale = (b, b_scale) if b.is_contiguous() else (b.T, b_scale.T)
        return (a_scale @ widened(b, b_scale).T * alpha).to(dtype)

    def experts(self, *, input, input_sf, quant_scales, output, ep_rank, **call):
        """FlashInfer's `cutlass_fused_moe`."""
        self.calls.append(len(input))
        w13, w2 = call["fc1_expert_weights"], call["fc2_expert_weights"]
        x_divisor, w13_scale, alpha1, h_divisor, w2_scale, alpha2 = quant_scales
        total = torch.zeros(output.shape)
        for e in range(len(w13)):
            x = scaled(input, x_divisor.expand(len(w13))[e]) if input_sf is None else input_sf
            up, gate = (x @ widened(w13[e], w13_scale[e]).T * alpha1[e]).chunk(2, 1)
            h = scaled(F.silu(gate) * up, h_divisor.expand(len(w13))[e])
            is_routed = call["token_selected_experts"] == ep_rank * len(w13) + e
            weight = (call["token_final_scales"] * is_routed).sum(1, keepdim=True)
            total += weight * (h @ widened(w2[e], w2_scale[e]).T * alpha2[e])
        return [output.copy_(total)]


def experts_case(shape, tokens, one_global_scale=True):
    layer, batch = normal_case(shape, "nvfp4", tokens)
    layer.w13_global_scale[0] *= 0.7
    layer.w2_global_scale[-1] *= 3
    if not one_global_scale:
        layer.w13_global_scale[:, 1] *= 1.5
    return layer, batch
