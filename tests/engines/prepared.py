"""Layers whose weights an engine's dummy loader has filled for `sm12x prepare`."""

import pytest
import torch

from sm12x_plugin.autotune.layer_bench import LayerBench
from sm12x_plugin.core.formats import FP8_BLOCKS, MXFP4, NVFP4
from sm12x_plugin.ops.base import op_for
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import MoeSpec

_EXPERTS = MoeSpec(4, 2, 128, 128)
each_layer = pytest.mark.parametrize(
    "layer",
    [
        *(_EXPERTS._replace(format=f) for f in (_EXPERTS.format, MXFP4, NVFP4)),
        LinearSpec(128, 256, format=FP8_BLOCKS[64, 64]),
    ],
    ids=lambda layer: layer.key,
)


def assert_it_keeps_its_inputs_spread(standalone, load_dummy, layer, backend, monkeypatch):
    """The layer runs on the plugin's kernels, which are the only ones that run here."""
    monkeypatch.setenv("SM12X_PREPARING", "1")
    monkeypatch.setenv("SM12X_PREFER", "moe,linear")
    for source in ("expert_tensors", "linear_tensors"):
        monkeypatch.setattr(standalone, source, lambda _, module: load_dummy(module) or ())
    bench = LayerBench(op_for(layer), torch.device("cpu"), cold=False)
    ((_, run),) = standalone.load(layer, bench.copies, backend)
    with torch.no_grad():
        out = run(bench.batches(2, "uniform")[0])
    assert 0.05 < out.float().std() < 5
