"""Sets a tuned layer against the kernel that an engine would run in its place."""

import statistics
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

from sm12x_plugin.bench import jobs
from sm12x_plugin.bench.gpu_runner import GpuRunner
from sm12x_plugin.bench.ops import case_of
from sm12x_plugin.bench.tune.search import LEAST_GAIN, SIZES
from sm12x_plugin.bench.worker import Failure
from sm12x_plugin.checkpoint.quantization import MX_FORMATS
from sm12x_plugin.core.tuning import FasterPeer
from sm12x_plugin.policy import ops
from sm12x_plugin.policy.layers import LinearLayer, ModelLayer
from sm12x_plugin.policy.rivals import Rival
from sm12x_plugin.runtime.device import Device

_SECONDS_A_PEER = 120


class Finding(NamedTuple):
    key: str
    faster: FasterPeer | None
    message: str


def compare(
    runner: GpuRunner, device: Device, layer: ModelLayer, engine: ModuleType
) -> Iterator[Finding]:
    for backend in engine.displaced(layer):
        rival = Rival(engine.PACKAGE, backend)
        key, sizes = rival.key(case_of(layer).name), list(SIZES)
        if isinstance(layer, LinearLayer) and rival.is_native:
            most = ops.MOST_TOKENS_BEFORE_HANDOVER
            sizes = [*(size for size in sizes if size < most), most]
        points = [(size, "uniform") for size in sizes]
        theirs = runner.time_peer(layer, engine, backend, points, _SECONDS_A_PEER, lossless=True)
        if isinstance(theirs, Failure):
            yield Finding(key, None, f"{engine.NAME}'s {backend} was not timed: {theirs.reason}")
            continue
        ours = runner.worker.call(jobs.time_ours, layer, device, points)
        if isinstance(ours, Failure):
            yield Finding(key, None, f"the plugin's kernels were not timed: {ours.reason}")
        else:
            pairs = zip(ours.microseconds, theirs.microseconds, strict=True)
            speedup = statistics.geometric_mean(mine / other for mine, other in pairs)
            yield _finding(key, layer, engine.NAME, FasterPeer(theirs.kernel, round(speedup, 3)))
        return


def _finding(key: str, layer: ModelLayer, engine: str, peer: FasterPeer) -> Finding:
    whose = f"{engine}'s {peer.kernel}"
    if peer.speedup <= LEAST_GAIN:
        message = f"the plugin is {1 / peer.speedup:.2f}x as fast as {whose}"
        if layer.scheme.format in MX_FORMATS:
            message += f"; if that is a native kernel, {ops.ASKING_FOR_OURS}"
        return Finding(key, None, message)
    message = f"{whose} is {peer.speedup:.2f}x as fast, so the plugin leaves it this layer"
    return Finding(key, peer, message)
