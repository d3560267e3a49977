"""Plain torch in place of FlashInfer's MXFP4 experts, as SGLang calls them on sm_12x."""

import dataclasses

import torch

from sm12x_plugin.core.formats import MXFP4
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation
from tests.support.linears import swizzled


def interleave(scales):
    return torch.stack([swizzled(scale) for scale in scales])


def in_rows(words):
    """Undo `interleave`, as FlashInfer's kernel does."""
    scales = words.view(torch.uint8)
    tiles = scales.reshape(len(scales), -1, scales.shape[2] // 4, 32, 4, 4)
    return tiles.transpose(2, 4).reshape(scales.shape)


def stand_in(monkeypatch):
    """Makes FlashInfer the runner, and returns the batch sizes that reach its kernel."""
    import flashinfer
    from sglang.srt.layers.moe import utils
    from sglang.srt.layers.moe.moe_runner import flashinfer_cutlass as runner
    from sglang.srt.layers.quantization import fp8

    def experts(*, input, quant_scales, output, ep_rank, swiglu_limit, **call):
        sizes.append(len(input))
        values = (call[f"fc{n}_expert_weights"].view(torch.uint8) for n in (1, 2))
        layer = MoeWeights(*values, *map(in_rows, quant_scales[::2]), MXFP4, up_first=True)
        layer = dataclasses.replace(layer, activation=Activation(limit=swiglu_limit[0].item()))
        ids = call["token_selected_experts"] - ep_rank * len(layer.w2)
        output.copy_(reference_moe(layer, Batch(input, call["token_final_scales"], ids)))

    sizes, (_, activations) = [], runner._flashinfer_cutlass_fused_moe()
    monkeypatch.setattr(runner, "_flashinfer_cutlass_fused_moe", lambda: (experts, activations))
    monkeypatch.setattr(flashinfer, "block_scale_interleave", interleave)
    monkeypatch.setattr(flashinfer, "mxfp8_quantize", lambda x, **_: (x, None))
    for names in (vars(fp8), vars(compat)):
        chosen = utils.MoeRunnerBackend.FLASHINFER_MXFP4
        monkeypatch.setitem(names, "get_moe_runner_backend", lambda chosen=chosen: chosen)
    return sizes
