"""Doctor's answers that are the same in both engines. Each test_doctor.py has a subclass."""

import json
import re
import shlex
import time

import pytest
import torch
from safetensors import safe_open

from tests.engines.doctor import SPARKS, ask, ask_about, printed
from tests.formats import CHANGES, RARER, write_format
from tests.support.checkpoints import restate, write_checkpoint
from tests.support.real_sizes import write_model
from tests.support.v4_checkpoint import write_v4_checkpoint, write_v41_checkpoint

BLOCK = CHANGES["block"]["quantization_config"]
NVFP4 = CHANGES["compressed-nvfp4"]["quantization_config"]
_FP8, _F32, _U8 = torch.float8_e4m3fn, torch.float32, torch.uint8
# By format, the tensors of a matrix of n rows and k columns.
STORED_AS = {
    "unquantized": lambda n, k: dict(weight=((n, k), torch.bfloat16)),
    "static": lambda n, k: dict(
        weight=((n, k), _FP8), weight_scale=((), _F32), input_scale=((), _F32)
    ),
    "modelopt-nvfp4": lambda n, k: dict(
        weight=((n, k // 2), _U8),
        weight_scale=((n, k // 16), _FP8),
        weight_scale_2=((), _F32),
        input_scale=((), _F32),
    ),
}


def slow(test):
    return pytest.mark.newest(pytest.mark.exhaustive(test))


def only_an_index(folder):
    shard = folder / "model.safetensors"
    with safe_open(shard, "pt") as tensors:
        index = dict(weight_map=dict.fromkeys(tensors.keys(), shard.name))
    shard.unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


class Verdicts:
    """A subclass has its engine's `SERVE`, `TP`, `FRACTION`, `DSPARK`, `MTP` and `RULING_OUT`."""

    def serve(self, folder, flags=""):
        return f"{self.SERVE} {folder} --plugin sm12x {flags}"

    @pytest.mark.newest
    def test_v4_flash_0731_gets_dspark_on_two_cards(self, tmp_path):
        answer = ask(write_model(tmp_path, "v4-flash-0731"), "--tp", 2, "--strict")
        assert self.DSPARK in answer.command and "--host 127.0.0.1" in answer.command
        assert "--tool-call-parser" in answer.words and "--reasoning-parser" in answer.words
        # Owners load 79.4 GiB.
        assert answer.gibibytes("weight", "draft") == pytest.approx(79.4, rel=0.02)
        assert (
            sum(row["bytes"] for row in answer.memory["weights"]) == answer.memory["weight_bytes"]
        )

    @slow
    def test_it_finds_the_fewest_cards_and_says_how_to_open_the_server(self):
        text = printed("deepseek-v4-flash", "--gpu", "12.0")
        assert re.match(
            r".*: it starts, at TP 2\n\nTo serve it\n  .* deepseek-ai/DeepSeek-V4", text
        )
        assert "--host 0.0.0.0" in text and "\x1b" not in text and "Hooks" not in text

    @slow
    def test_v41s_tables_are_in_the_hosts_memory_which_four_sparks_lack(self, tmp_path):
        model = write_model(tmp_path, "v4.1-flash-whole")
        answer = ask(model, "--tp", 4)
        assert answer.verdict == "starts" and self.DSPARK in answer.command
        assert ("--engram-config" in answer.words) is (answer.name == "SGLang")
        assert 189 < 4 * answer.gibibytes("host") < 210
        assert "offloads" in ask(model, "--tp", 4, gpu=SPARKS).said("fatal")["does-not-fit"]

    @slow
    def test_what_does_not_fit_cannot_start(self, tmp_path):
        model = write_model(tmp_path, "v3.2-nvfp4")
        command = self.serve(model, f"{self.TP} 4 --quantization modelopt_fp4")
        answer = ask("--strict", "--", command, status=1)
        assert (answer.verdict, answer.command, answer.commands) == ("cannot start", None, [])
        assert "need about 5 such cards" in answer.said("fatal")["does-not-fit"]

    @slow
    def test_each_spark_gets_a_command_with_a_fraction_and_the_users_variables(self, tmp_path):
        model = write_format(tmp_path, "block")
        own = ask(write_model(tmp_path, "v4-flash-0731"), "--tp", 2, gpu=SPARKS)
        assert [
            words[words.index("--node-rank") + 1] for words in map(shlex.split, own.commands)
        ] == ["0", "1"]
        # A Spark's memory, and not this machine's.
        assert 90 < own.gibibytes("weight", "draft", "cache") < 102
        assert float(own.words[own.words.index(self.FRACTION) + 1]) <= 0.85
        command = f"SM12X_ALL_REDUCE=int8 {self.serve(model, f'{self.FRACTION} 0.88')}"
        assert ask_about(command, gpu=SPARKS).command == f"env {command}"
        risky = ask_about(self.serve(model, f"{self.FRACTION} 0.97"), gpu=SPARKS)
        assert risky.verdict == "starts with changes" and "0.97" not in risky.command

    @slow
    def test_a_fraction_that_is_too_low_is_changed_and_the_result_starts(self, tmp_path):
        flags = f"{self.TP} 2 {self.FRACTION} 0.5 --port=80"
        answer = ask_about(self.serve(write_model(tmp_path, "v4-flash"), flags))
        assert (
            list(answer.said("change")) == ["low-memory-fraction"] and "--port=80" in answer.words
        )
        assert ask_about(answer.command).verdict == "starts"

    def test_a_bad_flag_is_refused_in_the_engines_words_and_no_secret_is_printed(self, tmp_path):
        flags = "--api-key hunter1 --kv-cache-dtype fp16"
        command = self.serve(write_format(tmp_path, "block"), flags)
        assert re.search("stops: .*'fp16'.*'bfloat16'", *ask_about(command).said("fatal").values())
        assert list(ask_about(f"{command} --no-such-flag").said("fatal")) == ["bad-flag"]
        quoted = self.serve(tmp_path / "block", f"--api-key hunter1 {self.TP} hunter1")
        assert "hunter" not in printed("--gpu", "12.0", "-v", "--", quoted)

    @pytest.mark.newest
    def test_flags_that_leave_the_plugin_nothing_are_named_first(self, tmp_path):
        text = printed(
            "--gpu", "12.0", "--", self.serve(write_format(tmp_path, "block"), self.RULING_OUT)
        )
        flags = self.RULING_OUT.replace(" --", ", --")
        assert text.splitlines()[1].startswith(
            f"  The plugin's kernels run nothing, because of {flags}"
        )
        assert "layers on sm12x" not in text

    @slow
    @pytest.mark.parametrize(
        ("variable", "taken"),
        [
            ("", {"moe", "dense", "moe_block"}),
            ("SM12X_OPS=moe", {"moe"}),
            ("SM12X_OPS=none", set()),
        ],
    )
    def test_the_ops_that_were_asked_for(self, variable, taken, tmp_path):
        answer = ask_about(f"{variable} {self.serve(write_format(tmp_path, 'block'))}")
        assert answer.taken == taken and ("kernels-ruled-out" in answer.said()) is (not taken)

    @slow
    def test_a_later_pipeline_stage_is_built_too(self, tmp_path):
        model = write_model(tmp_path, "v3", num_hidden_layers=6)
        answer = ask_about(self.serve(model, "--pipeline-parallel-size 2"))
        # The first stage has only the three dense layers.
        assert answer.verdict == "starts" and "moe" in answer.taken
        assert answer.gibibytes("weight") > 30

    @pytest.mark.newest
    def test_a_format_that_the_files_do_not_have(self, tmp_path):
        model = write_checkpoint(tmp_path, "block")
        assert ask_about(self.serve(model)).tensors_checked
        config = json.loads((model / "config.json").read_text())
        config["quantization_config"]["weight_block_size"] = [64, 64]
        (model / "config.json").write_text(json.dumps(config))
        assert "tensor-mismatch" in ask_about(self.serve(model)).said("fatal")

    @slow
    @pytest.mark.parametrize("name", [*STORED_AS, "v4", "v4.1"])
    def test_sound_files_pass_whole_and_as_an_index(self, name, tmp_path):
        flags = f"{self.TP} 2"
        if name == "v4":
            model, flags = write_v4_checkpoint(tmp_path, 32, "mtp"), f"{flags} {self.MTP}"
        elif name == "v4.1":
            model, flags = write_v41_checkpoint(tmp_path / "model"), ""
        else:
            quantization = (CHANGES | RARER)[name]["quantization_config"]
            model = restate(write_checkpoint(tmp_path, "block"), quantization, STORED_AS[name])
        whole = ask_about(self.serve(model, flags))
        assert (whole.verdict, whole.tensors_checked) == ("starts", True), whole.said()
        only_an_index(model)
        assert ask_about(self.serve(model, flags)).verdict == "starts"

    @slow
    def test_a_drafter_that_the_files_do_not_have(self, tmp_path):
        model = write_v4_checkpoint(tmp_path, drafter="dspark", layers=4)
        for spoil in (lambda _: None, only_an_index):
            spoil(model)
            answer = ask_about(self.serve(model, self.MTP))
            assert list(answer.said("change")) == ["wrong-drafter"], answer.said()
            assert self.DSPARK in answer.command
            assert answer.tensors_checked or spoil is only_an_index

    @slow
    def test_a_config_that_the_engine_cannot_read(self, tmp_path):
        config = write_format(tmp_path, "block") / "config.json"
        config.write_text(config.read_text(), "utf-8-sig")
        assert "without a byte order mark" in ask(config.parent).said("fatal")["bad-config"]

    @slow
    def test_many_patterns_are_quick_and_an_endless_one_does_not_hang(self, tmp_path):
        def seconds_and_answer(*ignore):
            config = NVFP4 | dict(ignore=["lm_head", *ignore])
            model = write_model(tmp_path / str(len(ignore)), "v3", quantization_config=config)
            start, answer = time.monotonic(), ask(model, "--tp", 8)
            return time.monotonic() - start, answer

        usual, _ = seconds_and_answer()
        many, answer = seconds_and_answer(*(f"re:.*vision.{n}.*" for n in range(600)))
        assert answer.verdict == "starts" and many < 3 * usual
        endless, answer = seconds_and_answer(r"re:(\w+\.?)+\.gate$")
        assert endless < 3 * usual and answer.verdict != "not known"

    @slow
    def test_e5m2_is_refused_by_the_plugins_gate(self, tmp_path):
        model = write_format(tmp_path, "block", quantization_config=BLOCK | dict(fmt="e5m2"))
        assert "E5M2" in ask(model).said("fatal")["refused-by-a-gate"]

    @slow
    def test_a_nightlys_number_changes_nothing(self, tmp_path, monkeypatch):
        model = write_model(tmp_path, "v4-flash", num_hidden_layers=4)
        released = ask_about(self.serve(model))
        package = self.SERVE.split()[0]
        (info := tmp_path / "site" / f"{package}-0.1.dev20904.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {package}\nVersion: 0.1.dev20904\n"
        )
        monkeypatch.syspath_prepend(info.parent)
        nightly = ask_about(f"NIGHTLY=1 {self.serve(model)}")  # That takes another process.
        assert "0.1.dev20904" in nightly.said()["unsupported-engine"]
        assert (nightly.verdict, nightly.layers) == ("starts", released.layers)

    @slow
    def test_a_dry_run_that_breaks_gives_no_verdict(self, tmp_path, monkeypatch):
        package = self.SERVE.split()[0]
        (tmp_path / "site" / package).mkdir(parents=True)
        (tmp_path / "site" / package / "__init__.py").write_text("raise ValueError('no such card')")
        monkeypatch.syspath_prepend(tmp_path / "site")
        command = f"BROKEN=1 {self.serve(write_format(tmp_path, 'block'))}"
        answer = ask("--strict", "--", command, status=1)
        assert (answer.verdict, answer.command) == ("not known", None)
        assert "no such card" in answer.said("unknown")["dry-run-failed"]

    @slow
    def test_a_models_own_code_is_never_run_unasked(self, tmp_path):
        code = dict(AutoConfig="own.Config", AutoModelForCausalLM="own.Model")
        model = write_format(tmp_path, "block", model_type="own", auto_map=code)
        (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
        assert "--trust-remote-code" in ask(model).said("fatal")["needs-remote-code"]
        assert not (tmp_path / "ran").exists()
