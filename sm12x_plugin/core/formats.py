"""The table of weight formats. Other code reads these fields, and infers none of them."""

import enum
import itertools
import math
from typing import NamedTuple

Block = tuple[int, int]

# The sides that an FP8 format's scale blocks may have.
BLOCK_SIZES = (128, 64, 32)


class Layout(enum.Enum):
    """An arrangement of a layer's weight scales that the plugin's kernels can read in place."""

    AS_LOADED = enum.auto()
    # Four UE8M0 scales a word, repeated for each row of a block.
    DEEP_GEMM = enum.auto()
    # FlashInfer's and CUTLASS's: words of four microscales, in tiles of 128 rows.
    SWIZZLED = enum.auto()


class WeightFormat(NamedTuple):
    """How a layer's weights are quantized, and how its activations are to be."""

    # Its name in tuning files and in `sm12x check`.
    name: str
    # Its name in reports and in the log.
    title: str
    element: str = "e4m3"
    # The bits of an element, or 0 if they are not known. Narrow elements are packed,
    # with the first in the low bits.
    bits: int = 8
    # The rows and columns that share a scale. Without one, a whole row or matrix does.
    block: Block | None = None
    # The values that a scale takes. Powers of two may still be stored as float32.
    scale: str = "float32"
    # The block is fixed, and so fine that the MMA itself has to apply the scales.
    microscaled: bool = False
    # What shares a dynamic scale: a "group" as wide as the block, a "token" or the "tensor".
    activations: str = "group"
    activation_scale: str = "float32"
    # The checkpoint has the activations' scales.
    static: bool = False
    # The checkpoint asks for 16-bit activations.
    weight_only: bool = False
    # The file in kernels/ with its loads and its MMA, and the ops that take it.
    kernel: str | None = None
    ops: tuple[str, ...] = ()
    # Both engines have a kernel that reads the weights as the plugin keeps them.
    has_fallback: bool = True
    # Ends a layer's key, where another format has the same block.
    tag: str = ""

    def __str__(self) -> str:
        text = self.title
        if self.block and not self.microscaled:
            scales = "UE8M0" if self.scale == "ue8m0" else self.scale
            text += f" {self.block[0]}x{self.block[1]}, {scales} scales"
        return f"{text}, weight-only" if self.weight_only else text

    @property
    def group(self) -> int | None:
        """The columns that share a scale, or None for a whole row."""
        return self.block[1] if self.block else None

    @property
    def is_mx(self) -> bool:
        """Whether it is one of the MX formats: any microscaled one but NVFP4."""
        return self.microscaled and self.scale == "ue8m0"

    @property
    def is_nvfp4(self) -> bool:
        """Whether it is NVFP4, which has a second scale for the whole matrix."""
        return self.name == "nvfp4"

    @property
    def family(self) -> str:
        """The name that it shares with the formats for which the engines have the same kernels."""
        if self.microscaled:
            return "mxfp8_blocks" if self.block == (32, 32) else self.name.partition("_")[0]
        return "fp8" if self.kernel else self.name

    @property
    def key_suffix(self) -> str:
        """The end of a layer's key, which tells this format from others with the same block."""
        return f" {self.tag}".rstrip() + ("" if self.may_use_scaled_mma else " weight-only")

    def bytes_for(self, columns: int) -> int:
        return columns * self.bits // 8

    def columns_in(self, row_bytes: int) -> int:
        return row_bytes * 8 // self.bits

    def activation_bytes(self, count: int) -> int:
        """Return the bytes of this many activations, as the MMA takes them."""
        return 2 * count if self.is_in_bf16 else count // 2 if self.is_nvfp4 else count

    @property
    def bytes_per_weight(self) -> float:
        """The bytes that a weight takes, with its share of any microscales."""
        return self.bits / 8 + (1 / math.prod(self.block) if self.block and self.microscaled else 0)

    @property
    def in_bf16(self) -> "WeightFormat":
        """This microscaled format, as a card without the block-scaled MMA multiplies it."""
        if self.is_mx and self.weight_only:
            return self.unrounded
        return self if self.is_in_bf16 else self._replace(kernel=f"{self.kernel}_bf16")

    @property
    def unrounded(self) -> "WeightFormat":
        """This format with blocks, as it is multiplied by activations that keep their 16 bits."""
        return self._replace(kernel=f"{self.kernel}{'' if self.is_nvfp4 else '_a16'}_bf16")

    @property
    def is_in_bf16(self) -> bool:
        return str(self.kernel).endswith("_bf16")

    @property
    def keeps_activations(self) -> bool:
        """Whether the product takes them unquantized, in either 16-bit type."""
        return str(self.kernel).endswith(("nvfp4_bf16", "_a16_bf16"))

    @property
    def may_use_scaled_mma(self) -> bool:
        """Whether the activations may be rounded to the eight or four bits that it takes."""
        return not (self.microscaled and self.weight_only)

    @property
    def may_keep_activations(self) -> bool:
        """Whether experts read their activations in 16 bits wherever they use the plain MMA."""
        return self.is_nvfp4 or (self.weight_only and self.name == "mxfp4")

    @property
    def has_batch_scale(self) -> bool:
        """Whether a batch's tokens set one scale between them.

        In the engines' kernels, one token's infinity then turns every row into NaN.
        """
        return self.activations == "tensor" and not self.static

    @property
    def has_float_blocks(self) -> bool:
        """Whether a kernel that takes only UE8M0 block scales has to requantize the weights."""
        return self.block is not None and self.scale == "float32"


_BY_ROW = WeightFormat("", "", activations="tensor", kernel="fp8_row", ops=("moe",))
_MX = WeightFormat(
    "", "", block=(1, 32), scale="ue8m0", microscaled=True, activation_scale="ue8m0"
)._replace(ops=("moe", "linear"), has_fallback=False)

FP8_BLOCK = WeightFormat(
    "block", "FP8 block", block=(128, 128), kernel="fp8_block", ops=("moe", "linear")
)
FP8_CHANNEL = _BY_ROW._replace(name="channel", title="FP8 per channel", activations="token")
FP8_TENSOR = _BY_ROW._replace(name="tensor", title="FP8 per tensor, dynamic")
FP8_STATIC = _BY_ROW._replace(name="static", title="FP8 per tensor, static", static=True)
MXFP8 = _MX._replace(name="mxfp8", title="MXFP8", kernel="mxfp8")
# DeepSeek-V4.1's dense layers, where an engine keeps one scale a block.
MXFP8_BLOCKS = MXFP8._replace(block=(32, 32), has_fallback=True, tag="mx")
MXFP4 = _MX._replace(
    name="mxfp4", title="MXFP4", element="e2m1", bits=4, kernel="mxfp4", tag="packed"
)
MXFP6_E2M3, MXFP6_E3M2 = (
    _MX._replace(
        name=f"mxfp6_{element}",
        title=f"MX-FP6 {element}",
        element=element,
        bits=6,
        kernel=f"mxfp6_{element}",
        ops=("linear",),
        tag=element,
    )
    for element in ("e2m3", "e3m2")
)
NVFP4 = MXFP4._replace(
    name="nvfp4",
    title="NVFP4",
    block=(1, 16),
    scale="e4m3",
    activation_scale="e4m3",
    kernel="nvfp4",
)
UNQUANTIZED = WeightFormat("unquantized", "unquantized", "bf16", 16)

FORMATS = {
    format.name: format
    for format in (
        *(FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, FP8_STATIC),
        *(MXFP4, MXFP6_E2M3, MXFP6_E3M2, MXFP8, NVFP4, UNQUANTIZED),
    )
}
FP8_BLOCKS = {
    block: FP8_BLOCK._replace(block=block) for block in itertools.product(BLOCK_SIZES, BLOCK_SIZES)
}
# By `fp8_linear`'s block_shape.
DENSE_FORMATS = FP8_BLOCKS | {(1, 32): MXFP8}
# By `mx_linear`'s weight_format.
PACKED_FORMATS = {name: format for name, format in FORMATS.items() if format.bits < 8}


def why_no_kernel(format: WeightFormat, op: str, noun: str) -> str | None:
    """Return why a GEMM op has no kernel for this format. `noun` names the op's layers."""
    keeps_activations = format.may_keep_activations if op == "moe" else format.is_nvfp4
    if op not in format.ops or (format.weight_only and not keeps_activations):
        return f"the plugin has no kernel for {noun} in {format}"
    if format.block and not (format.microscaled or set(format.block) <= set(BLOCK_SIZES)):
        return f"the plugin has no kernel for scale blocks of {format.block[0]}x{format.block[1]}"
    return None


def formats_of(op: str) -> list[WeightFormat]:
    return [format for format in FORMATS.values() if op in format.ops]


def fp8_blocks(block: Block, ue8m0: bool = False) -> WeightFormat:
    return FP8_BLOCK._replace(block=block, scale="ue8m0" if ue8m0 else "float32")


def other_format(title: str) -> WeightFormat:
    """Return a format of which only a config's name for it is known."""
    return WeightFormat("other", title, "", 0)
