"""Kernels that vLLM has for these cards, but never chooses unasked. The fastest gets a layer."""

import contextlib
from typing import Any

from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.layers import dense_specs
from sm12x_plugin.core.layers import LayerSpec, LinearSpec, MoeSpec
from sm12x_plugin.core.tuning import LEAST_GAIN
from sm12x_plugin.engines.contract import version_of
from sm12x_plugin.engines.vllm import compat, layers
from sm12x_plugin.engines.vllm.compat import B12X, UNASKED
from sm12x_plugin.engines.vllm.enable import last_config, note_machine
from sm12x_plugin.policy.select import Baseline, fastest

_BLOCK = 128


def for_experts(config: Any, spec: MoeSpec, theirs: Baseline, may_repack: bool) -> Baseline | None:
    """`may_repack` is for a method of vLLM's that lays weights out for any backend."""

    def can_run(rival: Baseline) -> bool:
        (experts,) = compat.backend_to_kernel_cls(compat.Mxfp4MoeBackend[UNASKED[rival]])
        return not layers.why_declined(experts, config, spec.format)

    rivals = [B12X]
    # FlashInfer would pad other sizes, and takes nvcc longer to build than a race may wait.
    is_aligned = not (spec.hidden % _BLOCK or spec.inner % _BLOCK)
    if may_repack and is_aligned and version_of("flashinfer-jit-cache"):
        rivals = list(UNASKED)
    index = layers.index_of(config)
    if not (rivals := [r for r in rivals if _may_win(spec, r, index) and can_run(r)]):
        return None
    layers.race_before_loading(config, spec, theirs, *rivals)
    return _fastest(spec, theirs, rivals, index)


def b12x_wins(config: Any, spec: LinearSpec, theirs: Baseline) -> bool:
    """For a block-FP8 layer."""
    chooser, kernel = layers.chooser, compat.B12xFp8BlockLinearKernel
    if not (_may_win(spec, B12X, None) and layers.accepts(kernel, config)):
        return False
    if chooser.is_due(spec, B12X, None):
        # A process takes longer to start than a layer to race, so this one races them all.
        chooser.race_before_loading(
            [(each, B12X) for each in _with_like_layers(spec)], None, theirs
        )
    # Otherwise vLLM's own choice races as the layer loads, on the very inputs that it will get.
    if (found := chooser.finding(spec, B12X, None)) and found.speedup > LEAST_GAIN:
        chooser.race_before_loading([(spec, theirs), (spec, B12X)], None)
    note_machine()
    return _fastest(spec, theirs, [B12X], None) is not None


def _may_win(spec: LayerSpec, rival: Baseline, index: int | None) -> bool:
    chooser = layers.chooser
    return chooser.is_due(spec, rival, index) or chooser.finding(spec, rival, index) is not None


def _fastest(
    spec: LayerSpec, theirs: Baseline, rivals: list[Baseline], index: int | None
) -> Baseline | None:
    return fastest(spec, theirs, rivals, layers.chooser.timings(index))


def _with_like_layers(spec: LinearSpec) -> list[LinearSpec]:
    """The model's others that b12x takes, as far as its config tells."""
    found = [spec]
    with contextlib.suppress(CheckpointError):
        if model := layers.current_model():
            others = dense_specs(model, last_config().parallel_config.tensor_parallel_size)
            found += (
                spec._replace(n=n, k=k)
                for n, k, _, groups in others
                if groups == 1 and not (n % _BLOCK or k % _BLOCK)
            )
    return list(dict.fromkeys(found))
