import pytest

from sm12x_plugin.autotune.synthetic import compressed_tensors
from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.model import describe
from tests.formats import CHANGES, write_format

BLOCK, UE8M0 = (f"FP8 block 128x128, {scales} scales" for scales in ("float32", "UE8M0"))
STATIC, DYNAMIC = "FP8 per tensor, static", "FP8 per tensor, dynamic"
# The experts' format, and the dense layers' where it differs.
EXPECTED = {
    "block": [BLOCK],
    "block-float16": [BLOCK],
    "block-split-by-tp": [BLOCK],
    "block-ue8m0": [UE8M0],
    "blocks-of-64": ["FP8 block 64x64, float32 scales"],
    "tensor": [DYNAMIC],
    "static": [STATIC],
    "mxfp8": ["MXFP8"],
    "channel": ["FP8 per channel"],
    "compressed-tensor": [DYNAMIC],
    "compressed-static": [STATIC],
    "compressed-block": [BLOCK],
    "compressed-nvfp4": ["NVFP4"],
    "compressed-nvfp4-weights": ["NVFP4, weight-only"],
    "compressed-mxfp4": ["MXFP4"],
    "compressed-mxfp8": ["MXFP8"],
    "modelopt-fp8": [STATIC],
    "modelopt-nvfp4": ["NVFP4"],
    "v4-flash": ["MXFP4", UE8M0],
    "v4-flash-base": [UE8M0],
    "v4-nvfp4": ["NVFP4", UE8M0],
}
MOE = dict(
    model_type="a_moe", hidden_size=64, num_experts=8, num_experts_per_tok=2, intermediate_size=32
)


def formats(model):
    return list(dict.fromkeys([str(model.experts.format), str(model.dense)]))


@pytest.mark.parametrize("name", CHANGES)
def test_formats(name, tmp_path):
    assert formats(files.load(str(write_format(tmp_path, name))).model) == EXPECTED[name]


def test_v4_has_fp4_experts_unless_it_says_otherwise():
    quantization = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    v41 = MOE | {"model_type": "deepseek_v41", "quantization_config": quantization}
    assert formats(describe(v41)) == ["MXFP4", "FP8 block 32x32, UE8M0 scales"]
    quantization["expert_dtype"] = "fp8"
    assert formats(describe(v41)) == ["FP8 block 32x32, float32 scales"]


@pytest.mark.parametrize("inside", [False, True], ids=["beside text_config", "inside it"])
def test_a_nested_config(inside):
    quantization = CHANGES["block"]
    text = MOE | {"moe_intermediate_size": 512} | (quantization if inside else {})
    outer = {"model_type": "a_vlm", "hidden_size": 7, "text_config": text}
    model = describe(outer | ({} if inside else quantization))
    assert (model.model_type, model.hidden, model.experts[1:4]) == ("a_moe", 64, (8, 2, 512))
    assert formats(model) == [BLOCK]


def test_modelopt_in_a_file_of_its_own_or_nested():
    stated = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    assert formats(describe(MOE, stated)) == ["NVFP4"]
    assert formats(describe(MOE | {"quantization_config": stated})) == ["NVFP4"]


def test_modelopt_mixed_precision():
    layers = {
        "model.layers.0.mlp.experts": {"quant_algo": "NVFP4"},
        "model.layers.0.mlp.shared_experts.up_proj": {"quant_algo": "FP8"},
    }
    stated = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    assert formats(describe(MOE, stated)) == ["NVFP4", STATIC]


def test_compressed_tensors_with_a_group_for_the_experts():
    config = compressed_tensors("channel", "token")
    nvfp4 = CHANGES["compressed-nvfp4"]["quantization_config"]["config_groups"]["group_0"]
    config["config_groups"]["group_1"] = nvfp4 | {"targets": [r"re:.*mlp\.experts\..*"]}
    assert formats(describe(MOE | {"quantization_config": config})) == ["NVFP4", "FP8 per channel"]
    del config["config_groups"]["group_0"]
    assert formats(describe(MOE | {"quantization_config": config})) == ["NVFP4", "unquantized"]


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        (None, ["unquantized"]),
        ({"quant_method": "awq"}, ["awq"]),
        ({"quant_method": "mxfp4"}, ["MXFP4", "unquantized"]),
    ],
)
def test_other_formats_are_named_as_they_are(quantization, expected):
    assert formats(describe(MOE | {"quantization_config": quantization})) == expected
