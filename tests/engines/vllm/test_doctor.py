"""Doctor's verdicts, from the real vLLM."""

import re

import pytest

from sm12x_plugin.engines.vllm.hooks import ATTENTION
from tests.engines.doctor import SPARKS, ask, ask_about
from tests.engines.verdicts import BLOCK, Verdicts, slow
from tests.formats import CHANGES, write_format
from tests.support.real_sizes import write_model


class TestVllm(Verdicts):
    SERVE, TP, FRACTION = "vllm serve", "-tp", "--gpu-memory-utilization"
    DSPARK = '"method":"dspark"'
    MTP = """--speculative-config '{"method":"mtp","num_speculative_tokens":1}'"""
    RULING_OUT = "--moe-backend triton --linear-backend triton"

    @slow
    def test_the_context_is_what_vllms_planner_fits(self, tmp_path):
        flags = f"-tp 2 {self.FRACTION} 0.90 --max-model-len 262144 {self.MTP}"
        answer = ask_about(self.serve(write_model(tmp_path, "v4-flash"), flags))
        assert re.search(
            r"7\.\d+ GiB KV cache is needed", answer.said("change")["context-too-long"]
        )
        assert (
            answer.memory["context_length"] < 100_000 and "--max-model-len auto" in answer.command
        )

    @slow
    def test_offloading_the_cache_makes_no_room_for_weights(self, tmp_path):
        command = self.serve(write_model(tmp_path, "v3"), "--kv-offloading-size 64")
        assert "does-not-fit" in ask_about(command, gpu="1x 5090").said("fatal")

    @slow
    def test_offloading_weights_does(self, tmp_path):
        answer = ask_about(self.serve(write_model(tmp_path, "v4-flash"), "--cpu-offload-gb 80"))
        assert answer.verdict == "starts" and answer.gibibytes("host") > 80

    @slow
    @pytest.mark.parametrize(
        ("model", "flags", "words"),
        [
            ("v3.2-nvfp4", "-tp 8 -dcp 8", "DCP|decode context"),
            ("qwen3-30b", "--max-model-len 131072", "greater than the derived max_model_len"),
            ("v4-flash", "-tp 2 --attention_config.use_fp4_indexer_cache False", "use_fp4_indexer"),
            ("v4-flash", "-tp 2 --moe-backend flashinfer_b12x", "flashinfer_b12x"),
            ("v4-flash", "-tp 2 --kv-cache-dtype nvfp4_ds_mla", "nvfp4_ds_mla"),
            ("v4-flash", "-tp 3", "divisible"),
            ("v4-flash", "-tp 4096", "World size .4096"),
        ],
    )
    def test_flags_that_vllm_refuses(self, model, flags, words, tmp_path):
        answer = ask_about(self.serve(write_model(tmp_path, model), flags))
        assert re.search(words, "".join(answer.said("fatal").values())), answer.said()

    @slow
    @pytest.mark.parametrize(
        ("changes", "words"),
        [
            (dict(quantization_config=dict(quant_method="exl3")), "exl3.*such as FP8"),
            (
                dict(quantization_config=dict(quant_method="modelopt", quant_algo="W4A8_AWQ")),
                "such as FP8",
            ),
            (dict(quantization_config=BLOCK | dict(activation_scheme="static")), '"dynamic"'),
            (
                dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128])),
                '"activation_scheme": "dynamic"',
            ),
            (dict(dtype=None, torch_dtype="bf16"), 'bf16.*"bfloat16"'),
        ],
    )
    def test_configs_that_vllm_refuses(self, changes, words, tmp_path):
        answer = ask(write_format(tmp_path, "block", **changes))
        assert re.search(words, "".join(answer.said("fatal").values())), answer.said()

    @slow
    def test_experts_that_the_configs_patterns_miss(self, tmp_path):
        def group(name, target):
            (found,) = CHANGES[name]["quantization_config"]["config_groups"].values()
            return found | dict(targets=[target])

        groups = dict(
            a=group("compressed-block", "re:.*attn.*"),
            b=group("compressed-nvfp4", "re:.*ffn.*_proj$"),
        )
        config = CHANGES["compressed-nvfp4"]["quantization_config"] | dict(config_groups=groups)
        answer = ask(write_format(tmp_path, "v4-flash", quantization_config=config))
        assert "builds them in 16 bits" in answer.said("fatal")["tensor-mismatch"]

    @pytest.mark.parametrize(
        "command",
        [
            "vllm serve MODEL --config YAML --plugin sm12x",
            *(
                pytest.param(command, marks=pytest.mark.exhaustive)
                for command in (
                    "vllm serve --plugin sm12x -tp 2 MODEL",
                    "vllm serve MODEL \\\n  --tensor-parallel 2 \\\n  --plugin sm12x",
                    "python3 -m vllm.entrypoints.openai.api_server --model MODEL -tp 2 "
                    "--plugin sm12x",
                )
            ),
        ],
    )
    def test_a_command_is_read_as_vllm_reads_it_and_stays_as_it_is(self, command, tmp_path):
        (tmp_path / "s.yaml").write_text("tensor-parallel-size: 2")
        command = command.replace("MODEL", str(write_format(tmp_path, "block")))
        answer = ask_about(command := command.replace("YAML", str(tmp_path / "s.yaml")))
        assert (answer.verdict, answer.tp_size) == ("starts", 2)
        assert answer.words == command.replace("\\", "").split()
        assert "loses accuracy" in answer.said("removed")["ue8m0-requantization"]

    @slow
    def test_sparks_get_nodes_unless_ray_finds_them(self, tmp_path):
        command = self.serve(write_format(tmp_path, "block"), "-tp 2")
        with_ray = f"{command} --distributed-executor-backend ray"
        assert ask_about(with_ray, gpu=SPARKS).commands == [with_ray]
        answer = ask_about(command, gpu=SPARKS)
        assert list(answer.said("change")) == ["too-few-cards"]
        assert ["--headless" in each for each in answer.commands] == [False, True]

    @slow
    def test_a_flag_that_rules_out_only_the_experts(self, tmp_path):
        model = write_format(tmp_path, "modelopt-nvfp4")
        answer = ask_about(self.serve(model, "--moe-backend marlin"))
        said = answer.said()["kernels-ruled-out"]
        assert answer.taken == {"dense"} and "none of the experts, because of --moe-backend" in said

    @slow
    def test_the_hyper_connections_alone(self, tmp_path):
        answer = ask_about(
            f"SM12X_OPS=mhc {self.serve(write_format(tmp_path, 'v4-flash', hc_mult=4))}"
        )
        assert answer.taken == {"mhc"}

    @pytest.mark.exhaustive
    def test_attention_in_releases_that_have_the_hook(self, tmp_path):
        answer = ask_about(self.serve(write_format(tmp_path, "v4-flash")))
        assert ("attention" in answer.taken) == ATTENTION.hooks[0].still_needed()

    @slow
    def test_experts_whose_shares_split_a_block_are_dealt_whole(self, tmp_path):
        model = write_model(tmp_path, "qwen3-30b", num_hidden_layers=2)
        answer = ask_about(self.serve(model, "-tp 16"))
        assert list(answer.said("change")) == ["uneven-shards"] and "moe" in answer.taken
        assert answer.words[-1] == "--enable-expert-parallel"

    @slow
    def test_a_command_that_starts_only_with_the_plugin_gets_it(self, tmp_path):
        answer = ask_about(f"vllm serve {write_model(tmp_path, 'v3')} -tp 8")
        assert list(answer.said("change")) == ["plugin-not-enabled"]
        assert answer.words[-2:] == ["--plugin", "sm12x"]
