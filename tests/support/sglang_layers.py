"""Runs a MoE layer through real SGLang's runner, or its loader and its whole layer."""

import tempfile
from pathlib import Path

from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend

from sm12x_plugin.engines.sglang import standalone
from tests.formats import write_format


def load(whole, name, top_k=2, rank=0, ranks=1, **options):
    """One rank's FusedMoE. `name` is one of `tests.formats.CHANGES`."""
    with tempfile.TemporaryDirectory() as root:
        quantization = standalone.quantization_of(write_format(Path(root), name))
    return standalone.load_experts(quantization, whole, top_k, rank, ranks, **options)


def runner_for(layer, top_k, quant=(), **config):
    """A function that runs a batch. `quant` and `config` change SGLang's two descriptions."""
    experts, hidden, inner = layer.w2.shape
    fields = dict(
        num_experts=experts,
        num_local_experts=experts,
        hidden_size=hidden,
        intermediate_size_per_partition=inner,
        top_k=top_k,
    )
    runner = MoeRunner(MoeRunnerBackend.TRITON, MoeRunnerConfig(**fields | config))
    weights = dict(
        w13_weight=layer.w13.contiguous(),
        w2_weight=layer.w2.contiguous(),
        use_fp8_w8a8=True,
        per_channel_quant=layer.format.activations == "token",
        w13_scale=layer.w13_scale,
        w2_scale=layer.w2_scale,
        a13_scale=layer.a1_scale,
        a2_scale=layer.a2_scale,
        block_shape=layer.format.block and list(layer.format.block),
    )
    quant_info = TritonMoeQuantInfo(**weights | dict(quant))

    def run(batch):
        routing = StandardTopKOutput(batch.topk_weights, batch.topk_ids, None)
        dispatched = StandardDispatchOutput(batch.x, None, routing)
        return runner.run(dispatched, quant_info).hidden_states

    return run
