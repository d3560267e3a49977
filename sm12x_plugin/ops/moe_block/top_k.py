"""Picks a token's experts from its router logits, as DeepSeek's routers do."""

from typing import NamedTuple

import triton
import triton.language as tl

# Ranks below any score: first one that is not a number, and then an expert that is out.
_LAST, _OUT = tl.constexpr(-3e38), tl.constexpr(-float("inf"))


class Router(NamedTuple):
    """A router's tensors and settings, as one argument of a kernel. See `RouterSpec`."""

    logits: tl.tensor
    bias: tl.tensor
    image_bias: tl.tensor
    table: tl.tensor
    EXPERTS: tl.constexpr
    SCORING: tl.constexpr
    RENORMALIZE: tl.constexpr
    SCALE: tl.constexpr
    GROUPS: tl.constexpr
    TOP_GROUPS: tl.constexpr
    TABLE_ROWS: tl.constexpr
    FIRST_IMAGE_TOKEN: tl.constexpr
    IMAGE_TOKENS: tl.constexpr
    BLOCK_GROUPS: tl.constexpr
    BLOCK_MEMBERS: tl.constexpr


@triton.jit
def _scores(logits: tl.tensor, inside: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "sigmoid":
        return tl.sigmoid(logits)
    elif SCORING == "sqrtsoftplus":
        return tl.sqrt(tl.where(logits > 20.0, logits, tl.log(1.0 + tl.exp(logits))))
    else:
        tl.static_assert(SCORING == "softmax")
        powers = tl.where(inside, tl.exp(logits - tl.max(tl.where(inside, logits, _OUT))), 0.0)
        return powers / tl.sum(powers)


@triton.jit
def _in_best_groups(merit: tl.tensor, router: Router) -> tl.tensor:
    """Keep the best groups' experts. A group counts by its best two with a bias, else its best."""
    merit = tl.reshape(merit, (router.BLOCK_GROUPS, router.BLOCK_MEMBERS))
    worth, best = tl.max(merit, axis=1, return_indices=True)
    if router.bias is not None:
        is_best = tl.arange(0, router.BLOCK_MEMBERS)[None, :] == best[:, None]
        worth += tl.max(tl.where(is_best, _OUT, merit), axis=1)
    group = tl.arange(0, router.BLOCK_GROUPS)
    is_tied = (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
    ahead = tl.sum(((worth[None, :] > worth[:, None]) | is_tied).to(tl.int32), axis=1)
    return tl.ravel(tl.where(ahead[:, None] < router.TOP_GROUPS, merit, _OUT))


@triton.jit
def _best(merit: tl.tensor, TOP_K: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """Return the places of the greatest merits in falling order. The first of equals wins."""
    slot, place = tl.arange(0, SLOTS), tl.arange(0, merit.shape[0])
    found = tl.zeros((SLOTS,), tl.int32)
    for turn in tl.static_range(TOP_K):
        best = tl.argmax(merit, axis=0, tie_break_left=True)
        found, merit = tl.where(slot == turn, best, found), tl.where(place == best, _OUT, merit)
    return found


@triton.jit
def choose_experts(
    router: Router,
    token: tl.tensor,
    token_ids: tl.tensor,
    padding: tl.tensor,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return a token's SLOTS ids and weights. Ids past TOP_K, and those of padding, are -1."""
    MEMBERS: tl.constexpr = router.EXPERTS // router.GROUPS
    place = tl.arange(0, router.BLOCK_GROUPS * router.BLOCK_MEMBERS)
    group, member = place // router.BLOCK_MEMBERS, place % router.BLOCK_MEMBERS
    expert, inside = group * MEMBERS + member, (group < router.GROUPS) & (member < MEMBERS)
    slot = tl.arange(0, SLOTS)
    live = (slot < TOP_K) & (tl.load(padding + token) == 0)
    logits = tl.load(router.logits + token * router.EXPERTS + expert, mask=inside, other=0.0)
    scores = _scores(logits.to(tl.float32), inside, router.SCORING)

    bias = 0.0
    if router.bias is not None:
        bias = tl.load(router.bias + expert, mask=inside, other=0.0).to(tl.float32)
    if token_ids is not None:
        token_id = tl.load(token_ids + token).to(tl.int64)
    if router.image_bias is not None:
        first: tl.constexpr = router.FIRST_IMAGE_TOKEN
        is_image = (token_id >= first) & (token_id < first + router.IMAGE_TOKENS)
        bias = tl.where(is_image, tl.load(router.image_bias + expert, mask=inside), bias)
    if router.table is None or router.image_bias is not None:
        merit = scores + bias
        merit = tl.where(inside, tl.where(merit > _LAST, merit, _LAST), _OUT)
        if router.GROUPS > router.TOP_GROUPS:
            merit = _in_best_groups(merit, router)
        best = _best(merit, TOP_K, SLOTS)
        ids = best // router.BLOCK_MEMBERS * MEMBERS + best % router.BLOCK_MEMBERS
    if router.table is not None:
        is_listed = live & (token_id >= 0) & (token_id < router.TABLE_ROWS)
        listed = tl.load(router.table + token_id * TOP_K + slot, mask=is_listed, other=-1)
        listed = tl.where(listed < router.EXPERTS, listed, -1).to(tl.int32)
        ids = listed if router.image_bias is None else tl.where(is_image, ids, listed)
    ids = tl.where(live, ids, -1)

    is_chosen = inside[None, :] & (expert[None, :] == ids[:, None])
    weights = tl.sum(tl.where(is_chosen, scores[None, :], 0.0), axis=1)
    if router.RENORMALIZE:
        total = tl.sum(weights)
        weights /= tl.where(total == 0, 1.0, total)
    return ids, weights * router.SCALE
