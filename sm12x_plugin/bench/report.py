"""The measurements, as the data that `--json` prints."""

import collections
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from sm12x_plugin import __version__
from sm12x_plugin.autotune import jobs
from sm12x_plugin.autotune.jobs import Point, Timed
from sm12x_plugin.bench import floor
from sm12x_plugin.bench.gpu_runner import GpuRunner, NoCardError
from sm12x_plugin.bench.workload import ENGINES, Workload
from sm12x_plugin.core import tuning
from sm12x_plugin.core.capability import dotted
from sm12x_plugin.core.packages import installed_versions
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.core.spec import Spec, format_of
from sm12x_plugin.core.worker import Failure
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.runtime.device import Device

Report = dict[str, Any]

# Rises only if a key goes or changes its meaning.
SCHEMA_VERSION = 1


def build(
    workload: Workload,
    runner: GpuRunner,
    sizes: Sequence[int],
    routings: Sequence[str],
    only_backends: Sequence[str] | None = None,
) -> Report:
    card, peaks = runner.card, _peaks(runner)
    device = replace(runner.untuned, tuning=tuning.load(runner.tuning_path))
    tables: list[Report] = []
    for layer, role in tqdm(workload.layers.items(), "Timing", unit="layer"):
        baselines = [
            (engine, backend.name)
            for engine in workload.engines
            for backend in engine.backends_for(layer)
            if only_backends is None or backend.name in only_backends
        ]
        labels = {"op": layer.op, "role": role, "shape": layer.key, "format": str(format_of(layer))}
        found = _tables(layer, baselines, runner, device, peaks, sizes, routings)
        tables += [labels | table for table in found]
    absent = (engine for engine in ENGINES if engine not in workload.engines)
    return {
        "schema_version": SCHEMA_VERSION,
        "card": {"name": card.name, "capability": dotted(card.capability), "sms": card.sm_count},
        "versions": {"sm12x-plugin": __version__, **installed_versions()},
        "peaks": peaks._asdict(),
        "model": workload.name,
        "tensor_parallel_size": workload.ranks,
        "left_out": [
            *workload.left_out,
            *(f"{engine.title} is not installed" for engine in absent),
        ],
        "tokens": list(sizes),
        "layers": tables,
        "speedups": list(_speedups(tables)),
    }


def ours_failed(report: Report) -> bool:
    return any(table["kernels"][0]["problem"] for table in report["layers"])


def _peaks(runner: GpuRunner) -> floor.Peaks:
    bandwidth = runner.worker.call(floor.bytes_per_second)
    if isinstance(bandwidth, Failure):
        raise NoCardError(f"cannot time a plain read on {runner.card}: {bandwidth.reason}")
    rate = runner.worker.call(floor.operations_per_second)
    return floor.Peaks(bandwidth, None if isinstance(rate, Failure) else rate)


def _tables(
    layer: Spec,
    baselines: Sequence[tuple[Engine, str]],
    runner: GpuRunner,
    device: Device,
    peaks: floor.Peaks,
    sizes: Sequence[int],
    routings: Sequence[str],
) -> Iterator[Report]:
    """Yield a table for each routing, with the batch sizes that the layer's op takes."""
    is_routed = op_for(layer).is_routed
    routings = routings if is_routed else routings[:1]
    taken = [size for size in sizes if size <= layer.max_tokens]
    if not taken:
        return
    points: list[Point] = [(size, routing) for routing in routings for size in taken]
    work = runner.worker.call(jobs.work, layer, points)
    results: dict[str, Timed | Failure]
    if isinstance(work, Failure):
        results, floors = {NAME: work}, []
    else:
        floors = [peaks.microseconds(each) for each in work]
        results = {NAME: runner.worker.call(jobs.time_ours, layer, device, points)}
        for engine, backend in baselines:
            job = jobs.time_baseline, layer, engine, backend, points
            results[f"{engine.package} {backend}"] = runner.on_baseline(*job)
    for index, routing in enumerate(routings):
        part = slice(index * len(taken), (index + 1) * len(taken))
        yield {
            "routing": routing if is_routed else None,
            "tuned": layer.key in device.tuning.plans,
            "floor": floors[part],
            "kernels": [_row(name, result, part) for name, result in results.items()],
        }


def _row(name: str, result: Timed | Failure, part: slice) -> Report:
    if isinstance(result, Failure):
        return {"name": name, "problem": result.reason} | dict.fromkeys(Timed._fields)
    timed = result._replace(microseconds=result.microseconds[part])
    return {"name": name, "problem": None, **timed._asdict()}


def _speedups(tables: Sequence[Report]) -> Iterator[Report]:
    """Yield our speed-up over each baseline, as the geometric mean over like layers."""
    ratios = collections.defaultdict(list)
    for table in tables:
        ours, *baselines = table["kernels"]
        for baseline in baselines:
            if not (ours["problem"] or baseline["problem"]):
                pairs = zip(baseline["microseconds"], ours["microseconds"], strict=True)
                key = table["op"], table["format"], table["routing"], baseline["name"]
                ratios[key].append([other / mine for other, mine in pairs])
    for key, rows in ratios.items():
        means = [statistics.geometric_mean(column) for column in zip(*rows, strict=False)]
        labels = zip(("op", "format", "routing", "against"), key, strict=True)
        yield dict(labels, layers=len(rows), speedup=means)
