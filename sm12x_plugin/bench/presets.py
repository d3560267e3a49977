"""Layers that can be measured by name, without a model."""

from sm12x_plugin.core import formats
from sm12x_plugin.core.spec import Spec
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import MoeSpec

# The experts of four models, in each dynamic FP8 format.
_FP8: dict[Spec, str] = {
    MoeSpec(256, top_k, hidden, inner, format): role
    for format in (formats.FP8_BLOCK, formats.FP8_CHANNEL, formats.FP8_TENSOR)
    for role, top_k, hidden, inner in (
        ("DeepSeek-V3 at TP 8", 8, 7168, 256),
        ("DeepSeek-V4-Flash at TP 4", 6, 4096, 512),
        ("MiniMax-M2.5 at TP 4", 8, 3072, 384),
        ("Qwen3.5-35B", 8, 2048, 512),
    )
}
_NVFP4: dict[Spec, str] = {
    MoeSpec(256, 8, hidden, inner, formats.NVFP4): role
    for role, hidden, inner in (
        ("DeepSeek-V3 at TP 8", 7168, 256),
        ("GLM-5 at TP 8", 6144, 256),
        ("MiniMax-M2.5 at TP 2", 3072, 768),
        ("Qwen3.6-35B", 2048, 512),
    )
}
# FP8 is there to be compared with.
_PACKED: dict[Spec, str] = {
    LinearSpec(7168, 7168, format): "a square layer"
    for format in (*formats.PACKED_FORMATS.values(), formats.FP8_BLOCK)
}
SUITES = {"suite": _FP8, "suite-fp4": _NVFP4 | _PACKED}
