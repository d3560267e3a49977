"""DeepSeek-V4's hyper-connections as its model calls them, against vLLM's own in plain torch."""

import pytest
import torch
from vllm.model_executor.kernels.mhc.torch import (
    mhc_post_torch,
    mhc_pre_delayed_torch,
    mhc_pre_torch,
)

from sm12x_plugin.autotune import timing
from sm12x_plugin.autotune.bind import _Binding
from sm12x_plugin.autotune.server import Serving
from sm12x_plugin.engines.vllm.ops import mhc
from sm12x_plugin.engines.vllm.ops.mhc import post_pre
from sm12x_plugin.ops.mhc.op import MhcOp
from sm12x_plugin.ops.mhc.spec import MhcSpec
from tests.measuring import fake_race
from tests.support.mhc import assert_results_match, case, in_vllms_terms

V4, V41 = MhcSpec(64), MhcSpec(64, delayed=True)


pytestmark = pytest.mark.usefixtures("enabled", "cache")


@pytest.fixture
def stock():
    def stock(x, residual, post, comb, *rest, norm_weight, norm_eps, **options):
        stock.sizes.append(len(x))
        residual = mhc_post_torch(x, residual, post, comb)
        if "pre_mix" in options:
            *mixes, x, pre = mhc_pre_delayed_torch(residual, *rest, options["pre_mix"])
            mean = (residual.float().sum(1) / 4).to(x.dtype)
            more = pre, mean if options.get("capture_aux") else x[:0]
        else:
            (*mixes, x), more = mhc_pre_torch(residual, *rest), ()
        return residual, *mixes, torch.rms_norm(x, x.shape[1:], norm_weight, norm_eps), *more

    stock.sizes = []
    return stock


@pytest.fixture
def without_tilelang(monkeypatch):
    """vLLM's own kernels need a card, so there is nothing to compare ours with."""
    monkeypatch.setattr(_Binding, "_why_baseline_disagrees", lambda _: None)


def test_v4s_model_reaches_our_kernels(stock, without_tilelang, log):
    from vllm.models.deepseek_v4.nvidia import model

    args, options = in_vllms_terms(*case(V4, 3))
    names = [name for name in vars(model) if name.startswith("mhc_fused_post_pre")]
    for name in names:
        actual = getattr(model, name)(*args, n_splits=1, tile_n=1, **options)
        assert_results_match(actual, stock(*args, **options))
    assert names and ["mHC (H=64) runs on the plugin's" in line for line in log()] == [True]


@pytest.mark.parametrize("for_a_draft", [False, True])
def test_so_does_v41s(stock, without_tilelang, for_a_draft):
    from vllm.models.deepseek_v41.nvidia.ops.mhc import mhc_shifted_post_pre

    args, options = in_vllms_terms(*case(V41, 3))
    options["capture_aux"] = for_a_draft
    assert_results_match(mhc_shifted_post_pre(*args, **options), stock(*args, **options))


@pytest.mark.parametrize("spec", [V4, V41], ids=str)
def test_each_size_goes_to_the_faster(stock, monkeypatch, spec):
    fake_race(monkeypatch).theirs = lambda tokens: 20.0 if tokens == 2 else 5.0
    for tokens in (4, 2, 1):
        args, options = in_vllms_terms(*case(spec, tokens))
        post_pre(stock, *args, **options)
    assert stock.sizes[-2:] == [4, 1] and mhc.SERVER.agreed().timings[0].tokens == [1, 2, 4]


@pytest.mark.parametrize(("their_time", "is_ours"), [(20.0, True), (5.0, False)])
def test_the_largest_raced_batch_speaks_for_all_prefills(stock, monkeypatch, their_time, is_ours):
    monkeypatch.setattr(MhcOp, "most_tokens_to_try", 130)
    monkeypatch.setattr(mhc.SERVER, "serving", lambda: Serving(largest=65536))
    monkeypatch.setattr(timing, "race_sizes", lambda largest: [1, largest])
    fake_race(monkeypatch).theirs = lambda tokens: their_time if tokens > 128 else 20.0
    args, options = in_vllms_terms(*case(V4, 131))
    post_pre(stock, *args, **options)
    assert mhc.SERVER.agreed().timings[0].tokens == [1, 130]
    assert (131 not in stock.sizes) is is_ours


def test_a_prefill_overwrites_the_streams_only_where_vllm_would(
    stock, without_tilelang, monkeypatch
):
    from vllm.models.deepseek_v4.nvidia import model

    monkeypatch.setenv("SM12X_PREFER", "mhc")
    for name in (name for name in vars(model) if name.startswith("mhc_fused_post_pre")):
        weights, batch = case(V4, 129)
        args, options = in_vllms_terms(weights, batch)
        expected, before = stock(*args, **options), batch.residual.clone()
        actual = getattr(model, name)(*args, **options)
        assert_results_match(actual, expected)
        assert torch.equal(batch.residual, actual[0] if "reuse" in name else before)


@pytest.mark.parametrize(
    ("spec", "tokens", "change", "reason"),
    [
        (V4, 129, {}, "at 1 to 128 tokens"),
        (MhcSpec(96), 1, {}, "the hidden size is 96"),
        (V4, 1, dict(norm_weight=None), "needs norm_weight"),
        (V4, 1, dict(norm_weight=torch.ones(64)), "norm has dtype torch.float32"),
        (V41, 1, dict(pre_mix=None), "needs pre_mix"),
        (V4, 1, dict(newer=0), "the parameter newer"),
    ],
)
def test_vllm_keeps_what_we_do_not_compute(spec, tokens, change, reason, without_tilelang, log):
    args, options = in_vllms_terms(*case(spec, tokens))
    assert post_pre(lambda *_, **given: given.keys(), *args, **options | change) >= change.keys()
    assert reason in log()[-1]


@pytest.mark.parametrize("setting", ["SM12X_OPS=moe,linear", "VLLM_BATCH_INVARIANT=1"])
def test_and_all_if_the_user_asks(stock, monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))
    args, options = in_vllms_terms(*case(V4, 1))
    post_pre(stock, *args, **options)
    assert stock.sizes == [1]


@pytest.mark.parametrize("races", [False, True])
def test_vllm_keeps_hyper_connections_that_it_computes_otherwise(races, stock, monkeypatch, log):
    def negating(*args, **options):
        residual, *rest = stock(*args, **options)
        return -residual, *rest

    if races:
        fake_race(monkeypatch)
    args, options = in_vllms_terms(*case(V4, 2))
    assert torch.equal(post_pre(negating, *args, **options)[0], negating(*args, **options)[0])
    assert ["the two kernels' results differ" in line for line in log()] == [True]
