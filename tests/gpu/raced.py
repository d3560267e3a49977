"""A server that races its layers, and one that then hands them over between two graph sizes."""

import contextlib
import json
import re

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


def _with_the_handover_after_5_tokens(path, log):
    content = json.loads(path.read_text())
    for timing in content["timings"]:
        assert {1, 16} < set(timing["tokens"]) and f"  {timing['layer']}  " in log
        timing.update(tokens=[4, 8], plugin_microseconds=[1, 2], engine_microseconds=[2, 1])
    path.write_text(text := json.dumps(content))
    return text
