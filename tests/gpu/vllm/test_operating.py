"""The metrics, `sm12x compare` and `sm12x prepare`, on real servers."""

import contextlib
import re

from tests.gpu import operating, raced, real_deepseek, v4
from tests.gpu.command import sm12x
from tests.gpu.serving import running
from tests.gpu.vllm.server import LIMITS, Vllm, two_ranks
from tests.gpu.vllm.test_real_block import DRAFTS, drafting_for_itself
from tests.gpu.vllm.test_v4 import FLAGS, ON
from tests.support.checkpoints import write_checkpoint
from tests.support.v4_checkpoint import write_v4_checkpoint


def test_the_metrics_show_both_ranks(tmp_path):
    model = write_checkpoint(tmp_path / "model", "block")
    with running({"ours": two_ranks(model, tmp_path / "ours.log", *ON)}) as servers:
        servers["ours"].wait_until_ready()
        operating.assert_its_metrics_show_our_kernels(servers["ours"], ranks=2)


def test_compare_measures_a_real_model_with_drafts(tmp_path):
    real_deepseek.write(model := tmp_path / "model")
    with drafting_for_itself(model, tmp_path) as servers:
        operating.assert_compare_measures_both(*servers.values(), tmp_path, drafts=DRAFTS)


def test_a_start_from_a_prepared_cache_times_nothing_and_chooses_alike(tmp_path):
    """The card has to be idle."""
    model = write_v4_checkpoint(tmp_path, drafter="dspark")
    flags = *FLAGS, "--speculative-config", '{"method": "dspark", "num_speculative_tokens": 5}'
    variables = raced.racing_in(tmp_path) | dict(SM12X_FORCE="1", VLLM_DEEP_GEMM_WARMUP="skip")
    given = [f"{name}={value}" for name, value in variables.items()]
    weights = (model / "model.safetensors").rename(tmp_path / "aside")
    prepared = sm12x("prepare", "--", *given, "vllm", "serve", model, *LIMITS, *flags)
    print(prepared)
    weights.rename(model / "model.safetensors")

    def contents():
        return {path: path.read_bytes() for path in tmp_path.glob("cache/**/*") if path.is_file()}

    before = contents()
    for path in (*before, tmp_path / "cache"):
        path.chmod(0o555)
    server = Vllm(model, tmp_path / "later.log", *flags, *ON, deep_gemm=True, **variables)
    with contextlib.closing(server):
        server.wait_until_ready()
        assert all(server.generate(v4.texts([3, 600])))
        operating.assert_its_metrics_show_our_kernels(server, ranks=1)
    log = server.log.read_text()
    assert "sm12x: timing" in prepared and not re.search("sm12x: timing|was not raced", log)
    choices = [set(re.findall(r"sm12x: (.* runs .*)", text)) for text in (prepared, log)]
    assert choices[0] == choices[1] and contents() == before
