"""The metrics and `sm12x compare`, on real servers."""

import contextlib

from tests.gpu import operating, real_model
from tests.gpu.serving import running
from tests.gpu.sglang.server import Sglang
from tests.support.checkpoints import write_checkpoint

ON = "--plugin", "sm12x"


def test_the_metrics_show_our_kernels(tmp_path):
    model = write_checkpoint(tmp_path / "model", "block")
    with contextlib.closing(Sglang(model, tmp_path / "ours.log", "--enable-metrics", *ON)) as ours:
        ours.wait_until_ready()
        operating.assert_its_metrics_show_our_kernels(ours, ranks=1)


def test_compare_measures_a_real_model_with_drafts(tmp_path):
    real_model.write(model := tmp_path / "model", "block-fp8")
    flags = "--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", model
    flags += "--speculative-num-steps", "3", "--speculative-num-draft-tokens", "4"
    flags += "--speculative-eagle-topk", "1", "--max-running-requests", "2", "--enable-metrics"
    groups = {
        name: [Sglang(model, tmp_path / f"{name}.log", *flags, *own, takes_text=True)]
        for name, own in (("stock", ()), ("ours", ON))
    }
    with running(groups) as servers:
        operating.assert_compare_measures_both(*servers.values(), tmp_path, drafts=3)
