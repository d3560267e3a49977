"""The block in plain torch: the definition that the kernels are checked against."""

import dataclasses

import torch
import torch.nn.functional as F

from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.plan import Plan
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe_block.args import BlockWeights, RouterWeights, Tokens


def reference_block(weights: BlockWeights, batch: Tokens, plan: Plan | None = None) -> torch.Tensor:
    """Return the block's output. `plan` is the routed experts'."""
    out = reference_moe(weights.experts, reference_routes(weights.router, batch), plan)
    shared = dataclasses.replace(weights.shared, format=weights.shared.format.unrounded)
    return out + reference_moe(shared, Batch(batch.x, None, -batch.padding[:, None].int()))


def reference_routes(router: RouterWeights, batch: Tokens) -> Batch:
    """Return the tokens with their experts and weights. Of equal experts, the first is chosen."""
    spec, (x, padding, token_ids) = router.spec, batch
    logits = (x.double() @ router.weight.double().T).float()
    logits = logits.bfloat16().float() if spec.rounds_logits else logits
    if spec.scoring == "sqrtsoftplus":
        scores = F.softplus(logits).sqrt()
    else:
        scores = logits.sigmoid() if spec.scoring == "sigmoid" else logits.softmax(1)

    merit, is_image = scores if router.bias is None else scores + router.bias, None
    if router.image_bias is not None and token_ids is not None:
        offset = token_ids[:, None] - spec.image_tokens.start
        is_image = (offset >= 0) & (offset < len(spec.image_tokens))
        merit = torch.where(is_image, scores + router.image_bias, merit)
    groups = merit.nan_to_num(-3e38).unflatten(1, (spec.groups, -1))
    worth = groups.topk(min(1 + spec.has_bias, groups.shape[2])).values.sum(2)
    worse = _falling(worth)[:, spec.top_groups :, None].expand(-1, -1, groups.shape[2])
    ids = _falling(groups.scatter(1, worse, -torch.inf).flatten(1))[:, : router.top_k]
    if router.table is not None and token_ids is not None:
        is_listed = (token_ids >= 0) & (token_ids < len(router.table))
        listed = router.table[token_ids * is_listed].long().where(is_listed[:, None], -1)
        ids = listed if is_image is None else ids.where(is_image, listed)
    ids = ids.where(~padding[:, None] & (ids >= 0) & (ids < scores.shape[1]), -1)

    weights = scores.gather(1, ids.clamp(min=0)).where(ids >= 0, 0)
    if spec.renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / total.where(total != 0, 1)
    return Batch(x, weights * spec.scale, ids.int())


def _falling(values: torch.Tensor) -> torch.Tensor:
    return values.argsort(dim=1, descending=True, stable=True)
