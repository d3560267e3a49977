"""Real models' shapes, and batches too large for the interpreter."""

import pytest

from sm12x_plugin.ops.moe.reference import reference_moe
from sm12x_plugin.ops.moe.spec import Activation, MoeSpec
from tests.layers import (
    assert_every_plan_matches,
    assert_rows_match,
    call,
    exact_case,
    expected_of_call,
    expected_of_every_plan,
    mean_relative_error,
    normal_case,
    run_every_plan,
)
from tests.support.models import MODELS, NVFP4_EXPERTS


@pytest.mark.parametrize("name", MODELS)
def test_every_plan_at_a_models_shape(name):
    model = MODELS[name]
    case = exact_case(model.shape, model.format, 129, model.dtype, activation=model.activation)
    assert_every_plan_matches(*case)


@pytest.mark.parametrize("name", NVFP4_EXPERTS)
def test_every_nvfp4_plan_at_a_models_shape(name):
    assert_every_plan_matches(*exact_case(NVFP4_EXPERTS[name], "nvfp4", 129))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
@pytest.mark.parametrize("inner", [288, 576])
def test_v41_flash_shards_with_normal_values(format, inner):
    layer, batch = normal_case(MoeSpec(384, 6, 5120, inner), format, 129)
    expected = expected_of_every_plan(layer, batch)
    for name, actual in run_every_plan(layer, batch).items():
        assert mean_relative_error(actual, expected[name]) < 0.02, name


@pytest.mark.parametrize("tokens", [1, 129, 4096])
def test_gemma(tokens):
    shape, activation = MoeSpec(128, 8, 2816, 704), Activation("gelu_tanh")
    layer, batch = exact_case(shape, "channel", tokens, activation=activation)
    assert_rows_match(call(layer, batch), reference_moe(layer, batch))


@pytest.mark.parametrize("format", ["block", "tensor", "mxfp4", "nvfp4"])
def test_a_large_batch_routed_mostly_to_a_few_experts(format):
    layer, batch = exact_case(MoeSpec(256, 8, 2048, 512), format, 8192)
    batch.topk_ids[:, :6] %= 3
    batch.topk_ids[::5] = -1
    assert_rows_match(call(layer, batch), expected_of_call(layer, batch))


@pytest.mark.parametrize("format", ["block", "mxfp4", "nvfp4"])
def test_route_outputs_past_32_bit_offsets(format):
    layer, batch = exact_case(MoeSpec(256, 8, 7168, 256), format, 106_000)
    assert_rows_match(call(layer, batch)[-64:], expected_of_call(layer, batch, 64))


@pytest.mark.parametrize("format", ["block", "mxfp4", "mxfp8"])
def test_unsharded_weights_past_32_bit_offsets(format):
    layer, batch = normal_case(MoeSpec(150, 8, 7168, 2048), format, 4)
    batch.topk_ids.copy_(74 + batch.topk_ids // 2)
    batch.topk_ids[-1, -1] = 149
    expected = expected_of_every_plan(layer, batch)
    for name, actual in run_every_plan(layer, batch).items():
        assert max(map(mean_relative_error, actual, expected[name])) < 0.02, name
