"""Starts each server in turn, and has the engine's own benchmark client drive it."""

import contextlib
import json
import math
import os
import re
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from sm12x_plugin import __version__
from sm12x_plugin.bench.compare.server import Server, ServerError
from sm12x_plugin.comm.topology import slots
from sm12x_plugin.commands.base import Cli, Load
from sm12x_plugin.core import settings
from sm12x_plugin.core.packages import installed_versions
from sm12x_plugin.core.process import ProcessGroup
from sm12x_plugin.core.secrets import Secrets

SCHEMA_VERSION = 1
Report = dict[str, Any]

# The first wave of requests only warms the server up.
_WAVES = 5
_LOADS = {
    "decode, 1 request": Load(1, _WAVES, 128, 256),
    "decode, 4 requests": Load(4, _WAVES, 128, 256),
    "decode, 16 requests": Load(16, _WAVES, 128, 256),
    "prefill": Load(1, _WAVES, 8192, 2),
}
# The short ones are few enough tokens for the kernels that decode.
_TEXTS = (
    "Water boils at 100 degrees.",
    "The capital of France is Paris.",
    "import os\nimport sys\n",
    "def mean(values):\n"
    '    """Return the average of a list of numbers."""\n'
    "    if not values:\n"
    '        raise ValueError("the list is empty")\n'
    "    return sum(values) / len(values)\n",
    "A river begins as rain on high ground. Small streams join one another on their way down, and "
    "each carries a little sand and gravel with it. Where the land is steep, the water is quick "
    "and cuts a narrow valley. Where the land is flat, it slows, drops what it has carried, and "
    "wanders from side to side. Farmers have always settled on those plains, because every flood "
    "leaves new soil behind. Towns grew at the places where the river could be crossed, and ports "
    "grew where it met the sea. Many of the largest cities in the world still stand there.",
)


def cards() -> list[dict[str, str]]:
    """Return each card's name and driver. Raises OSError."""
    return [{"name": slot.name, "driver": slot.driver} for slot in slots()]


def compare(cli: Cli, model: str, flags: Sequence[str], logs: Path) -> Report:
    """Measure both servers. One that fails has a problem in place of its results."""
    secrets = Secrets()
    secrets.note_environment()
    report: Report = {
        "schema_version": SCHEMA_VERSION,
        "cards": cards(),
        "versions": {"sm12x-plugin": __version__} | installed_versions(),
        "command": secrets.hide_flags([*cli.SERVE, model, *flags]),
        "variables": {name: os.environ[name] for name in settings.VARIABLES if name in os.environ},
    }
    scores = {}
    with _scrubbed(logs, secrets), tqdm(total=2 * (len(_LOADS) + 2), unit="step") as progress:
        for side, more in (("stock", ()), ("plugin", ("--plugin", "sm12x"))):
            report[side] = {"problem": None, "loads": {}}
            progress.set_description(f"{side}: starting")
            command = [sys.executable, "-m", *cli.SERVER, model, *flags, *more]
            with contextlib.closing(
                Server(command, _environment(), logs / f"{side}.log")
            ) as server:
                try:
                    server.wait_until_ready()
                    served = server.ask("/v1/models")["data"][0]
                    progress.update()
                    for seed, (name, load) in enumerate(_LOADS.items()):
                        progress.set_description(f"{side}: {name}")
                        load = _fitted(load, served.get("max_model_len"))._replace(seed=seed)
                        client = cli.client(server.url, model, served["id"], tuple(flags), load)
                        report[side]["loads"][name] = _drive(client, load, logs / f"{side}-{seed}")
                        progress.update()
                    progress.set_description(f"{side}: log-probabilities")
                    scores[side] = _scores(server, served["id"])
                    progress.update()
                except ServerError as error:
                    report[side]["problem"] = secrets.scrub(str(error))
    report["log_probabilities"] = _differences(**scores) if len(scores) == 2 else None
    report["plugin"]["log"] = _plugins_lines(logs / "plugin.log")
    return report


@contextlib.contextmanager
def _scrubbed(logs: Path, secrets: Secrets) -> Iterator[None]:
    """Take the secrets out of a log, which has the engine's arguments and may stay behind."""
    try:
        yield
    finally:
        for log in logs.iterdir():
            log.write_text(secrets.scrub(log.read_text(errors="replace")))


def _environment() -> dict[str, str]:
    """Return the servers' variables, in which only the flag can enable the plugin."""
    kept = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
    direct = {name: f"127.0.0.1,{kept.get(name, '')}" for name in ("no_proxy", "NO_PROXY")}
    return kept | direct | {settings.PLUGIN: "0"}


def _fitted(load: Load, context: int | None) -> Load:
    """Fit a load to the context. A random prompt may grow as it is decoded and encoded again."""
    room = int(0.9 * context) if context else sys.maxsize
    output = min(load.output, room // 2)
    return load._replace(prompt=min(load.prompt, room - output), output=output)


def _drive(client: Sequence[str], load: Load, stem: Path) -> Report:
    """Run the benchmark client, whose words end with the flag for its file of results."""
    results, log = stem.with_suffix(".json"), stem.with_suffix(".log")
    with log.open("w") as file:
        command = [sys.executable, "-m", *client, str(results)]
        group = ProcessGroup(command, env=_environment(), stdout=file, stderr=file)
    with contextlib.closing(group):
        if group.leader.wait() or not results.exists():
            raise ServerError("The benchmark client failed", log)
    found = json.loads(results.read_text())
    if failure := next(filter(None, found["errors"]), None):
        raise ServerError(f"A request failed: {failure.strip()[-300:]}", log)
    if load.output > 2:
        pairs = zip(found["output_lens"], found["itls"], strict=True)
        counts, seconds = zip(*((count - 1, sum(gaps)) for count, gaps in pairs), strict=True)
    else:
        counts, seconds = found["input_lens"], found["ttfts"]
    waves = [slice(at, at + load.requests) for at in range(0, len(counts), load.requests)][1:]
    if not all(sum(seconds[wave]) for wave in waves):
        raise ServerError("The server streamed no text to time", log)
    rates = [load.requests * sum(counts[wave]) / sum(seconds[wave]) for wave in waves]
    spread = {"median": statistics.median(rates), "least": min(rates), "most": max(rates)}
    return {
        "requests": load.requests,
        "prompt_tokens": load.prompt,
        "output_tokens": load.output,
        "tokens_per_second": {name: round(rate, 1) for name, rate in spread.items()},
    }


def _scores(server: Server, name: str) -> list[float]:
    """Return the fixed texts' log-probabilities, without each one's first and generated token."""
    request = {"model": name, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    replies = (server.ask("/v1/completions", request | {"prompt": text}) for text in _TEXTS)
    found = [
        p for reply in replies for p in reply["choices"][0]["logprobs"]["token_logprobs"][1:-1]
    ]
    if not found or not all(score is not None and math.isfinite(score) for score in found):
        raise ServerError("The server's log-probabilities are missing or not numbers", server.log)
    return found


def _differences(stock: list[float], plugin: list[float]) -> Report:
    differences = [abs(a - b) for a, b in zip(stock, plugin, strict=True)]
    return {
        "tokens": len(differences),
        "mean_difference": statistics.fmean(differences),
        "largest_difference": max(differences),
        "stock_mean": statistics.fmean(stock),
        "plugin_mean": statistics.fmean(plugin),
    }


def _plugins_lines(log: Path) -> list[str]:
    """Return the plugin's lines and the rows of its table, each once whatever the rank."""
    found = re.findall(r"sm12x: .*|  \|(?:[^|\n]+\|){5}", log.read_text(errors="replace"))
    return list(dict.fromkeys(found))
