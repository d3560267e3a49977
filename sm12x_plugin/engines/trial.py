"""Checks experts that our kernels are about to take whole, and tries an untested engine's loader.

No kernel of the engine's is then left to compare ours with. So without a trial on a small layer, a
change in how the engine lays out what it loads would go unnoticed.
"""

import contextlib
import functools
import hashlib
import logging

import torch

from sm12x_plugin import __version__
from sm12x_plugin.autotune import jobs
from sm12x_plugin.autotune.bind import Offer, bind
from sm12x_plugin.autotune.layer_bench import LayerBench
from sm12x_plugin.autotune.server import gpu
from sm12x_plugin.core import cache, settings
from sm12x_plugin.core.packages import digests_of
from sm12x_plugin.core.worker import Failure, Worker, only_gpu
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.ops.moe import op as moe
from sm12x_plugin.ops.moe.spec import MoeSpec

_LAYER = MoeSpec(experts=4, top_k=2, hidden=256, inner=128)
_TOKENS = 2
_SECONDS = 300

# In a trial's own process, the layers that came as far as this check. None in a server.
_offered: list[MoeSpec] | None = None


def why_check_fails(
    engine: Engine, spec: MoeSpec, dtype: torch.dtype, producer: str, index: int | None = None
) -> str | None:
    """Check experts before they load, as they could not go back to the engine afterwards.

    `producer` is the checkpoint's, for the trial of an untested engine's loader.
    """
    op, server = moe.MoeOp.of(spec, dtype), engine.server
    x = torch.empty_like(op.like.x, device=gpu(index))
    key = moe.signature(op.pattern, op.like._replace(x=x), x), None
    offer = Offer(lambda: op, spec.format, trial=lambda: why_fails(engine, spec, producer, index))
    layer = server.layers.get(key) or bind(server, key, offer, x, 1)
    return None if layer.is_taken else layer.why


def why_fails(engine: Engine, layer: MoeSpec, producer: str, index: int | None) -> str | None:
    """Return why the engine would not load such a layer as our kernels read it, or None.

    `producer` is the checkpoint's, as an engine has a loader for each.
    """
    if _offered is not None:
        _offered.append(layer)
        return None
    if engine.is_as_tested() or (options := engine.server.options()) is None:
        return None
    activation = jobs.with_plain_activation(layer).activation
    small = _LAYER._replace(format=layer.format, activation=activation)
    return _try_once(engine, small, producer, options.force, gpu(index).index)


@functools.cache
def _try_once(
    engine: Engine, layer: MoeSpec, producer: str, force: bool, index: int | None
) -> str | None:
    """Run a trial. A pass is remembered while the engine's source and the plugin stay the same."""
    what = repr((__version__, digests_of(engine.package), layer, producer))
    passed = settings.cache_folder() / "trials" / hashlib.sha256(what.encode()).hexdigest()[:16]
    if passed.exists():
        return None
    build = f"{engine.title} {engine.version()}"
    trying = f"this build of {build} is untested: trying its {layer.format} loader, once"
    engine.log(logging.INFO, trying)
    variables = {
        settings.PLUGIN: "1",
        settings.FORCE: str(int(force)),
        settings.OPS: "moe",
        settings.PREFER: "moe",
    }
    with contextlib.closing(Worker(variables | only_gpu(index))) as worker:
        failure = worker.call(_load_and_run, engine, layer, producer, seconds=_SECONDS)
    if failure:
        return f"{build} failed the trial of its {layer.format} loader: {failure.reason}"
    with contextlib.suppress(OSError):
        cache.write(passed, "")
    return None


def _load_and_run(engine: Engine, layer: MoeSpec, producer: str) -> Failure | None:
    global _offered
    _offered = []
    bench = LayerBench(op_for(layer), gpu(None), cold=False)
    # SGLang offers us MX experts only on its Triton runner.
    backend = "triton" if engine.package == "sglang" and layer.format.is_mx else "auto"
    ((_, run),) = engine.load_layer(layer, bench.copies, backend, producer)
    if not _offered:
        return Failure("it did not offer the layer to the plugin")
    with torch.no_grad():
        error = bench.error([run], _TOKENS, "uniform")
    return (
        Failure(f"a row is {error:.0%} off the reference") if error > bench.op.agreement else None
    )
