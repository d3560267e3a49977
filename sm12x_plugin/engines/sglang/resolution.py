"""The gates and switches that act while SGLang resolves its arguments."""

from sm12x_plugin.engines.feature import Feature
from sm12x_plugin.engines.sglang import compat, config, gates
from sm12x_plugin.engines.sglang.launcher import (
    ENVIRONMENT,
    FORMAT_DEFAULTS,
    MODEL_DEFAULTS,
    at_step,
)
from sm12x_plugin.engines.sglang.mx_runner import choose_mx_runner

GATES = Feature(
    compat.ENGINE,
    "the gates on GEMM and MoE backends",
    (
        # At once, because the steps that follow size memory and graphs by the runner.
        at_step(
            MODEL_DEFAULTS,
            "FP4 GEMM and MoE backends are not checked against the card",
            gates.check_fp4_gemm,
            gates.check_moe_runners,
            choose_mx_runner,
        ),
        at_step(
            FORMAT_DEFAULTS,
            "some experts fail on all but sm_10x, and only once their weights have loaded",
            gates.check_moe_runners,
            gates.check_mxfp8_experts,
            choose_mx_runner,
            gates.check_expert_shapes,
        ),
    ),
    needs=tuple(compat.LAUNCHER),
)
SWITCHES = Feature(
    compat.ENGINE,
    "the switch for FP8 wo_a",
    (
        at_step(
            MODEL_DEFAULTS,
            "your own settings are told from SGLang's overrides",
            before=config.note_explicit_settings,
        ),
        at_step(
            ENVIRONMENT,
            "DeepSeek-V4's FP8 wo_a is off on sm_12x, even where the build can run it",
            config.apply_switches,
        ),
    ),
    needs=(*compat.LAUNCHER, *compat.SWITCHES),
)
