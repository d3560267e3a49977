"""From a model or a preset to one rank's layers."""

import pytest

from sm12x_plugin.bench import workload
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.core.formats import FP8_CHANNEL, MXFP4, MXFP8, MXFP8_BLOCKS, NVFP4
from sm12x_plugin.ops.moe.spec import MoeSpec
from tests.formats import write_format
from tests.support import real_sizes
from tests.support.checkpoints import write_config
from tests.support.models import LINEARS, MODELS


@pytest.fixture(autouse=True)
def engines(monkeypatch):
    installed = []
    monkeypatch.setattr(workload, "installed_engines", lambda: installed)
    return installed


def shapes(source, ranks=None):
    return list(workload.find(str(source), ranks).layers)


def test_deepseek_v3(engines):
    experts, *dense, block = shapes("deepseek-v3")
    assert (block.experts, block.router.groups, block.shared.inner) == (experts, 8, 256)
    assert experts == MODELS["deepseek-v3-tp8"].shape
    others = {(4096, 512), (4608, 7168), (7168, 2304)}  # kv_b, and the first layers' MLP.
    assert {shape[:2] for shape in dense} == {s[:2] for s in list(LINEARS.values())[:5]} | others
    engines.append(workload.SGLANG)
    fused = MODELS["deepseek-v3-shared-expert"].shape
    assert shapes("deepseek-v3")[:3] == [experts, fused, dense[0]]


def test_deepseek_v4_flash(engines):
    engines.append(workload.SGLANG)
    experts, *dense = workload.find("deepseek-v4-flash", None).layers
    assert (experts.format, experts[:4], experts.activation.limit) == (
        MXFP4,
        (256, 6, 4096, 1024),
        10,
    )
    assert LINEARS["v4-wo-a-tp2"].key in [layer.key for layer in dense]
    assert [layer.ratio for layer in dense[-3:]] == [0, 4, 128] and dense[-1].heads == 32
    *dense, hyper_connections, block = dense[:-3]
    assert (block.router.scoring, block.shared.format.scale) == ("sqrtsoftplus", "ue8m0")
    assert all(layer.format.scale == "ue8m0" for layer in dense)
    assert hyper_connections.key == "mhc H=4096"


def test_grouped_query_attention_repeats_its_kv_heads(tmp_path):
    sizes = dict(kv_lora_rank=None, q_lora_rank=None, num_key_value_heads=2, head_dim=128)
    found = shapes(write_config(tmp_path, "block", **sizes), 4)
    assert [shape[:2] for shape in found[1:3]] == [((4 + 2) * 128, 1024), (1024, 4 * 128)]
    assert (found[0].inner, found[0].format.block) == (64, (64, 64))


def test_what_the_plugin_does_not_take_is_left_out_with_the_reason(tmp_path):
    found = workload.find(str(write_format(tmp_path, "channel")), 1)
    assert found.layers == {MoeSpec(32, 4, 1024, 256, FP8_CHANNEL): "experts"}
    assert found.left_out == ["the plugin has no kernel for dense layers in FP8 per channel"]


def test_a_folder_comes_before_a_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(shapes("suite")) == 12
    with pytest.raises(CheckpointError, match="leave out --tp"):
        shapes("suite", 2)
    write_config(tmp_path / "suite", "channel")
    assert len(shapes("suite")) == 1


@pytest.mark.parametrize(
    ("name", "changes", "ranks", "words"),
    [
        ("unquantized", {}, 1, "no kernel for experts in unquantized"),
        ("channel", {}, 3, "width is 256, which 3 ranks cannot share"),
        ("block", {"num_attention_heads": 6}, 4, "heads is 6, which 4 ranks"),
        ("block", {"num_experts_per_tok": 33}, 1, "takes 33 of its 32 experts"),
        ("block", {"v_head_dim": None}, 1, "o layer is 1024 x 0"),
        ("block", {"intermediate_size": 2**30}, 1, "expected sides from 1 to"),
        ("block", {"swiglu_limit": "ten"}, 1, "'swiglu_limit' is 'ten'"),
    ],
)
def test_a_model_that_cannot_be_measured_is_refused(tmp_path, name, changes, ranks, words):
    with pytest.raises(CheckpointError, match=words):
        shapes(write_format(tmp_path, name, **changes), ranks)


def test_v41s_dense_layers_are_measured_as_each_engine_loads_them(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "installed_engines", lambda: list(workload.ENGINES))
    layers = workload.find(str(real_sizes.write_model(tmp_path, "v4.1-flash")), 4).layers
    assert {layer.format for layer in layers if layer.op == "linear"} == {MXFP8, MXFP8_BLOCKS}


def test_an_mxfp8_checkpoints_dense_layers_are_measured(tmp_path):
    found = workload.find(str(write_format(tmp_path, "mxfp8")), 1)
    assert {layer.op for layer in found.layers} == {
        "moe",
        "linear",
        "moe_block",
    } and not found.left_out


def test_a_mixed_checkpoints_rarer_dense_format_is_measured_too(tmp_path):
    algorithms = {"self_attn.o_proj": "FP8", "self_attn.q_b_proj": "FP8"}
    algorithms |= dict.fromkeys(["mlp.experts", "mlp.shared_experts.down_proj"], "NVFP4")
    listed = {f"model.layers.1.{name}": {"quant_algo": kind} for name, kind in algorithms.items()}
    stated = dict(quant_method="modelopt", quant_algo="MIXED_PRECISION", quantized_layers=listed)
    found = workload.find(str(write_config(tmp_path, None, quantization_config=stated)), 1)
    assert {(layer.op, layer.format) for layer in found.layers} == {
        ("moe", NVFP4),
        ("linear", NVFP4),
    }
    assert found.left_out == ["the plugin has no kernel for dense layers in FP8 per tensor, static"]
