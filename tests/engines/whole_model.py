"""From doctor's command to a whole model on `meta`: what both engines' tests share."""

import contextlib
import functools
import io
import json
import multiprocessing
import os
import resource
import shlex
import traceback
from pathlib import Path
from typing import NamedTuple

import pytest

from sm12x_plugin.cli import main
from sm12x_plugin.engines.command import HEAD
from sm12x_plugin.policy.deployment import UNKNOWN
from sm12x_plugin.policy.memory import GIB, SMALLEST_RESERVE, UNIFIED_SHARE
from tests.support import real_sizes
from tests.support.checkpoints import VOCABULARY, write_tokenizer

# What CUDA reports of an RTX PRO 6000 and of a DGX Spark.
MEMORY = {"12.0": int(95.0 * GIB), "12.1": int(119.7 * GIB)}
COUNTS = {"12.0": range(1, 9), "12.1": (1, 2, 4)}
# Without --configs: the counts at which a model's shards differ in kind, or it does not start.
_OWN = {
    "12.0": {
        "v3": [8],
        "v3.2": [8],
        "v3.2-nvfp4": [8],
        "v4-flash": [1, 2, 3, 8],
        "v4.1-flash": [2, 4, 8],
    },
    "12.1": {"v3.2": [8], "v4-flash": [2], "v4.1-flash": [4]},
}


class Case(NamedTuple):
    card: str
    # A folder, or a name from real_sizes.py.
    model: Path | str
    ranks: int


class Kernel(NamedTuple):
    # "moe" or "dense".
    layer: str
    name: str
    sizes: tuple[int, int]
    # Why it would fail on this layer and card.
    rejection: str | None = None


class Built(NamedTuple):
    kernels: frozenset[Kernel] = frozenset()
    weight_bytes: int = 0
    # The engine's resolved settings, of those that a test looks at.
    settings: dict | None = None
    error: str | None = None
    # Those of the model for speculative decoding.
    draft_kernels: frozenset[Kernel] = frozenset()

    @property
    def rejected(self):
        return [kernel for kernel in self.kernels | self.draft_kernels if kernel.rejection]


def cases(config):
    if (root := config.getoption("configs")) is None:
        return [
            pytest.param(Case(card, name, n), id=f"{name}-tp{n}-{card}", marks=_tier(card, name, n))
            for card, models in _OWN.items()
            for name, counts in models.items()
            for n in counts
        ]
    folders = sorted(file.parent for file in Path(root).resolve().glob("*/config.json"))
    if not folders:
        raise pytest.UsageError(f"--configs: no folder in {root} has a config.json")
    return [
        pytest.param(Case(card, folder, n), id=f"{folder.name}-tp{n}-{card}")
        for card in MEMORY
        for folder in folders
        for n in COUNTS[card]
    ]


def _tier(card, name, ranks):
    if (card, name) == ("12.0", "v3"):
        return []
    is_exhaustive = (card, name, ranks) != ("12.0", "v4.1-flash", 4)
    return [pytest.mark.newest] + [pytest.mark.exhaustive] * is_exhaustive


def folder_of(case, root):
    """With a tokenizer, which the reasoning parsers look their tags up in."""
    if isinstance(case.model, Path):
        folder = root / case.model.name
        folder.mkdir()
        for file in case.model.glob("*config.json"):
            (folder / file.name).symlink_to(file)
    else:
        folder = real_sizes.write_model(root, case.model)
    words = ["<think>", "</think>", "<mm:think>", "</mm:think>"]
    # Engram's hashes depend on the number of words.
    text = json.loads((folder / "config.json").read_text()).get("text_config", {})
    missing = text.get("engram_compressed_vocab_size", 0) - VOCABULARY - len(words)
    return write_tokenizer(folder, *words, vocabulary=VOCABULARY + max(missing, 0))


def ask_doctor(engine, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(["doctor", "--json", *map(str, arguments)]) == 0
    return json.loads(out.getvalue())["engines"][engine]


def split(command):
    """Its words, and the variables in front of them."""
    words, variables = shlex.split(command.replace(HEAD, "127.0.0.1")), {}
    while words[0] == "env" or "=" in words[0]:
        name, equals, value = words.pop(0).partition("=")
        variables |= {name: value} if equals else {}
    return words, variables


def assert_it_starts(built, report, card, family_of):
    assert built.error is None, built.error
    assert built.rejected == []
    assert_doctor_named(built.kernels, report["layers"], family_of)
    if report["memory"] is None:
        assert "unchecked-memory" in [trap["name"] for trap in report["traps"]]
        return
    assert report["memory"]["weight_bytes"] == pytest.approx(built.weight_bytes, rel=0.02)
    assert _fits(built, card)
    assert bool(built.draft_kernels) <= bool(report["memory"]["draft_bytes"])


def assert_none_starts(builds, card):
    """Of the layouts that a user could try. One that does not fit fails in every layout."""
    for built in builds:
        if built.error:
            assert "/tests/" not in built.error.rpartition("  File ")[2], built.error
        elif not _fits(built, card):
            return
        else:
            assert built.rejected, f"it builds, with {built.weight_bytes / GIB:.1f} GiB of weights"


def _fits(built, card):
    share = UNIFIED_SHARE if card == "12.1" else 1
    return built.weight_bytes + SMALLEST_RESERVE < share * MEMORY[card]


def assert_doctor_named(kernels, rows, family_of):
    """Rows after the first of a kind are called "dense, NVFP4" and so on."""
    named = {(row["layer"].partition(",")[0], row["with_plugin"]) for row in rows}
    named -= {("dense", "torch"), ("moe", "unquantized")}
    built = {(kernel.layer, family_of(kernel.name)) for kernel in kernels}
    # Where doctor says that it does not know, the kernel only has to take its layer.
    unknown = {layer for layer, kernel in named if kernel == UNKNOWN}
    built, named = ({pair for pair in each if pair[0] not in unknown} for each in (built, named))
    assert built == named, f"the engine built {built}, and doctor named {named}"


def weight_bytes(model):
    return sum(p.numel() * p.element_size() for p in model.parameters())


def _limit_memory():
    """A model that escapes `meta` then fails its test, and not the machine."""
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, (pages * resource.getpagesize() + 5 * GIB,) * 2)


def in_a_fork(build):
    """An engine builds one model a process, and takes longer to import than to build it."""

    @functools.wraps(build)
    def forked(command, environment):
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)

        def run():
            try:
                _limit_memory()
                os.environ.update(environment)
                sender.send(build(command))
            except (Exception, SystemExit):
                sender.send(Built(error=traceback.format_exc()))

        child = context.Process(target=run)
        child.start()
        sender.close()
        try:
            return receiver.recv()
        finally:
            child.join()

    return forked
