"""A server that races its layers, and one that then hands them over between two graph sizes."""

import collections
import contextlib
import json
import re

from sm12x_plugin.core import tuning
from tests.gpu import trained
from tests.gpu.judge import MOST_ERROR


def racing_in(folder):
    return {"SM12X_DISABLE": "", "SM12X_CACHE_DIR": str(folder / "cache")}


def assert_both_are_as_close_as_stock(engine, model, folder):
    """`engine` is a class of server. Returns the second one's log. The card has to be idle."""

    def start(name, *flags):
        servers[name] = engine(model, folder / f"{name}.log", *flags, **racing_in(folder))
        stack.callback(servers[name].close)
        return servers[name]

    with contextlib.ExitStack() as stack:
        servers = {}
        first = start("raced", "--plugin", "sm12x")
        first.wait_until_ready()
        (path,) = (folder / "cache").glob("sm*.json")
        stored = _with_the_handover_after_5_tokens(path, first.log.read_text())
        start("stock"), start("second", "--plugin", "sm12x")
        ratios = trained.judge(model).ratios_to_stock(servers)
        assert max(*ratios("raced"), *ratios("second")) <= MOST_ERROR
    log = servers["second"].log.read_text()
    assert all(re.search(f"{op} .* runs on .* 1 to 5 tokens", log) for op in ("MoE", "linear"))
    assert path.read_text() == stored, "the second start timed something"
    assert "was not raced" not in first.log.read_text()
    return log


def assert_two_ranks_reach_one_verdict(two_ranks, model, folder):
    """The card has to be idle."""
    ranks = two_ranks(model, folder / "ours.log", "--plugin", "sm12x", **racing_in(folder))
    with contextlib.ExitStack() as stack:
        for rank in ranks:
            stack.callback(rank.close)
        ranks[0].wait_until_ready()
    logs = "".join(rank.log.read_text() for rank in ranks)
    choices = collections.Counter(re.findall(r"sm12x: (.* runs .*)", logs))
    assert set(choices.values()) == {2} and "was not raced" not in logs, choices
    (path,) = (folder / "cache").glob("sm*.json")
    layers = {timing.layer for timing in tuning.read(path).timings}
    assert len(layers) >= sum("runs on" in choice for choice in choices) > 2, "entries were lost"


def _with_the_handover_after_5_tokens(path, log):
    content = json.loads(path.read_text())
    for timing in content["timings"]:
        assert {1, 16} < set(timing["tokens"]) and f"| {timing['layer']} " in log
        timing.update(tokens=[4, 8], plugin_microseconds=[10, 20], engine_microseconds=[20, 10])
    path.write_text(text := json.dumps(content))
    return text
