"""The hyper-connections on a card, beside vLLM's TileLang kernels."""

import pytest
from vllm.model_executor.kernels.mhc import tilelang

from sm12x_plugin.engines.vllm import server
from sm12x_plugin.engines.vllm.ops import mhc
from sm12x_plugin.ops.mhc.op import Constants
from sm12x_plugin.ops.mhc.spec import MhcSpec
from tests.support.mhc import assert_results_match, case, in_vllms_terms
from tests.support.vllm_layers import config_of_at_most


@pytest.mark.parametrize("spec", [MhcSpec(4096), MhcSpec(5120, delayed=True)], ids=str)
def test_they_race_and_agree(spec, enabled, raced, monkeypatch):
    limits = config_of_at_most(8192)
    monkeypatch.setattr(server, "last_config", lambda: limits)
    stock = getattr(tilelang, f"mhc_fused_post_pre{'_delayed' * spec.delayed}_tilelang")
    for tokens in (1, 3, 16, 2049):
        args, options = in_vllms_terms(*case(spec, tokens, Constants()))
        ours, theirs = mhc.post_pre(stock, *args, **options), stock(*args, **options)
        # vLLM projects the streams before it rounds them.
        assert_results_match(ours, theirs, mixes=2**-7)
    assert {1, 128, 4096} < set(raced().tokens)
