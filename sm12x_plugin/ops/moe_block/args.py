"""A MoE block's weights and a batch for it, and the checks on them."""

from typing import NamedTuple

import torch

from sm12x_plugin.ops.linear import validate as linear
from sm12x_plugin.ops.linear.args import LinearArgs
from sm12x_plugin.ops.moe import validate as moe
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe_block.spec import MoeBlockSpec, RouterSpec
from sm12x_plugin.runtime.arguments import UnsupportedValueError, expect, expect_contiguous

_INDICES = torch.int32, torch.int64


class RouterWeights(NamedTuple):
    """A router's tensors. Those that its spec does not call for are None."""

    spec: RouterSpec
    top_k: int
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    image_bias: torch.Tensor | None = None
    table: torch.Tensor | None = None


class BlockWeights(NamedTuple):
    router: RouterWeights
    experts: MoeWeights
    # A layer of one expert.
    shared: MoeWeights

    @property
    def spec(self) -> MoeBlockSpec:
        experts = self.experts.spec(self.router.top_k)
        return MoeBlockSpec(experts, self.router.spec, self.shared.spec(1))


class Tokens(NamedTuple):
    x: torch.Tensor
    # Marks the rows that only fill a CUDA graph's batch. They may hold anything, and give zeros.
    padding: torch.Tensor
    token_ids: torch.Tensor | None = None


def unrouted(x: torch.Tensor, top_k: int) -> Batch:
    """Return a batch for the experts alone, whose routes have no values yet."""
    size = len(x), top_k
    return Batch(x, x.new_empty(size, dtype=torch.float32), x.new_empty(size, dtype=torch.int32))


def validate(weights: BlockWeights, batch: Tokens) -> None:
    """Raise UnsupportedError unless the kernels can read a call's tensors as they lie."""
    (router, experts, shared), x = weights, batch.x
    expect("x", x, (torch.bfloat16,), None, ("M", "H"))
    moe.validate(experts, unrouted(x, router.top_k), None, may_be_packed=True)
    if reason := weights.spec.why_unsupported():
        raise UnsupportedValueError(reason)
    spec, floats = router.spec, (torch.float32, x.dtype)
    scores, table = (experts.num_ids,), (spec.table_rows, router.top_k)
    for name, tensor, is_needed, dtypes, shape in (
        ("x", x, True, (x.dtype,), x.shape),
        ("padding", batch.padding, True, (torch.bool,), x.shape[:1]),
        ("token_ids", batch.token_ids, spec.needs_token_ids, _INDICES, x.shape[:1]),
        ("the router's weight", router.weight, True, (x.dtype,), (*scores, x.shape[1])),
        ("the router's bias", router.bias, spec.has_bias, floats, scores),
        ("the image bias", router.image_bias, spec.image_tokens, floats, scores),
        ("the hash table", router.table, spec.table_rows, _INDICES, table),
    ):
        if is_needed:
            expect(name, tensor, dtypes, x.device, shape)
            expect_contiguous(name, tensor)  # type: ignore[arg-type]
        elif tensor is not None:
            raise UnsupportedValueError(f"{name} is given; expected None for this router")
    if experts.weight_gate_up or (experts.global_experts and experts.expert_map is None):
        raise UnsupportedValueError("the MoE block needs plain routes, with ids of all ranks")
    h = x.new_empty(0, shared.w13.shape[1] // 2)
    for a, w, scale in ((x, shared.w13, shared.w13_scale), (h, shared.w2, shared.w2_scale)):
        linear.validate(LinearArgs(a, w[0], scale[0], shared.format), None, may_be_packed=True)
    expect("the shared w2", shared.w2, (shared.w13.dtype,), x.device, (1, x.shape[1], "I"))
