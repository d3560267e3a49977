"""DeepSeek-V4's hyper-connections as SGLang's model calls them."""

import pytest

from sm12x_plugin.autotune.bind import _Binding
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.ops.mhc.op import reference_mhc
from sm12x_plugin.ops.mhc.spec import MhcSpec
from tests.support.mhc import assert_results_match, case, in_vllms_terms

pytestmark = pytest.mark.usefixtures("enabled")


def test_v4s_model_reaches_our_kernels(monkeypatch, log):
    from sglang.srt.models.deepseek_v4 import get_mhc_ops

    # SGLang's own kernels need a card, so there is nothing to compare ours with.
    monkeypatch.setattr(_Binding, "_why_baseline_disagrees", lambda _: None)
    args, options = in_vllms_terms(*(call := case(MhcSpec(64), 3)))
    x, residual, post, comb, _ = reference_mhc(*call)
    actual = get_mhc_ops().mhc_fused_post_pre(*args, **options)
    assert_results_match(actual, (residual, post, comb, x))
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
