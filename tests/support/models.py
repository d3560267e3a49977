"""One rank's MoE layer of real models, and of shapes that stress the kernels."""

import dataclasses
from typing import NamedTuple

import torch

from sm12x_plugin.core.formats import (
    FORMATS,
    FP8_BLOCKS,
    MXFP8,
    MXFP8_BLOCKS,
    NVFP4,
    PACKED_FORMATS,
)
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from sm12x_plugin.runtime.dtypes import from_swizzled


class Model(NamedTuple):
    shape: MoeSpec
    format: str
    activation: Activation = Activation()
    dtype: torch.dtype = torch.bfloat16
    scale_dtype: torch.dtype | None = None
    # Packed MX scales lie as FlashInfer has them, and not as DeepGEMM does.
    as_flashinfer: bool = False

    @property
    def spec(self):
        is_own = self.format == self.shape.format.name
        format = self.shape.format if is_own else FORMATS[self.format]
        return self.shape._replace(format=format, activation=self.activation)


V3_TP8 = MoeSpec(256, 8, 7168, 256)
V4_TP4 = MoeSpec(256, 6, 4096, 512)
MODELS = {
    "deepseek-v3-tp8": Model(V3_TP8, "block"),
    "deepseek-v3-tp8-channel": Model(V3_TP8, "channel"),
    "deepseek-v3-tp8-tensor": Model(V3_TP8, "tensor"),
    "deepseek-v3-ep8": Model(MoeSpec(32, 8, 7168, 2048, global_experts=256), "block"),
    "deepseek-v3-shared-expert": Model(MoeSpec(257, 9, 7168, 256), "block"),
    "deepseek-v4-flash-tp4": Model(
        V4_TP4, "block", Activation(limit=10.0), scale_dtype=torch.uint8
    ),
    "minimax-m2.5-tp4": Model(MoeSpec(256, 8, 3072, 384), "block"),
    "minimax-m3-tp4": Model(
        MoeSpec(128, 4, 6144, 768), "channel", Activation("silu", 7.0, 1.702, 1.0)
    ),
    "qwen3.5-35b": Model(MoeSpec(256, 8, 2048, 512), "block"),
    "gemma-4-26b": Model(MoeSpec(128, 8, 2816, 704), "channel", Activation("gelu_tanh")),
    "deepseek-v3-ep8-channel": Model(MoeSpec(32, 8, 7168, 2048, global_experts=256), "channel"),
    "few-wide-experts": Model(MoeSpec(8, 2, 4096, 14336), "static", dtype=torch.float16),
    "blocks-of-64": Model(MoeSpec(160, 8, 5120, 192, FP8_BLOCKS[64, 64]), "block"),
    "blocks-of-32": Model(MoeSpec(512, 10, 2048, 160, FP8_BLOCKS[32, 32]), "block"),
    # SGLang refines each matrix's blocks only along the side that a rank's share splits.
    "minimax-m2.5-tp8": Model(
        MoeSpec(256, 8, 3072, 192, FP8_BLOCKS[64, 128], down_block=(128, 64)), "block"
    ),
    "refined-to-32": Model(
        MoeSpec(128, 8, 4096, 96, FP8_BLOCKS[32, 128], down_block=(128, 32)), "block"
    ),
    "ragged-blocks": Model(MoeSpec(32, 1, 2880, 80), "block", Activation("gelu")),
    "deepseek-v4-flash-tp4-mxfp4": Model(V4_TP4, "mxfp4", Activation(limit=10.0)),
    "deepseek-v4-flash-tp2-mxfp4": Model(
        V4_TP4._replace(inner=1024), "mxfp4", Activation(limit=10.0)
    ),
    "deepseek-v4.1-flash-tp8-mxfp4": Model(
        MoeSpec(384, 6, 5120, 288), "mxfp4", Activation(limit=10.0)
    ),
    "deepseek-v4-flash-ep2-mxfp8": Model(
        MoeSpec(128, 6, 4096, 2048, global_experts=256), "mxfp8", Activation(limit=10.0)
    ),
}
NVFP4_EXPERTS = {
    name: MoeSpec(*sizes, NVFP4)
    for name, *sizes in (
        ("deepseek-v3-tp8", 256, 8, 7168, 256),
        ("glm-5-tp8", 256, 8, 6144, 256),
        ("minimax-m2.5-tp2", 256, 8, 3072, 768),
        ("qwen3.6-35b", 256, 8, 2048, 512),
        ("gemma-4-26b", 128, 8, 2816, 704),
        ("deepseek-v3-ep8", 32, 8, 7168, 2048),
    )
}
HEADLINE = ["deepseek-v3-tp8", "deepseek-v4-flash-tp4", "minimax-m2.5-tp4", "qwen3.5-35b"]

# Dense layers. The first five are DeepSeek-V3's at TP 8.
LINEARS = {
    "qkv-a": LinearSpec(2112, 7168),
    "q-b": LinearSpec(3072, 1536),
    "o": LinearSpec(7168, 2048),
    "shared-gate-up": LinearSpec(512, 7168),
    "shared-down": LinearSpec(7168, 256),
    "v4-wo-a-tp2": LinearSpec(1024, 4096, groups=4),
    "blocks-of-64": LinearSpec(2048, 4096, FP8_BLOCKS[64, 64]),
    "blocks-of-32": LinearSpec(1280, 5120, FP8_BLOCKS[32, 32]),
    "ragged": LinearSpec(1000, 3884),
}
# DeepSeek-V4.1's at TP 4, as vLLM and as SGLang keep them.
MX_LINEARS = {
    f"{name}-{format.block[0]}x32": LinearSpec(n, k, format, groups)
    for format in (MXFP8, MXFP8_BLOCKS)
    for name, n, k, groups in (
        ("wq-a", 1792, 5120, 1),
        ("wq-b", 8192, 1280, 1),
        ("wo-a", 1024, 4096, 2),
        ("shared-down", 5120, 576, 1),
    )
}
PACKED_LINEARS = {
    f"{name}-{format.name}": LinearSpec(n, k, format)
    for format in PACKED_FORMATS.values()
    for name, n, k in (
        ("square", 7168, 7168),
        ("o", 7168, 2048),
        ("narrow", 512, 2880),
        ("short", 2048, 1024),
        ("shared-down", 7168, 256),
    )
}


def swizzled_like(scale):
    count, rows, groups = scale.shape
    tiles = scale.new_empty(count, -(-rows // 128) * -(-groups // 4) * 512)
    return from_swizzled(tiles, rows, count)


def with_packed_scales(layer, as_flashinfer=False):
    """MX scales as DeepGEMM has them: a word for each row and four groups, rows side by side.

    For NVFP4, or `as_flashinfer`, a layer of the shapes and strides of FlashInfer's.
    """
    scales = {name: getattr(layer, name) for name in ("w13_scale", "w2_scale")}
    if layer.format.is_nvfp4 or as_flashinfer:
        tiled = {name: swizzled_like(scale) for name, scale in scales.items()}
        return dataclasses.replace(layer, **tiled, up_first=True)
    packed = {name: scale.view(torch.int32).mT.contiguous().mT for name, scale in scales.items()}
    return dataclasses.replace(layer, **packed)


def packing(byte_order=(0, 1, 2, 3)):
    """Stands in for the step in which DeepGEMM lays out the experts' scales."""

    def pack(sf, **_):
        """A word for each row and four groups, with the rows side by side."""
        codes = sf.to(torch.float8_e8m0fnu).view(torch.uint8).unflatten(-1, (-1, 4))
        return codes[..., byte_order].flatten(-2).view(torch.int32).mT.contiguous().mT

    return pack
