import pytest

from sm12x_plugin.core.formats import FP8_BLOCKS, FP8_CHANNEL, FP8_TENSOR, MXFP4
from sm12x_plugin.ops.moe.spec import MAX_ROUTES, MoeSpec
from sm12x_plugin.runtime.device import describe
from tests.support.plans import plan_for, reachable_plans

RTX_PRO_6000 = describe((12, 0), 188, "3.8.0")
DEEPSEEK = MoeSpec(256, 8, 7168, 256, FP8_BLOCKS[128, 128])
V4_FLASH = MoeSpec(256, 6, 4096, 1024, MXFP4)


@pytest.mark.parametrize(
    ("tokens", "name"),
    [
        (2, "decode-early"),
        (3, "decode"),
        (8, "decode"),
        (9, "grouped-8"),
        (16, "grouped-8"),
        (17, "prefill-16"),
        (1024, "prefill-64"),
        (8192, "prefill-128"),
    ],
)
def test_paths_for_deepseek(tokens, name):
    assert str(plan_for(DEEPSEEK, tokens, RTX_PRO_6000)) == f"{name}/scaled-mma"


@pytest.mark.parametrize(
    "shape",
    [
        DEEPSEEK,
        MoeSpec(1, 1, 1, 1, FP8_CHANNEL),
        MoeSpec(2, 64, 640, 80, FP8_TENSOR),
        MoeSpec(32, 8, 2816, 704, FP8_CHANNEL, 256),
    ],
)
def test_reachable_plans_are_exactly_those_that_some_batch_gets(shape):
    sizes = [*range(1, 4000), MAX_ROUTES // shape.top_k]
    chosen = dict.fromkeys(plan_for(shape, tokens, RTX_PRO_6000) for tokens in sizes)
    assert list(chosen) == reachable_plans(shape, RTX_PRO_6000)


def test_expert_parallel_ranks_count_routes_against_all_experts():
    rank = DEEPSEEK._replace(experts=32, global_experts=256)
    paths = [str(plan_for(rank, tokens, RTX_PRO_6000)) for tokens in (1, 2, 384, 385)]
    assert paths == [
        f"{p}/scaled-mma" for p in ("decode-early", "grouped-8", "prefill-16", "prefill-64")
    ]


def test_only_the_smallest_batches_thin_the_gate_up_tile_to_fill_the_card():
    assert [plan_for(DEEPSEEK, tokens, RTX_PRO_6000).gate_up.n for tokens in (1, 3)] == [8, 16]
    assert plan_for(MoeSpec(16, 1, 5120, 1024, FP8_CHANNEL), 1, RTX_PRO_6000).gate_up.n == 8


@pytest.mark.parametrize("tokens", [4, 6, 8, 16])
def test_a_drafted_request_multiplies_each_of_v4s_experts_once(tokens):
    assert plan_for(V4_FLASH, tokens, RTX_PRO_6000).grouped


def test_mx_plans_and_what_stands_in_for_them():
    plans = reachable_plans(V4_FLASH, RTX_PRO_6000)
    assert {str(plan): str(plan.fallback()) for plan in plans} == {
        **{name: name for name in ("decode/16-bit", "grouped-8/16-bit")},
        **{f"prefill-{rows}/scaled-mma": f"prefill-{min(rows, 64)}" for rows in (16, 64, 128)},
    }


def test_few_experts_get_short_sweeps_to_fill_the_card():
    assert plan_for(DEEPSEEK, 8192, RTX_PRO_6000).down.sweep == 16
    assert plan_for(MoeSpec(8, 2, 4096, 1024, FP8_CHANNEL), 8192, RTX_PRO_6000).down.sweep == 1
