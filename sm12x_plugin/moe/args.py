"""A MoE layer and a batch for it, as the op's internals see them once they are validated."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sm12x_plugin.runtime.dtypes import Quantization

ACTIVATIONS = ("silu", "gelu", "gelu_tanh")
# SGLang's other clamp, on the gate once it is activated. The public call does not offer it.
SILU_THEN_CLAMP = "silu_then_clamp"


class Shape(NamedTuple):
    """All that a plan depends on, besides the batch size and the device."""

    experts: int
    top_k: int
    hidden: int
    inner: int
    block: tuple[int, int] | None = None
    # Experts on all ranks together, where expert parallelism spreads the routes over more.
    global_experts: int | None = None
    # Two e2m1 weights a byte: MXFP4.
    packed: bool = False
    # w2's blocks, where they are not w13's.
    down_block: tuple[int, int] | None = None

    @property
    def w2_block(self) -> tuple[int, int] | None:
        return self.down_block or self.block

    @property
    def name(self) -> str:
        """Its key in tuning files."""
        name = f"moe E={self.experts} k={self.top_k} H={self.hidden} I={self.inner}"
        name += f" blocks={self.block[0]}x{self.block[1]}" if self.block else ""
        name += f" down={self.down_block[0]}x{self.down_block[1]}" if self.down_block else ""
        name += f" of={self.global_experts}" if self.global_experts else ""
        return f"{name} packed" if self.packed else name


class Activation(NamedTuple):
    name: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    beta: float = 0.0


@dataclass(frozen=True)
class MoeWeights:
    w13: torch.Tensor
    w2: torch.Tensor
    w13_scale: torch.Tensor
    w2_scale: torch.Tensor
    block: tuple[int, int] | None = None
    per_token: bool = True
    a1_scale: torch.Tensor | None = None
    a2_scale: torch.Tensor | None = None
    activation: Activation = field(default_factory=Activation)
    expert_map: torch.Tensor | None = None
    # Router weights multiply gate and up, before the activation, instead of a route's output.
    weight_gate_up: bool = False
    # Multiplies the sum over a token's routes.
    output_scale: float | None = None
    # w2's blocks, where they are not w13's.
    down_block: tuple[int, int] | None = None
    # For the planner, where the engine has mapped the ids to this rank's experts itself.
    global_experts: int | None = None

    @property
    def w2_block(self) -> tuple[int, int] | None:
        return self.down_block or self.block

    @property
    def num_ids(self) -> int:
        """Routes with an id from this one on go nowhere."""
        return len(self.w2 if self.expert_map is None else self.expert_map)

    def shape(self, top_k: int) -> Shape:
        experts, hidden, _ = self.w2.shape
        inner, packed = self.w13.shape[1] // 2, self.w2.dtype == torch.uint8
        spread = self.global_experts if self.expert_map is None else self.num_ids
        return Shape(experts, top_k, hidden, inner, self.block, spread, packed, self.down_block)

    def quantization(self, static_scale: torch.Tensor | None) -> Quantization:
        """How the input that has this static scale, or none, is quantized."""
        if self.block is not None:
            return Quantization.GROUP
        if static_scale is not None:
            return Quantization.STATIC
        return Quantization.TOKEN if self.per_token else Quantization.TENSOR


class Batch(NamedTuple):
    x: torch.Tensor
    # None when the engine has already applied them to x.
    topk_weights: torch.Tensor | None
    topk_ids: torch.Tensor
