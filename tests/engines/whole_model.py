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
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest

from sm12x_plugin.checkpoint import files
from sm12x_plugin.cli import main
from sm12x_plugin.policy.memory import GIB, weights_of
from tests.support import real_sizes

# What CUDA reports of an RTX PRO 6000 and of a DGX Spark.
MEMORY = {"12.0": int(95.0 * GIB), "12.1": int(119.7 * GIB)}
COUNTS = (1, 2, 4, 8)
# Without --configs: the counts at which a model's shards differ in kind.
_OWN = {
    "12.0": {
        "v3": [8],
        "v3.2": [8],
        "v3.2-nvfp4": [8],
        "v4-flash": [2, 8],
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


def cases(config):
    if (root := config.getoption("configs")) is None:
        return [
            pytest.param(Case(card, name, n), id=f"{name}-tp{n}-{card}", marks=_tier(card, name))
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
        for n in COUNTS
        if _may_fit(folder, n, card)
    ]


def _tier(card, name):
    return [] if card == "12.0" and name in ("v3", "v3.2") else [pytest.mark.newest]


def estimate(folder, ranks):
    return weights_of(files.load(str(folder)).model, ranks, ranks)


def _may_fit(folder, ranks, card):
    with contextlib.suppress(files.CheckpointError):  # The engine is to refuse these.
        if weights := estimate(folder, ranks):
            return weights.least < MEMORY[card]
    return True


def folder_of(case, root):
    return case.model if isinstance(case.model, Path) else real_sizes.write_model(root, case.model)


def ask_doctor(engine, folder, case):
    """Its rows for the layers, and its command's words."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main(
            ["doctor", str(folder), "--gpu", case.card, "--tp", str(case.ranks), "--json"]
        )
    assert status == 0
    report = json.loads(out.getvalue())["engines"][engine]
    return report["layers"], shlex.split(report["command"])


def is_refused(built, case, build_without_plugin):
    """Before any weights load: by the plugin, or by an engine that cannot build the config."""
    if built.error is None:
        return False
    assert isinstance(case.model, Path), built.error
    last_line = built.error.splitlines()[-1]
    if not last_line.startswith("ValueError: sm12x:"):
        assert "tests/" not in built.error.rpartition("  File ")[2], built.error
        assert (build_without_plugin().error or "\n").splitlines()[-1] == last_line, built.error
    warnings.warn(f"{case.model.name} at TP {case.ranks} is refused: {last_line}", stacklevel=1)
    return True


def without_plugin(command):
    return [word for word in command if word not in ("--plugin", "sm12x")]


def assert_doctor_named(kernels, rows, family_of):
    """Rows after the first of a kind are called "dense, NVFP4" and so on."""
    named = {(row["layer"].partition(",")[0], row["with_plugin"]) for row in rows}
    named -= {("dense", "torch"), ("moe", "unquantized")}
    built = {(kernel.layer, family_of(kernel.name)) for kernel in kernels}
    assert built == named, f"the engine built {built}, and doctor named {named}"


def assert_estimate_holds(built, folder, ranks):
    """To within the size of a small cache, as the engines pad and widen some layers."""
    if weights := estimate(folder, ranks):
        assert weights.least <= built.weight_bytes <= weights.most + GIB, weights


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
