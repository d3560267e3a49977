"""What an operator does with a running server of either engine: scrapes it, and compares it."""

import collections
import json

from prometheus_client.parser import text_string_to_metric_families

from sm12x_plugin import __version__
from tests.gpu.command import sm12x


def assert_its_metrics_show_our_kernels(server, ranks):
    """Every rank has to show the same (layer, tokens, kernel) rows, and no failed check."""
    samples, kernels = collections.defaultdict(list), collections.defaultdict(set)
    for family in text_string_to_metric_families(server.text("/metrics")):
        samples[family.name] += family.samples
    for _, labels, *_ in samples["sm12x_kernel"]:
        kernels[int(labels["rank"])].add((labels["layer"], labels["tokens"], labels["kernel"]))
    print(*sorted(kernels[0]), sep="\n")
    assert [each.labels["version"] for each in samples["sm12x_info"]] == [__version__] * ranks
    assert [each.value for each in samples["sm12x_failed_checks"]] == [0] * ranks
    assert kernels == dict.fromkeys(range(ranks), kernels[0])
    assert any(kernel.startswith("sm12x") for *_, kernel in kernels[0])


def assert_compare_measures_both(stock, ours, folder, drafts):
    """Both serve a real model that drafts for itself, so most drafts are accepted."""
    for server in (stock, ours):
        server.wait_until_ready()
    flags = "--baseline", stock.url, "--candidate", ours.url, "--report", folder / "report.md"
    loads = "--waves", "6", "--loads", "1:128:64", "2:128:64", "1:8192:1"
    report = json.loads(sm12x("compare", *flags, *loads, "--json"))
    print((folder / "report.md").read_text())
    for side in ("stock", "plugin"):
        *decodes, prefill = report[side]["loads"].values()
        assert all(drafts / 2 < load["tokens_a_step"] <= drafts + 1 for load in decodes)
        assert prefill["prompt_tokens"] > 1000 and prefill["seconds_to_first_token"] > 0
        assert bool(report[side]["log"]) is (side == "plugin")
    # In block FP8, each side is about 0.07 from float32.
    assert 0 < report["log_probabilities"]["mean_difference"] < 0.2
    assert len(report["verdicts"]) == 3
