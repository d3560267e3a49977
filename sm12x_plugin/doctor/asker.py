"""Puts commands to one engine's dry run, and remembers the answers."""

import json
import os
import sys
import tempfile
from pathlib import Path

from sm12x_plugin.checkpoint.presets import Preset
from sm12x_plugin.commands.base import HEAD, LOOPBACK
from sm12x_plugin.commands.serve import Command
from sm12x_plugin.doctor.dry_run.outcome import Machine, Outcome, Request
from sm12x_plugin.doctor.dry_run.process import DryRunner


class Asker:
    """Puts commands with the same variables to one engine. Close it to end the engine's process."""

    def __init__(self, command: Command, machine: Machine, preset: Preset | None = None) -> None:
        self.machine, self._preset = machine, preset
        self._engine = command.cli.engine
        self._scratch = tempfile.TemporaryDirectory(prefix="sm12x-doctor-")
        variables = dict(command.variables) | {"TMPDIR": self._scratch.name}
        self._runner = DryRunner(self._engine, machine, variables)
        self._answers: dict[Request, Outcome] = {}
        if preset:
            (folder := Path(self._scratch.name, "preset")).mkdir()
            (folder / "config.json").write_text(json.dumps(preset.config))

    def ask(self, why: str, command: Command, with_stock: bool = False) -> list[Outcome]:
        """Return the command's outcome, and if asked, its outcome without the plugin."""
        requests = [Request(self._arguments(command))]
        requests += [Request(self._arguments(command.without("--plugin")), True)] * with_stock
        if new := [request for request in requests if request not in self._answers]:
            waits = "" if self._answers else " (its import takes about 20 s)"
            print(f"Asking {self._engine.title} about {why}{waits} ...", file=sys.stderr)
            for request, first in zip(new, self._run(new), strict=True):
                self._answers[request] = self._with_later_stages(request, first)
        return [self._answers[request] for request in requests]

    def close(self) -> None:
        self._runner.close()
        self._scratch.cleanup()

    def _arguments(self, command: Command) -> tuple[str, ...]:
        stand_ins = {self._preset.name: f"{self._scratch.name}/preset"} if self._preset else {}
        return tuple(stand_ins.get(w, w).replace(HEAD, LOOPBACK) for w in command.on_node(0))

    def _run(self, requests: list[Request]) -> list[Outcome]:
        width = min(len(os.sched_getaffinity(0)), 4)
        batches = (requests[n : n + width] for n in range(0, len(requests), width))
        return [outcome for batch in batches for outcome in self._runner.run(*batch)]

    def _with_later_stages(self, request: Request, first: Outcome) -> Outcome:
        """Return the first failure of any pipeline stage, or else the one with the least room."""
        stages = range(1, first.settings.pp_size if first.settings and not first.failure else 0)
        outcomes = [first, *self._run([request._replace(pipeline_stage=n) for n in stages])]
        if failed := next((outcome for outcome in outcomes if outcome.failure), None):
            return failed
        tightest = min(outcomes, key=lambda each: (each.memory and each.memory.cache_tokens) or 0)
        tightest.layers = [layer for outcome in outcomes for layer in outcome.layers]
        return tightest
