"""Two ranks of the trained model, with the INT8 all-reduce and without."""

import contextlib
import re

from tests.gpu import trained

_MOST_ERROR = 1.25


def assert_it_is_nearly_as_close(two_ranks, model, folder, *flags):
    """Returns the log of the one with INT8."""
    flags += "--plugin", "sm12x"
    groups = {
        "without": two_ranks(model, folder / "without.log", *flags),
        "with": two_ranks(model, folder / "with.log", *flags, SM12X_ALL_REDUCE="int8"),
    }
    with contextlib.ExitStack() as stack:
        for server in groups["without"] + groups["with"]:
            stack.callback(server.close)
        judge = trained.judge(model)
        without, with_int8 = (_errors(judge, group[0]) for group in groups.values())
    print(f"In batches and singly: {without} without INT8, and {with_int8} with it")
    assert all(a != b <= _MOST_ERROR * a for a, b in zip(without, with_int8, strict=True))
    log = groups["with"][0].log.read_text()
    assert re.search("INT8 all-reduces so far: 100$", log, re.MULTILINE)
    assert "INT8" not in groups["without"][0].log.read_text()
    return log


def _errors(judge, server):
    """Only prefill sends INT8. A single text is small enough for a CUDA graph."""
    server.wait_until_ready()
    together = server.prompt_scores(judge.texts)
    singly = [server.prompt_scores([text])[0] for text in judge.texts[:16]]
    return [round(judge.error(judge.texts[: len(s)], s), 5) for s in (together, singly)]
