"""One linear layer's call from either engine, under the start-up check."""

import logging

import torch

from sm12x_plugin.common.errors import UnsupportedError
from sm12x_plugin.engines.trust import Trust
from sm12x_plugin.linear.call import Call
from sm12x_plugin.linear.execute import execute
from sm12x_plugin.linear.validate import validate
from sm12x_plugin.policy.ops import MOST_TOKENS_BEFORE_HANDOVER
from sm12x_plugin.policy.rivals import Rival


def try_linear(
    trust: Trust, call: Call, dtype: torch.dtype, rival: Rival | None
) -> torch.Tensor | None:
    """The layer's output, or None if the engine's own kernel is to compute it.

    `rival` is that kernel. A native one gets the large batches, and those outside a CUDA graph:
    there a launch from Python costs more than our kernel saves. One that was measured faster
    gets them all. That is decided here, inside the op, so no compiled graph depends on it.
    """
    hands_over = rival is not None and rival.is_native
    x, weight = call.x, call.weight
    if hands_over and x.numel() > MOST_TOKENS_BEFORE_HANDOVER * weight.shape[-1]:
        return None
    # Engines run a batch once before they capture it, and that is when it can be checked.
    only_check = hands_over and x.is_cuda and not torch.cuda.is_current_stream_capturing()
    layer = weight.shape, x.dtype, call.bias is None
    if only_check and layer in trust.layers_seen:
        return None

    try:
        validate(call, None, may_be_packed=True)
    except UnsupportedError as error:
        trust.log(logging.WARNING, f"{trust.theirs} runs this block-FP8 linear layer: {error}")
        return None
    out = call.new_output(dtype)
    if out.numel() == 0:
        return out
    call = call.as_grouped()
    if rival and trust.leaves_to(rival, lambda: call.shape.name, x.device):
        trust.layers_seen.add(layer)
        return None
    rows = out.view(*call.x.shape[:2], -1)
    plan = trust.linear_plan(call, rows, MOST_TOKENS_BEFORE_HANDOVER if hands_over else None)
    trust.layers_seen.add(layer)
    if plan is None or only_check:
        return None
    execute(call, rows, plan)
    return out
