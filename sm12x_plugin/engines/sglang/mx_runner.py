"""Moves MX experts from SGLang's default runner to the Triton one, which our kernels are behind."""

import logging

from sm12x_plugin.checkpoint.formats import MX_FORMATS
from sm12x_plugin.common.capability import Capability
from sm12x_plugin.engines.sglang.gates import MOE_RUNNERS, launch_shape_refusal
from sm12x_plugin.engines.sglang.launcher import Launch
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.policy import ops


def if_native(runner: str, *cards: Capability) -> str | None:
    """FlashInfer's MXFP4 runner is weight-only on Hopper."""
    return runner if all(major >= 10 for major, _ in cards) else None


def choose_mx_runner(launch: Launch) -> None:
    """A runner that was asked for stays."""
    runner, experts = launch.resolved.moe_runner_backend, launch.model.experts
    is_default = launch.raw.moe_runner_backend == "auto" and runner in MOE_RUNNERS
    if not (is_default and experts and experts.scheme.format in MX_FORMATS):
        return
    native = None if launch_shape_refusal(launch) else if_native(runner, *launch.cards)
    if problem := launch.mx_problem() or ops.native_mx_problem(native, launch.options):
        log_once(logging.INFO, f"SGLang's own kernel runs the MX experts: {problem}")
    else:
        launch.declare(moe_runner_backend="triton")
        log_once(logging.INFO, f"the plugin's kernels run the MX experts, in place of {runner}")
