"""A MoE layer and a batch for it, as the op's internals see them once they are validated."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from sm12x_plugin.core.formats import Block, WeightFormat
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec


@dataclass(frozen=True)
class MoeWeights:
    w13: torch.Tensor
    w2: torch.Tensor
    w13_scale: torch.Tensor
    w2_scale: torch.Tensor
    format: WeightFormat
    # Either input's static scale, which takes the place of the format's dynamic one.
    a1_scale: torch.Tensor | None = None
    a2_scale: torch.Tensor | None = None
    activation: Activation = field(default_factory=Activation)
    expert_map: torch.Tensor | None = None
    # Router weights multiply gate and up, before the activation, instead of a route's output.
    weight_gate_up: bool = False
    # Multiplies the sum over a token's routes.
    output_scale: float | None = None
    # w2's blocks, where they are not w13's.
    down_block: Block | None = None
    # For the planner, where the engine has mapped the ids to this rank's experts itself.
    global_experts: int | None = None
    # NVFP4's. w13's are [E], or [E, 2] for gate and up.
    w13_global_scale: torch.Tensor | None = None
    w2_global_scale: torch.Tensor | None = None
    # FlashInfer's order of w13's halves. That of the global scales stays.
    up_first: bool = False

    @property
    def num_ids(self) -> int:
        """The count of valid ids. Routes with any other go nowhere."""
        return (self.w2 if self.expert_map is None else self.expert_map).shape[0]

    def spec(self, top_k: int) -> MoeSpec:
        (experts, hidden, _), inner = self.w2.shape, self.w13.shape[1] // 2
        spread = self.global_experts if self.expert_map is None else self.num_ids
        sizes = experts, top_k, hidden, inner
        return MoeSpec(*sizes, self.format, spread, self.down_block, self.activation)


def is_swizzled(scale: torch.Tensor) -> bool:
    """Return whether an engine's scales are a view by `dtypes.from_swizzled`."""
    return scale.dim() > 3


class Batch(NamedTuple):
    x: torch.Tensor
    # None when the engine has already applied them to x.
    topk_weights: torch.Tensor | None
    topk_ids: torch.Tensor
