"""Doctor's verdicts, and the plugin's memory fraction, from the real SGLang."""

from tests.engines.doctor import ask_about
from tests.engines.verdicts import Verdicts, slow
from tests.formats import write_format
from tests.support.real_sizes import write_model


class TestSglang(Verdicts):
    SERVE, TP, FRACTION = "sglang serve --model-path", "--tp", "--mem-fraction-static"
    DSPARK = "--speculative-algorithm DSPARK"
    MTP = "--speculative-algorithm EAGLE --speculative-num-steps 1 --speculative-eagle-topk 1"
    MTP += " --speculative-num-draft-tokens 2"
    RULING_OUT = "--moe-runner-backend deep_gemm --fp8-gemm-backend triton"

    def test_a_default_fraction_that_would_not_hold_the_weights_is_raised(self, tmp_path):
        answer = ask_about(self.serve(write_model(tmp_path, "v3"), "--tp 8"))
        assert (
            answer.verdict == "starts"
            and "leave no GPU memory" in answer.said()["needs-the-plugin"]
        )
        # Half of what the weights leave, at 576 values of 16 bits for each of 61 layers.
        cache = answer.memory["cache_tokens"] * 61 * 576 * 2 / 2**30
        assert abs(cache - (93.5 - answer.gibibytes("weight")) / 2) < 0.3

    @slow
    def test_a_default_that_will_do_stays(self, tmp_path):
        command = self.serve(write_model(tmp_path, "v4-flash"), "--tp 2")
        ours, default = ask_about(command), ask_about(f"{command} {self.FRACTION} 0.861")
        assert abs(ours.gibibytes("cache") - default.gibibytes("cache")) < 0.2

    @slow
    def test_weights_that_leave_no_room_are_refused_before_they_load(self, tmp_path):
        answer = ask_about(self.serve(write_model(tmp_path, "v3", num_hidden_layers=70), "--tp 8"))
        assert "sm12x: the weights leave" in answer.said("fatal")["does-not-fit"]

    @slow
    def test_the_other_ways_to_write_a_command(self, tmp_path):
        model = write_format(tmp_path, "block")
        for start in ("sglang serve", "python -m sglang.launch_server --model"):
            answer = ask_about(f"{start} {model} --tensor-parallel-size 2 --plugin sm12x")
            assert (answer.verdict, answer.tp_size) == ("starts", 2)

    @slow
    def test_v4s_switches_are_reported(self, tmp_path):
        answer = ask_about(self.serve(write_model(tmp_path, "v4-flash", num_hidden_layers=4)))
        assert "SGLANG_OPT_USE_TOPK_V2" in {row["variable"] for row in answer.settings}
        (wo_a,) = (row for row in answer.layers if row["layer"] == "dense, FP8")
        assert (wo_a["without_plugin"], wo_a["with_plugin"]) == ("torch", "sm12x")
