import shlex
import sys
from pathlib import Path

import pytest

from sm12x_plugin.bench import server
from sm12x_plugin.bench.compare import run
from sm12x_plugin.cli import compare
from tests.support import stand_in_engine


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The folder of a model for the stand-in engine. Its servers must all have gone by the end."""
    monkeypatch.setattr(compare, "_ENGINES", {"pytest": stand_in_engine.Cli()})
    monkeypatch.setattr(run, "cards", lambda: [{"name": "A card", "driver": "580.1"}] * 2)
    monkeypatch.setattr(server, "_SECONDS_TO_STOP", 0.5)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("SM12X_PLUGIN", "1")
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "my model").mkdir()
    (folder / "pids").touch()
    yield folder
    for pid in (folder / "pids").read_text().split():
        status = Path("/proc", pid, "status")
        assert not status.exists() or "zombie" in status.read_text()


@pytest.fixture
def serve_command(model, tmp_path):
    """The start of a `vllm serve` command, whose program is the stand-in engine."""
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -m {stand_in_engine.__name__} "$@"\n')
    program.chmod(0o755)
    return shlex.join([str(program), "serve", str(model)])
