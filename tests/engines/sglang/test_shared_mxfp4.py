"""V4's experts as SGLang lays them out for FlashInfer on sm_12x, shared with our kernels."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from sm12x_plugin.core.formats import MXFP4
from sm12x_plugin.engines.sglang import compat, standalone
from sm12x_plugin.engines.sglang.standalone import forward
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from tests.layers import assert_rows_match, exact_case
from tests.support.linears import swizzled

SHAPE, CLAMP = MoeSpec(4, 2, 128, 128), Activation(limit=10.0)


def interleave(scales):
    return torch.stack([swizzled(scale) for scale in scales])


def in_rows(words):
    """Undo `interleave`, as FlashInfer's kernel does."""
    scales = words.view(torch.uint8)
    tiles = scales.reshape(len(scales), -1, scales.shape[2] // 4, 32, 4, 4)
    return tiles.transpose(2, 4).reshape(scales.shape)


@pytest.fixture(autouse=True)
def theirs(enabled, monkeypatch):
    """The batch sizes that reached FlashInfer's kernel, which plain torch stands in for."""
    import flashinfer
    from sglang.srt.layers.moe import utils
    from sglang.srt.layers.moe.moe_runner import flashinfer_cutlass as runner
    from sglang.srt.layers.quantization import fp8

    def experts(*, input, quant_scales, output, ep_rank, swiglu_limit, **call):
        sizes.append(len(input))
        values = (call[f"fc{n}_expert_weights"].view(torch.uint8) for n in (1, 2))
        layer = MoeWeights(*values, *map(in_rows, quant_scales[::2]), MXFP4, up_first=True)
        layer = dataclasses.replace(layer, activation=Activation(limit=swiglu_limit[0].item()))
        ids = call["token_selected_experts"] - ep_rank * len(layer.w2)
        output.copy_(reference_moe(layer, Batch(input, call["token_final_scales"], ids)))

    sizes, (_, activations) = [], runner._flashinfer_cutlass_fused_moe()
    monkeypatch.setattr(runner, "_flashinfer_cutlass_fused_moe", lambda: (experts, activations))
    monkeypatch.setattr(flashinfer, "block_scale_interleave", interleave)
    monkeypatch.setattr(flashinfer, "mxfp8_quantize", lambda x, **_: (x, None))
    for names in (vars(fp8), vars(compat)):
        chosen = utils.MoeRunnerBackend.FLASHINFER_MXFP4
        monkeypatch.setitem(names, "get_moe_runner_backend", lambda chosen=chosen: chosen)
    return sizes


def load(whole, **options):
    from tests.support import sglang_layers

    return sglang_layers.load(whole, "v4-flash", **options)


def first(batch, tokens):
    return batch._make(tensor[:tokens] for tensor in batch)


def test_flashinfer_keeps_its_layout_and_the_large_batches(theirs, log):
    whole, batch = exact_case(SHAPE, "mxfp4", 129, activation=CLAMP)
    layer, expected = load(whole, routed_scaling_factor=1.5), reference_moe(whole, batch)
    assert layer.should_fuse_routed_scaling_factor_in_topk
    forward(layer, first(batch, 2))
    theirs.clear()
    for tokens in (1, 6, 20, 129):
        assert_rows_match(forward(layer, first(batch, tokens)), expected[:tokens])
    assert theirs == [129]
    assert ["runs on the plugin's kernels at 1 to 128" in line for line in log()] == [True]


@pytest.mark.newest
@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tensor", "expert"])
def test_two_ranks_sum_to_the_whole_layer(expert_parallel, theirs):
    whole, batch = exact_case(SHAPE._replace(inner=256), "mxfp4", 3, activation=CLAMP)
    total = 0
    for rank in range(2):
        layer = load(whole, rank=rank, ranks=2, expert_parallel=expert_parallel)
        with standalone.as_rank(rank, 2, expert_parallel):
            forward(layer, batch)
            theirs.clear()
            total += forward(layer, batch)
        assert theirs == []
    assert_rows_match(total, reference_moe(whole, batch))


def test_flashinfer_keeps_a_layer_whose_scales_we_would_misread(theirs, log, monkeypatch):
    import flashinfer

    monkeypatch.setattr(flashinfer, "block_scale_interleave", torch.clone)
    monkeypatch.setitem(globals(), "in_rows", lambda words: words.view(torch.uint8))
    whole, batch = exact_case(SHAPE, "mxfp4", 3, activation=CLAMP)
    assert_rows_match(forward(load(whole), batch), reference_moe(whole, batch))
    assert theirs[-1] == 3 and "the two kernels' results differ" in log()[-1]


def test_a_runner_that_the_user_named_keeps_its_layers(theirs, log, monkeypatch):
    flags = SimpleNamespace(moe_runner_backend="flashinfer_mxfp4")
    monkeypatch.setitem(vars(compat), "get_server_args", lambda: flags)
    whole, batch = exact_case(SHAPE, "mxfp4", 3, activation=CLAMP)
    assert_rows_match(forward(load(whole), batch), reference_moe(whole, batch))
    assert theirs == [3] and "its runner was asked for" in log()[-1]
