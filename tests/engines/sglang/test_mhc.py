"""DeepSeek-V4's hyper-connections as SGLang's model calls them."""

from types import SimpleNamespace

import pytest

from sm12x_plugin.autotune.bind import _Binding
from sm12x_plugin.doctor.dry_run.start import Start
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import ENGINE
from sm12x_plugin.ops.attention.spec import AttentionSpec
from sm12x_plugin.ops.mhc.op import reference_mhc
from sm12x_plugin.ops.mhc.spec import MHC_STREAMS, MhcSpec
from tests.support.mhc import CONSTANTS, assert_results_match, case, in_vllms_terms

pytestmark = pytest.mark.usefixtures("enabled")


def test_v4s_model_reaches_our_kernels(monkeypatch, log):
    from sglang.srt.models.deepseek_common.amd import deepseek_v4_fused_mhc as between_sublayers

    # SGLang's own kernels need a card, so there is nothing to compare ours with.
    monkeypatch.setattr(_Binding, "_why_baseline_disagrees", lambda _: None)
    # SGLang has one epsilon for the input's mix and for Sinkhorn's steps.
    constants = CONSTANTS._replace(sinkhorn_eps=CONSTANTS.pre_eps)
    weights, batch = case(MhcSpec(64), 3, constants)
    *actual, is_normalized = between_sublayers.apply_mhc_post_pre_boundary(
        layer_input=batch.x,
        residual=batch.residual,
        post=batch.post[..., 0],
        comb=batch.comb,
        hc_fn=weights.projection,
        hc_scale=weights.scale,
        hc_base=weights.bias,
        hc_mult=MHC_STREAMS,
        rms_eps=constants.rms_eps,
        hc_eps=constants.pre_eps,
        hc_post_mult=constants.post_gain,
        sinkhorn_iters=constants.iterations,
        norm_weight=weights.norm,
        norm_eps=constants.norm_eps,
        fn_transpose=False,
    )
    x, residual, post, comb, _ = reference_mhc(weights, batch)
    assert is_normalized
    assert_results_match(actual, (residual, x, post[..., 0], comb))
    assert ["mHC (H=64) runs on the plugin's" in line for line in log()] == [True]


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("is_symmetric_memory_enabled", "symmetric memory"),
        ("is_batch_invariant_mode_enabled", "deterministic inference"),
    ],
)
def test_sglang_keeps_them_under_settings_that_we_do_not_honour(setting, reason, monkeypatch, log):
    from sm12x_plugin.engines.sglang.ops.mhc import post_pre

    monkeypatch.setitem(vars(compat), setting, lambda: True)
    args, options = in_vllms_terms(*case(MhcSpec(64), 1))
    assert post_pre(lambda *_, **__: "its own", *args, **options) == "its own"
    assert reason in log()[-1]


@pytest.mark.parametrize("spec", [MhcSpec(5120, delayed=True), AttentionSpec(4096, 1024, 32, 4)])
def test_doctor_claims_no_op_that_sglang_never_hands_over(spec, monkeypatch):
    monkeypatch.setenv("SM12X_OPS", spec.op)
    kernel, why = Start._decide_function(SimpleNamespace(engine=ENGINE), spec)
    assert (kernel, why) == ("SGLang's own", "the plugin has no hook for it in this SGLang")
