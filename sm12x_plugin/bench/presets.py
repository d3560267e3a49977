"""Layers that can be measured by name, without a model."""

from sm12x_plugin.core import formats
from sm12x_plugin.core.layers import LayerSpec, MoeSpec

# The experts of four models, in each dynamic FP8 format.
SUITE = "suite"
SUITE_LAYERS: dict[LayerSpec, str] = {
    MoeSpec(256, top_k, hidden, inner, format): role
    for format in (formats.FP8_BLOCK, formats.FP8_CHANNEL, formats.FP8_TENSOR)
    for role, top_k, hidden, inner in (
        ("DeepSeek-V3 at TP 8", 8, 7168, 256),
        ("DeepSeek-V4-Flash at TP 4", 6, 4096, 512),
        ("MiniMax-M2.5 at TP 4", 8, 3072, 384),
        ("Qwen3.5-35B", 8, 2048, 512),
    )
}
