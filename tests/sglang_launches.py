"""Takes real SGLang through its start-up, as far as it goes without a card."""

import contextlib
import logging.handlers
import os
from typing import NamedTuple
from unittest import mock

from tests.engines.processes import or_error

WO_A = "SGLANG_OPT_FP8_WO_A_GEMM"
_until_exit = contextlib.ExitStack()


class Launch(NamedTuple):
    folder: object
    flags: str = "--plugin sm12x"
    environment: tuple = ()


class Outcome(NamedTuple):
    error: str | None
    arguments: dict
    variables: dict
    wo_a: bool
    log: list


def resolve(folder, *flags):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    server_args = prepare_server_args(["--model-path", str(folder), *flags])
    server_args.resolve_once()
    return server_args


def launch_each(launches):
    """An Outcome for each Launch, by the same keys."""
    from sglang.srt.environ import envs

    from sm12x_plugin.engines.sglang.log import log_once

    outcomes, logger = {}, logging.getLogger("sglang.sm12x_plugin")
    logger.setLevel(logging.INFO)
    logger.addHandler(lines := logging.handlers.BufferingHandler(1000))
    for name, launch in launches.items():
        log_once.cache_clear()
        lines.flush()
        getattr(envs, WO_A).clear()
        with mock.patch.dict(os.environ, launch.environment):
            result = or_error(resolve, launch.folder, *launch.flags.split())
            failed = isinstance(result, str)
            resolved = {} if failed else result.resolved_dict()
            outcomes[name] = Outcome(
                result if failed else None,
                {key: repr(value) for key, value in resolved.items() if key != "random_seed"},
                {key: value for key, value in os.environ.items() if key.startswith("SGLANG_")},
                getattr(envs, WO_A).get(),
                [record.getMessage() for record in lines.buffer],
            )
    return outcomes


def become_scheduler(folder, *flags):
    """Needs no fake: the GPU tests use it too."""
    # A scheduler has imported the layers by the time that it loads plugins.
    import sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe
    import sglang.srt.layers.quantization  # noqa: F401
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization import fp4_utils, fp8_utils
    from sglang.srt.runtime_context import get_parallel, publish

    with mock.patch.dict(os.environ):
        publish(resolve(folder, *flags), role="test")
    # One rank has no group. SGLang's kernel asks for it, for symmetric memory that is off.
    _until_exit.enter_context(get_parallel().override(tp_group=None))
    initialize_moe_config()
    fp8_utils.initialize_fp8_gemm_config()
    fp4_utils.initialize_fp4_gemm_config()
