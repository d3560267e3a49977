"""`sm12x check`: layers through every kernel variant, in a process that a fault cannot outlast.

Imports wait, because other commands start without torch.
"""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sm12x_plugin.core import tuning
from sm12x_plugin.core.formats import MXFP4, formats_of
from sm12x_plugin.core.layers import Activation, LayerSpec, LinearSpec, MhcSpec, MoeSpec
from sm12x_plugin.measure.worker import Failure, Worker

# DeepSeek-V3's experts, first projection and shared expert at TP 8, and DeepSeek-V4's wo_a.
_EXPERTS, _SMALL_EXPERTS = MoeSpec(256, 8, 7168, 256), MoeSpec(4, 2, 256, 64)
_LINEAR = {
    "linear": LinearSpec(2112, 7168),
    "linear-narrow": LinearSpec(512, 7168),
    "linear-grouped": LinearSpec(1024, 4096, groups=2),
}
_SMALL_LINEAR = {"linear": LinearSpec(72, 384), "linear-grouped": LinearSpec(64, 256, groups=2)}
# The largest batch that either engine has by default.
_LARGEST = 16384
_SECONDS_A_CALL = 180


class Case(NamedTuple):
    layer: LayerSpec
    # Names of torch's.
    dtype: str = "bfloat16"
    scale_dtype: str | None = None


class Variant(NamedTuple):
    plan: Any
    # As a record of its failure would be, and what else avoids it.
    fault: tuning.Fault
    remedy: str


def usual_cases(on_gpu: bool) -> dict[str, Case]:
    experts, dense = (_EXPERTS, _LINEAR) if on_gpu else (_SMALL_EXPERTS, _SMALL_LINEAR)
    cases = {format.name: Case(experts._replace(format=format)) for format in formats_of("moe")}
    cases["block-ue8m0"] = Case(experts, scale_dtype="float8_e8m0fnu")
    return {
        **dict(sorted(cases.items())),
        **{name: Case(layer) for name, layer in dense.items()},
        "linear-fp16": Case(dense["linear"], "float16"),
        **{
            f"linear-{format.name}": Case(dense["linear"]._replace(format=format))
            for format in formats_of("linear")
            if format.microscaled
        },
        "mxfp4-weights": Case(experts._replace(format=MXFP4._replace(weight_only=True))),
        "fp16": Case(experts, "float16"),
        "clamp": Case(experts._replace(activation=Activation(limit=7.0))),
        "expert-map": Case(experts._replace(global_experts=2 * experts.experts)),
        "mhc": Case(MhcSpec(4096 if on_gpu else 64)),
        "mhc-delayed": Case(MhcSpec(5120 if on_gpu else 64, delayed=True)),
    }


def run(cases: Mapping[str, Case], why_no_gpu: str | None) -> bool:
    """Whether every variant passed."""
    from sm12x_plugin.verify.selfcheck import TOLERANCE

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
    print("", *problems or [f"Every variant is within {TOLERANCE} of the reference."], sep="\n")
    return not problems


def _check_case(call: Any, case: Case, records: Path | None) -> tuple[list[str], float, int]:
    """Its problems, its worst error and the count of its variants."""
    if isinstance(variants := call(_variants, case), Failure):
        return [f"was not checked: {variants.reason}"], float("nan"), 0
    problems, worst, passed, failed = [], 0.0, [], {}
    for plan, fault, remedy in variants:
        result = call(_check, case, plan)
        if isinstance(result, Failure) and result.transient:
            problems.append(f"{plan} was not checked: {result.reason}")
        elif isinstance(result, Failure) or not result.passed:
            reason = result.reason if isinstance(result, Failure) else result.problem
            failed[fault._replace(reason=reason)] = f"{plan}: {reason}.", remedy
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
    """Its name, and where its faults are recorded."""
    import torch
    import triton

    from sm12x_plugin.measure import card
    from sm12x_plugin.runtime.device import device_of, tuning_path

    version = f"torch {torch.__version__}"
    if why_no_gpu:
        return (
            f"Triton {triton.__version__}'s interpreter on the CPU ({why_no_gpu}), {version}",
            None,
        )
    return f"{card.describe()}, {version}", tuning_path(device_of(card.torch_device()))


_probes: dict[Case, Any] = {}


def _probe(case: Case) -> Any:
    """The card may have room for only one."""
    import torch

    from sm12x_plugin.measure.layer_bench import op_for
    from sm12x_plugin.runtime.device import interpreting
    from sm12x_plugin.verify.selfcheck import Probe

    if case not in _probes:
        _probes.clear()
        op = op_for(case.layer, *(getattr(torch, name) for name in case[1:] if name))
        where, largest = ("cpu", 0) if interpreting() else ("cuda", _LARGEST)
        _probes[case] = Probe(op, torch.device(where), largest)
    return _probes[case]


def _variants(case: Case) -> list[Variant]:
    from sm12x_plugin.runtime.schedules import plans_in
    from sm12x_plugin.verify.faults import fault_of, remedy

    probe = _probe(case)
    plans = plans_in(probe.op.schedule(probe.card))
    # A server falls back on the plain MMA.
    plans = list(dict.fromkeys([*plans, *(plan.fallback() for plan in plans)]))
    probe.compile(plans)
    about = ((plan, (case.layer, plan, probe.card)) for plan in plans)
    return [Variant(plan, fault_of(*which), remedy(*which)) for plan, which in about]


def _check(case: Case, plan: Any) -> Any:
    from sm12x_plugin.verify.faults import GpuFaultError

    try:
        return _probe(case).check(plan)
    except GpuFaultError as error:
        raise RuntimeError(error.fault.reason) from error
