"""`sm12x bench` and `sm12x tune` with the card's own clock, beside any engine that is installed."""

import json

from tests.gpu.command import sm12x
from tests.measuring import small_model


def test_a_tuned_model_is_no_slower_and_no_kernel_beats_the_floor(cache, tmp_path):
    model = small_model(tmp_path, hidden_size=2048, moe_intermediate_size=512, n_routed_experts=64)

    def bench():
        flags = ["--json", "--tokens", "1", "64", "--routing", "uniform", "--peers", "triton"]
        return json.loads(sm12x("bench", model, *flags))["layers"]

    before, _, after = bench(), sm12x("tune", model), bench()
    for untuned, tuned in zip(before, after, strict=True):
        assert tuned["tuned"] and not untuned["tuned"]
        times = (table["kernels"][0]["microseconds"] for table in (untuned, tuned))
        for old, new, least in zip(*times, tuned["floor"], strict=True):
            assert least < new < 1.1 * old
