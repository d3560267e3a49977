"""`sm12x check`: layers through every kernel variant, in a process that a fault cannot outlast.

Imports wait, because other commands start without torch.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from sm12x_plugin import ops
from sm12x_plugin.core import tuning
from sm12x_plugin.core.spec import Case, Plan
from sm12x_plugin.core.worker import Failure, Worker

if TYPE_CHECKING:
    from sm12x_plugin.autotune.selfcheck import CheckResult, Probe

# The largest batch that either engine has by default.
_LARGEST = 16384
_SECONDS_A_CALL = 180


class Variant(NamedTuple):
    plan: Plan
    # As a record of its failure would be, and what else avoids it.
    fault: tuning.Fault
    remedy: str


def usual_cases(on_gpu: bool) -> dict[str, Case]:
    """Return every op's examples, by name."""
    examples = (ops.spec_type(op).examples(full_size=on_gpu) for op in ops.registry())
    return {name: case for each in examples for name, case in each.items()}


def run(cases: Mapping[str, Case], why_no_gpu: str | None) -> bool:
    """Check the cases and print a table. Return whether every variant passed."""

    width, problems = max(map(len, cases)) + 2, []
    with contextlib.closing(Worker({"TRITON_INTERPRET": "1" if why_no_gpu else "0"})) as worker:
        call = functools.partial(worker.call, seconds=_SECONDS_A_CALL)
        if isinstance(machine := call(_machine, why_no_gpu), Failure):
            raise OSError(machine.reason)
        print(f"Running on {machine[0]}\n\n{'layer':<{width}}variants  worst row error  result")
        for name, case in cases.items():
            found, worst, count = _check_case(call, case, machine[1])
            result = "FAILED" if found else "ok"
            print(f"{name:<{width}}{count:<10}{worst:<17.1e}{result}", flush=True)
            problems += [f"{name} {problem}" for problem in found]
    print("", *problems or ["Every variant agrees with the reference."], sep="\n")
    return not problems


def _check_case(
    call: Callable[..., Any], case: Case, records: Path | None
) -> tuple[list[str], float, int]:
    """Check one case, and return its problems, its worst error and its count of variants."""
    if isinstance(variants := call(_variants, case), Failure):
        return [f"was not checked: {variants.reason}"], float("nan"), 0
    problems, worst, passed, failed = [], 0.0, [], {}
    for plan, fault, remedy in variants:
        result = call(_check, case, plan)
        if isinstance(result, Failure) and result.transient:
            problems.append(f"{plan} was not checked: {result.reason}")
        elif isinstance(result, Failure) or not result.passed:
            reason = result.reason if isinstance(result, Failure) else result.problem
            failed[msgspec.structs.replace(fault, reason=reason)] = f"{plan}: {reason}.", remedy
            worst = max(worst, getattr(result, "error", float("inf")))
        else:
            passed.append(fault)
            worst = max(worst, result.error)
    is_recorded = False
    if records and (failed or tuning.read(records).faults):
        with contextlib.suppress(OSError, tuning.NewerFormatError):
            tuning.save_faults(records, list(failed), passed)
            is_recorded = True
    for problem, remedy in failed.values():
        avoided = f" Servers now avoid it, by {records}. Otherwise" if is_recorded else ""
        problems.append(f"{problem}{avoided} {remedy}")
    return problems, worst, len(variants)


# These run in the worker.


def _machine(why_no_gpu: str | None) -> tuple[str, Path | None]:
    """Return the machine's name, and the file in which its faults are recorded."""
    import torch
    import triton

    from sm12x_plugin.autotune import card
    from sm12x_plugin.runtime.device import device_of, tuning_path

    version = f"torch {torch.__version__}"
    if why_no_gpu:
        return (
            f"Triton {triton.__version__}'s interpreter on the CPU ({why_no_gpu}), {version}",
            None,
        )
    return f"{card.describe()}, {version}", tuning_path(device_of(card.torch_device()))


_probes: dict[Case, "Probe"] = {}


def _probe(case: Case) -> "Probe":
    """Return a case's made-up layer, in place of the last: the card may have room for only one."""
    import torch

    from sm12x_plugin.autotune.selfcheck import Probe
    from sm12x_plugin.ops.base import op_for
    from sm12x_plugin.runtime.device import interpreting

    if case not in _probes:
        _probes.clear()
        op = op_for(case.spec, *(getattr(torch, name) for name in case[1:] if name))
        where, largest = ("cpu", 0) if interpreting() else ("cuda", _LARGEST)
        _probes[case] = Probe(op, torch.device(where), largest)
    return _probes[case]


def _variants(case: Case) -> list[Variant]:
    from sm12x_plugin.autotune.faults import fault_of, remedy
    from sm12x_plugin.autotune.selfcheck import compile_plans
    from sm12x_plugin.runtime.schedules import plans_in

    probe = _probe(case)
    plans = plans_in(probe.op.schedule(probe.card))
    # A server falls back on the plain MMA.
    plans = list(dict.fromkeys([*plans, *map(probe.op.fallback, plans)]))
    compile_plans(probe.op, probe.device, plans)
    about = ((plan, (case.spec, plan, probe.card)) for plan in plans)
    return [Variant(plan, fault_of(*which), remedy(*which)) for plan, which in about]


def _check(case: Case, plan: Plan) -> "CheckResult":
    from sm12x_plugin.autotune.faults import GpuFaultError

    try:
        return _probe(case).check(plan)
    except GpuFaultError as error:
        raise RuntimeError(error.fault.reason) from error
