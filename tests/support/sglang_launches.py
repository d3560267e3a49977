"""Takes real SGLang through its start-up, as far as it goes without a card."""

import logging.handlers
import os
from typing import NamedTuple
from unittest import mock

from sm12x_plugin.engines.sglang import standalone
from tests.engines.processes import or_error

WO_A = "SGLANG_OPT_FP8_WO_A_GEMM"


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
    jobs: str | None


def launch_each(launches):
    """An Outcome for each Launch, by the same keys."""
    from sglang.srt.environ import envs

    from sm12x_plugin.engines.sglang.compat import log_once

    outcomes, logger = {}, logging.getLogger("sglang.sm12x_plugin")
    logger.setLevel(logging.INFO)
    logger.addHandler(lines := logging.handlers.BufferingHandler(1000))
    for name, launch in launches.items():
        log_once.cache_clear()
        lines.flush()
        getattr(envs, WO_A).clear()
        with mock.patch.dict(os.environ, launch.environment):
            result = or_error(standalone.resolve, launch.folder, *launch.flags.split())
            failed = isinstance(result, str)
            resolved = {} if failed else result.resolved_dict()
            outcomes[name] = Outcome(
                result if failed else None,
                {key: repr(value) for key, value in resolved.items() if key != "random_seed"},
                {key: value for key, value in os.environ.items() if key.startswith("SGLANG_")},
                getattr(envs, WO_A).get(),
                [record.getMessage() for record in lines.buffer],
                os.environ.get("MAX_JOBS"),
            )
    return outcomes


def become_scheduler(folder, *flags):
    """Needs no fake: the GPU tests use it too."""
    with mock.patch.dict(os.environ):
        standalone.become_scheduler(folder, *flags)
