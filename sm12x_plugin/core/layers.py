"""A layer on one rank, as an op, its sizes and its format; and the sizes that the kernels take."""

from typing import NamedTuple

from sm12x_plugin.core.formats import BLOCK_SIZES, FP8_BLOCK, MHC, Block, WeightFormat

# The MoE kernels hold a row, or one count an expert, in a single program.
MAX_WIDTH = 65536
MAX_EXPERTS = 16384
MAX_TOP_K = 256
MAX_ROUTES = 2**24

# A linear layer's N, K and row stride: offsets within a tile of weights are 32-bit.
MAX_LINEAR_WIDTH = 2**22
MAX_LINEAR_ROWS = 2**24

# Hyper-connections: one program holds a token's streams, and large batches gain nothing.
MHC_STREAMS, MHC_COLUMNS = 4, 64
MAX_MHC_WIDTH, MAX_MHC_TOKENS = 8192, 128

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
# SGLang's other clamp, on the gate once it is activated. The public call does not offer it.
SILU_THEN_CLAMP = "silu_then_clamp"


class Activation(NamedTuple):
    name: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0


class MoeSpec(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int
    format: WeightFormat = FP8_BLOCK
    # Experts on all ranks together, where expert parallelism spreads the routes over more.
    global_experts: int | None = None
    # w2's blocks, where they are not w13's.
    down_block: Block | None = None
    activation: Activation = Activation()
    has_bias: bool = False

    def __str__(self) -> str:
        return f"{self.format.title} MoE (E={self.experts}, H={self.hidden}, I={self.inner})"

    @property
    def op(self) -> str:
        return "moe"

    @property
    def key(self) -> str:
        """In tuning files."""
        key = f"moe E={self.experts} k={self.top_k} H={self.hidden} I={self.inner}"
        key += _named("blocks", self.format.block) + _named("down", self.down_block)
        key += f" of={self.global_experts}" if self.global_experts else ""
        return key + _tags(self.format)

    @property
    def down_format(self) -> WeightFormat:
        return self.format._replace(block=self.down_block) if self.down_block else self.format

    @property
    def most_tokens(self) -> int:
        return MAX_ROUTES // self.top_k

    def why_unsupported(self) -> str | None:
        if self.has_bias:
            return "the plugin has no kernel for experts with biases"
        if reason := _why_no_kernel(self, "experts"):
            return reason
        if self.activation.name not in (*ACTIVATIONS, SILU_THEN_CLAMP):
            return f"the plugin has no kernel for the {self.activation.name} activation"
        group = self.format.group if self.format.microscaled else None
        for what, size, most, unit in (
            ("hidden size", self.hidden, MAX_WIDTH, group),
            ("intermediate size on a rank", self.inner, MAX_WIDTH, group),
            ("expert count", self.experts, MAX_EXPERTS, None),
            ("top-k", self.top_k, MAX_TOP_K, None),
        ):
            if size > most:
                return f"the {what} of {size} is over the kernel's limit of {most}"
            if unit and size % unit:
                return f"the {what} is {size}, which splits a group of {unit} scaled weights"
        return None


class LinearSpec(NamedTuple):
    n: int
    k: int
    format: WeightFormat = FP8_BLOCK
    groups: int = 1

    def __str__(self) -> str:
        grouped = f"{self.groups} groups, " if self.groups > 1 else ""
        return f"{self.format.title} linear ({grouped}N={self.n}, K={self.k})"

    @property
    def op(self) -> str:
        return "linear"

    @property
    def key(self) -> str:
        key = f"linear N={self.n} K={self.k}{_named('blocks', self.format.block)}"
        key += f" groups={self.groups}" if self.groups > 1 else ""
        return key + _tags(self.format)

    @property
    def block(self) -> Block:
        return self.format.block or (1, self.k)

    @property
    def most_tokens(self) -> int:
        """Offsets among the activations' scales are 32-bit."""
        return min(MAX_LINEAR_ROWS, (2**31 - 1) // (self.k // self.block[1] + 1)) // self.groups

    def why_unsupported(self) -> str | None:
        if reason := _why_no_kernel(self, "dense layers"):
            return reason
        if self.format.microscaled and self.k % (group := self.block[1]):
            return f"the input size is {self.k}, which splits a group of {group} scaled weights"
        return None


class MhcSpec(NamedTuple):
    """DeepSeek-V4's hyper-connections between two sublayers."""

    hidden: int
    # As in V4.1, where a sublayer's input is mixed by the weights of the one before.
    delayed: bool = False

    def __str__(self) -> str:
        return f"mHC (H={self.hidden}{', delayed' * self.delayed})"

    @property
    def op(self) -> str:
        return "mhc"

    @property
    def key(self) -> str:
        return f"mhc H={self.hidden}{' delayed' * self.delayed}"

    @property
    def format(self) -> WeightFormat:
        return MHC

    @property
    def most_tokens(self) -> int:
        return MAX_MHC_TOKENS

    def why_unsupported(self) -> str | None:
        if self.hidden > MAX_MHC_WIDTH or self.hidden % MHC_COLUMNS:
            expected = f"a multiple of {MHC_COLUMNS}, up to {MAX_MHC_WIDTH}"
            return f"the hidden size is {self.hidden}, and the kernels take {expected}"
        return None


LayerSpec = MoeSpec | LinearSpec | MhcSpec


def _named(name: str, block: Block | None) -> str:
    return f" {name}={block[0]}x{block[1]}" if block else ""


def _tags(format: WeightFormat) -> str:
    return f" {format.tag}".rstrip() + ("" if format.may_use_scaled_mma else " weight-only")


def _why_no_kernel(layer: LayerSpec, noun: str) -> str | None:
    format = layer.format
    keeps_activations = format.may_keep_activations if layer.op == "moe" else format.global_scale
    if layer.op not in format.ops or (format.weight_only and not keeps_activations):
        return f"the plugin has no kernel for {noun} in {format}"
    if format.block and not (format.microscaled or set(format.block) <= set(BLOCK_SIZES)):
        return f"the plugin has no kernel for scale blocks of {format.block[0]}x{format.block[1]}"
    return None
