"""What our NVFP4 experts alone cost a published model whose other layers run in float32."""

import functools

import pytest
import torch
import transformers

from sm12x_plugin import fused_moe
from sm12x_plugin.runtime.device import device_of
from tests.gpu import real_model
from tests.gpu.judge import Judge, mean_error
from tests.layers import DEVICE

DECODE, PREFILL = 8, 1024


def in_nvfp4(parameter):
    """Returns a stack of experts' tensors. The parameter becomes the values that they stand for."""
    quantize, *_ = real_model.FORMATS["nvfp4"]
    with DEVICE:
        stored, exact = zip(*(quantize(w, w.abs().max()) for w in parameter.data), strict=True)
    parameter.data = torch.stack(exact)
    names = "weight", "weight_scale", "weight_scale_2"
    return [torch.stack([expert[name] for expert in stored]) for name in names]


def on_our_kernels(first, second, tokens, x, ids, weights):
    """Stands in for the `forward` of transformers' experts, in batches of so many tokens."""
    (w13, w13_scale, w13_global), (w2, w2_scale, w2_global) = first, second
    scales = dict(w13_scale=w13_scale, w2_scale=w2_scale, block_shape=(1, 16))
    scales |= dict(w13_global_scale=w13_global, w2_global_scale=w2_global)
    batches = zip(x.bfloat16().split(tokens), weights.split(tokens), ids.split(tokens), strict=True)
    return torch.cat([fused_moe(rows, w13, w2, *routes, **scales) for rows, *routes in batches])


def test_decoding_has_under_a_tenth_of_the_error_of_four_bit_activations():
    if not device_of(DEVICE).block_scaled_mma:
        pytest.skip("only sm_12x's code rounds activations to four bits; Hopper has --as-sm120")
    source, config, weights = real_model.published()
    model = real_model.in_float32(transformers.GraniteMoeForCausalLM, config, weights)
    model.set_experts_implementation("eager")
    layers = [layer.block_sparse_moe.experts for layer in model.model.layers]
    stored = {each: (in_nvfp4(each.gate_up_proj), in_nvfp4(each.down_proj)) for each in layers}
    judge = Judge.of_transformers(real_model.texts_for(source), model)
    exact, errors = judge.exact(judge.texts), {}
    for tokens in (DECODE, PREFILL):
        for experts, tensors in stored.items():
            experts.forward = functools.partial(on_our_kernels, *tensors, tokens)
        errors[tokens] = mean_error(exact, judge.exact(judge.texts))
        print(f"In batches of {tokens} tokens, log-probabilities are {errors[tokens]:.4f} off")
    assert errors[DECODE] < errors[PREFILL] / 10 and errors[PREFILL] < 0.25
