"""Doctor beside a real engine, which all tests of a process share one import of."""

import contextlib
import io
import json
import os
import shlex
import types
from unittest import mock

from sm12x_plugin.cli import main
from sm12x_plugin.doctor import asker
from sm12x_plugin.doctor.dry_run import process
from sm12x_plugin.doctor.dry_run.outcome import Failure, Step

# Each stands for as many as it takes.
CARDS, SPARKS = "12.0", "Spark"


def _attempt_and_check(driver, machine, request):
    """A layer that its kernel would reject at the first batch makes the verdict "not known"."""

    def run(start, request):
        from sm12x_plugin.doctor.dry_run.start import FinishedError
        from tests.engines import rejections

        with contextlib.suppress(FinishedError):
            driver.run(start, request)
        if not request.is_stock and (found := rejections.of_models(start.models, driver.describe)):
            start.outcome.failure = Failure(Step.BUILD, f"rejected: {found}", is_refusal=False)

    return process.attempt(driver._replace(run=run), machine, request)


# The latest two, as each process holds over a gigabyte.
_runners = {}


def _runner(engine, machine, variables):
    kept = {name: value for name, value in variables.items() if name != "TMPDIR"}
    key = engine, machine, tuple(kept.items())
    runner = _runners[key] = _runners.pop(key, None) or process.DryRunner(engine, machine, kept)
    runner.attempt = _attempt_and_check
    if len(_runners) > 2:
        _runners.pop(next(iter(_runners))).close()
    return types.SimpleNamespace(run=runner.run, close=lambda: None)


def printed(*arguments, status=0):
    """Run doctor in a shell that has none of the variables that the engines' tests set."""
    prefixes = "VLLM_", "SGLANG_", "SM12X_"
    clean = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    clean["XDG_CACHE_HOME"] = os.environ["SM12X_CACHE_DIR"]
    with (
        mock.patch.dict(os.environ, clean, clear=True),
        mock.patch.object(asker, "DryRunner", _runner),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        assert main(["doctor", *map(str, arguments)]) == status
    return out.getvalue()


class Answer(types.SimpleNamespace):
    """The installed engine's part of a report."""

    def said(self, *severities):
        return {
            trap["name"]: f"{trap['problem']} {trap['remedy']}"
            for trap in self.traps
            if trap["severity"] in severities or not severities
        }

    @property
    def words(self):
        return shlex.split(self.command)

    @property
    def taken(self):
        return {row["layer"] for row in self.layers if row["with_plugin"] == "sm12x"}

    def gibibytes(self, *keys):
        return sum(self.memory[f"{key}_bytes"] for key in keys) / 2**30


def ask(*arguments, gpu=CARDS, status=0):
    report = json.loads(printed("--json", "--gpu", gpu, *arguments, status=status))
    (engine,) = report["engines"].values()
    ranks = report["model"] and report["model"]["tensor_parallel_size"]
    return Answer(**engine | dict(traps=report["traps"] + engine["traps"]), tp_size=ranks)


def ask_about(command, **options):
    """Ask about a user's own command."""
    return ask("--", command, **options)
