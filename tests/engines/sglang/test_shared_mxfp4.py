"""V4's experts as SGLang lays them out for FlashInfer on sm_12x, shared with our kernels."""

from types import SimpleNamespace

import pytest
import torch

from sm12x_plugin.engines.sglang import compat, standalone
from sm12x_plugin.engines.sglang.standalone import forward
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from tests.layers import assert_rows_match, exact_case
from tests.support import flashinfer_mxfp4

pytestmark = pytest.mark.usefixtures("flashinfer_experts")

SHAPE, CLAMP = MoeSpec(4, 2, 128, 128), Activation(limit=10.0)


def load(whole, **options):
    from tests.support import sglang_layers

    return sglang_layers.load(whole, "v4-flash", **options)


def first(batch, tokens):
    return batch._make(tensor[:tokens] for tensor in batch)


def test_flashinfer_keeps_its_layout_and_the_large_batches(flashinfer_experts, log):
    whole, batch = exact_case(SHAPE, "mxfp4", 129, activation=CLAMP)
    layer, expected = load(whole, routed_scaling_factor=1.5), reference_moe(whole, batch)
    assert layer.should_fuse_routed_scaling_factor_in_topk
    forward(layer, first(batch, 2))
    flashinfer_experts.clear()
    for tokens in (1, 6, 20, 129):
        assert_rows_match(forward(layer, first(batch, tokens)), expected[:tokens])
    assert flashinfer_experts == [129]
    assert ["runs on the plugin's kernels at 1 to 128" in line for line in log()] == [True]


@pytest.mark.newest
@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tensor", "expert"])
def test_two_ranks_sum_to_the_whole_layer(expert_parallel, flashinfer_experts):
    whole, batch = exact_case(SHAPE._replace(inner=256), "mxfp4", 3, activation=CLAMP)
    total = 0
    for rank in range(2):
        layer = load(whole, rank=rank, ranks=2, expert_parallel=expert_parallel)
        with standalone.as_rank(rank, 2, expert_parallel):
            forward(layer, batch)
            flashinfer_experts.clear()
            total += forward(layer, batch)
        assert flashinfer_experts == []
    assert_rows_match(total, reference_moe(whole, batch))


def test_it_keeps_a_layer_whose_scales_we_would_misread(flashinfer_experts, log, monkeypatch):
    import flashinfer

    monkeypatch.setattr(flashinfer, "block_scale_interleave", torch.clone)
    monkeypatch.setattr(flashinfer_mxfp4, "in_rows", lambda words: words.view(torch.uint8))
    whole, batch = exact_case(SHAPE, "mxfp4", 3, activation=CLAMP)
    assert_rows_match(forward(load(whole), batch), reference_moe(whole, batch))
    assert flashinfer_experts[-1] == 3 and "the two kernels' results differ" in log()[-1]


def test_a_runner_that_the_user_named_keeps_its_layers(flashinfer_experts, log, monkeypatch):
    flags = SimpleNamespace(moe_runner_backend="flashinfer_mxfp4")
    monkeypatch.setitem(vars(compat), "get_server_args", lambda: flags)
    whole, batch = exact_case(SHAPE, "mxfp4", 3, activation=CLAMP)
    assert_rows_match(forward(load(whole), batch), reference_moe(whole, batch))
    assert flashinfer_experts == [3] and "its runner was asked for" in log()[-1]
