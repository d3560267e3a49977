"""The block's choice of experts and their weights, against the router in plain torch."""

import pytest
import torch

from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.moe_block.reference import reference_routes
from sm12x_plugin.ops.moe_block.spec import RouterSpec
from tests.layers import DEVICE, plans_on_either_mma
from tests.support.blocks import (
    HASH_ROUTER,
    V3_ROUTER,
    V4_ROUTER,
    block_of,
    exact_block,
    run_poisoned,
)

IMAGES = range(40, 45)
# The experts, top-k and router.
ROUTERS = {
    "v3": (256, 8, RouterSpec(scale=2.5, groups=8, top_groups=4)),
    "v3 with rounded logits": (16, 2, V3_ROUTER._replace(rounds_logits=True)),
    "v2": (160, 6, RouterSpec("softmax", False, 16.0, False, groups=8, top_groups=3)),
    "groups of 43": (129, 9, RouterSpec(groups=3, top_groups=2)),
    "v4": (288, 10, V4_ROUTER),
    "one of 512": (512, 1, V4_ROUTER),
    "all of three": (3, 3, V4_ROUTER),
    "hash": (12, 6, HASH_ROUTER),
    "v4.1": (384, 6, V4_ROUTER._replace(image_tokens=IMAGES)),
    "hash with images": (12, 3, V4_ROUTER._replace(table_rows=64, image_tokens=IMAGES)),
}


def case(experts, top_k, router, tokens=3):
    """Only two experts are on this rank, which keeps the interpreter quick."""
    spec = block_of(MoeSpec(2, top_k, 128, 32, global_experts=experts), router)
    return exact_block(spec, tokens)


def routes_of(weights, batch, which=0):
    _, scratch = run_poisoned(weights, batch, plans_on_either_mma(weights.spec)[which])
    return scratch.weights, scratch.ids


@pytest.mark.parametrize("name", ROUTERS)
def test_it_picks_the_references_experts(name):
    weights, batch = case(*ROUTERS[name])
    if weights.router.spec.image_tokens:
        batch.token_ids.copy_(torch.tensor([IMAGES.start - 1, IMAGES[-1], IMAGES.stop]))
    _, factors, ids = reference_routes(weights.router, batch)
    assert (ids >= 0).all()
    for which in (0, -1):
        actual = routes_of(weights, batch, which)
        assert torch.equal(actual[1], ids)
        torch.testing.assert_close(actual[0], factors, rtol=1e-4, atol=0)


def test_the_bias_chooses_experts_and_does_not_weigh_them():
    weights, batch = case(8, 2, RouterSpec(scale=2.5), tokens=1)
    weights.router.weight.zero_()
    weights.router.bias.copy_(torch.tensor([0, 0, 0, 5, 0, 0, 9, 0]))
    factors, ids = routes_of(weights, batch)
    assert (ids.tolist(), factors.tolist()) == ([[6, 3]], [[1.25, 1.25]])


def test_a_group_counts_by_its_best_two():
    weights, batch = case(8, 2, RouterSpec(groups=4, top_groups=1), tokens=1)
    weights.router.weight.zero_()
    weights.router.bias.copy_(torch.tensor([9, 0, 5, 6, 0, 0, 1, 1]))
    assert routes_of(weights, batch)[1].tolist() == [[3, 2]]


@pytest.mark.parametrize("router", [V3_ROUTER, V4_ROUTER], ids=["groups", "plain"])
@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_ties_and_nan_give_the_first_experts(router, value):
    weights, batch = case(12, 3, router, tokens=1)
    weights.router.bias.zero_()
    batch.x.fill_(value)
    assert routes_of(weights, batch)[1].tolist() == [[0, 1, 2]]


def test_a_token_id_outside_the_hash_table_has_no_routed_experts():
    weights, batch = case(12, 2, HASH_ROUTER)
    ids = torch.tensor([-1, 63, 2**32 + 1], device=DEVICE)
    factors, ids = routes_of(weights, batch._replace(token_ids=ids))
    assert ids.tolist() == [[-1, -1], weights.router.table[63].tolist(), [-1, -1]]
    assert not factors[[0, 2]].any()
