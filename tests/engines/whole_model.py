"""Doctor's own command for a model of real size, through the engine to every layer's kernel."""

from pathlib import Path

import pytest

from sm12x_plugin.checkpoint import files
from tests.engines.doctor import CARDS, SPARKS, ask
from tests.support import real_sizes

# Without --configs: the counts at which a model's shards differ in kind.
_OWN = {
    CARDS: {"v3": [8], "v3.2": [8], "v3.2-nvfp4": [8], "v4-flash": [2, 8], "v4.1-flash": [2, 4, 8]},
    SPARKS: {"v3.2": [8], "v4-flash": [2], "v4.1-flash": [4]},
}


def cases(config):
    if (root := config.getoption("configs")) is None:
        return [
            pytest.param((gpu, name, n), id=f"{name}-tp{n}-{gpu}", marks=_tier(gpu, name, n))
            for gpu, models in _OWN.items()
            for name, counts in models.items()
            for n in counts
        ]
    folders = sorted(file.parent for file in Path(root).resolve().glob("*/config.json"))
    if not folders:
        raise pytest.UsageError(f"--configs: no folder in {root} has a config.json")
    return [
        pytest.param((gpu, folder, n), id=f"{folder.name}-{f'tp{n}' if n else 'fewest'}-{gpu}")
        for gpu, n in ((CARDS, None), (CARDS, 8), (SPARKS, None))
        for folder in folders
    ]


def _tier(gpu, name, ranks):
    if (gpu, name, ranks) == (CARDS, "v4.1-flash", 4):
        return []
    return [pytest.mark.newest, pytest.mark.exhaustive]


def assert_it_starts_or_is_refused(case, root):
    """Only a config from outside may be refused, and the refusal has to be the engine's."""
    gpu, model, ranks = case
    folder = model if isinstance(model, Path) else real_sizes.write_model(root, model)
    answer = ask(folder, *(("--tp", ranks) if ranks else ()), gpu=gpu)
    print(f"{folder.name}, {gpu}, TP {answer.tp_size}: {answer.verdict} {answer.said('fatal')}")
    if isinstance(model, Path) and answer.verdict == "cannot start":
        assert answer.command is None and answer.said("fatal")
        return
    assert answer.verdict == "starts", answer.said()
    assert answer.memory["cache_tokens"] > 0
    assert isinstance(model, Path) or "dense" in answer.taken
    described = files.load(str(folder)).model
    has_drafter = bool(described.dspark_tokens or described.has_mtp)
    assert bool(answer.memory["draft_bytes"]) is (has_drafter and "no-drafts" not in answer.said())
