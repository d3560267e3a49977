"""The file in which `sm12x tune` keeps its results for one kind of card and one Triton.

docs/cli.md describes the format. Every later release has to read it whole.
"""

import functools
import hashlib
import json
import os
import reprlib
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.core.json_file import read_object
from sm12x_plugin.core.layers import LayerSpec

VERSION = 2
# A smaller gain may be noise.
LEAST_GAIN = 1.03

# A plan's fields, by names such as "down.warps".
Knobs = dict[str, int | None]


class Step(NamedTuple):
    """A plan that takes the planner's place for a range of batch sizes."""

    fewest_tokens: int
    most_tokens: int
    plan: Knobs


class Timing(NamedTuple):
    """One layer on the plugin's kernels and on an engine's."""

    layer: str
    format: str
    engine: str
    backend: str
    release: str
    # The class or function that the backend gave, and its name as a baseline if that is known.
    kernel: str
    baseline: str | None
    # Of the engine's kernel, as the geometric mean over the batch sizes. Format 1 had only this.
    speedup: float
    tokens: Sequence[int] = ()
    plugin_microseconds: Sequence[float] = ()
    engine_microseconds: Sequence[float] = ()

    def is_of(self, layer: LayerSpec, engine: str, backend: str) -> bool:
        """Format 1 left the blocks out of a MoE layer's key."""
        keys = layer.key, layer.key.partition(" blocks=")[0]
        return self.layer in keys and self[1:4] == (layer.format.name, engine, backend)

    @property
    def format_1_key(self) -> str:
        is_moe = self.layer.startswith("moe ")
        layer = f"{self.layer.partition(' blocks=')[0]} {self.format}" if is_moe else self.layer
        return f"{self.engine} {self.release} {self.backend}: {layer}"


@dataclass(frozen=True, eq=False)
class Tuning:
    path: Path | None = None
    # By a layer's key.
    plans: Mapping[str, Sequence[Step]] = field(default_factory=dict)
    # Oldest first.
    timings: Sequence[Timing] = ()


UNTUNED = Tuning()


class NewerFormatError(ValueError):
    pass


def path_for(capability: Capability, sm_count: int, triton_version: str) -> Path:
    name = f"sm{capability[0]}{capability[1]}-{sm_count}sm-triton{triton_version}.json"
    return settings.cache_folder() / name


@functools.cache
def load(path: Path) -> Tuning:
    """Read once in a process, as a layer's plans must not change after they are checked."""
    try:
        return _read(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"sm12x: ignoring the tuning file {path}: {error}", stacklevel=2)
        return UNTUNED


def fingerprint() -> str:
    """Changes with any card's results, for the keys of an engine's caches. Needs no GPU."""
    digest = hashlib.sha256()
    for path in sorted(settings.cache_folder().glob("sm*-triton*.json")):
        digest.update(repr(load(path).timings).encode() if load(path).timings else b"")
    return digest.hexdigest()[:16]


def check_writable(path: Path) -> None:
    """Raises what saving would, so that no time is spent on results that cannot be kept."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()
    _read_unless_damaged(path)


def save_plans(path: Path, plans: Mapping[str, Sequence[Step]]) -> None:
    _update(path, lambda old: replace(old, plans={**old.plans, **plans}))


def save_timing(path: Path, layer: LayerSpec, engine: str, backend: str, *new: Timing) -> None:
    """In place of the earlier ones, whatever their release."""

    def change(old: Tuning) -> Tuning:
        others = (timing for timing in old.timings if not timing.is_of(layer, engine, backend))
        return replace(old, timings=(*others, *new))

    _update(path, change)


def _update(path: Path, change: Callable[[Tuning], Tuning]) -> None:
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if (old := _read_unless_damaged(path)) is None:
            old = UNTUNED
            warnings.warn(f"sm12x: the damaged tuning file is now {_set_aside(path)}", stacklevel=2)
        new = change(old)
        content = {
            "version": VERSION,
            "plans": {key: [step._asdict() for step in steps] for key, steps in new.plans.items()},
            "timings": [timing._asdict() for timing in new.timings],
        }
        unfinished = path.with_suffix(".new")
        with unfinished.open("w") as file:
            json.dump(content, file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)


def _set_aside(path: Path) -> Path:
    descriptor, name = tempfile.mkstemp(".damaged", f"{path.stem}.", path.parent)
    os.close(descriptor)
    return path.replace(name)


def _read_unless_damaged(path: Path) -> Tuning | None:
    try:
        return _read(path)
    except NewerFormatError:
        raise
    except ValueError:
        return None


def _read(path: Path) -> Tuning:
    if not path.exists():
        return UNTUNED
    match read_object(path):
        case {"version": int(version)} if version > VERSION:
            raise NewerFormatError(f"{path.name} has format {version}, which needs a later release")
        case {"version": 1, "plans": dict(plans), "faster_peers": dict(peers)}:
            timings = [_migrated(key, peer) for key, peer in peers.items()]
        case {"version": 2, "plans": dict(plans), "timings": list(timings)}:
            pass
        case _:
            raise ValueError("it lacks a version, plans or timings")
    steps = {key: _steps(steps) for key, steps in plans.items()}
    return Tuning(path, steps, tuple(map(_timing, timings)))


def _steps(value: Any) -> list[Step]:
    if not isinstance(value, list):
        raise _unexpected(value, "a list of plans")
    return [_step(step) for step in value]


def _step(value: Any) -> Step:
    match value:
        case {"fewest_tokens": int(fewest), "most_tokens": int(most), "plan": dict(plan)} if (
            1 <= fewest <= most and all(isinstance(knob, int | None) for knob in plan.values())
        ):
            return Step(fewest, most, plan)
    raise _unexpected(value, "a plan for a range of tokens")


def _migrated(key: str, peer: Any) -> dict[str, Any]:
    """From format 1, whose keys are `Timing.format_1_key` and whose dense layers are block FP8."""
    if not isinstance(peer, dict):
        raise _unexpected(peer, "a kernel and its speed-up")
    whose, _, layer = key.partition(": ")
    layer, format = layer.rsplit(" ", 1) if layer.startswith("moe ") else (layer, "block")
    engine, release, backend, *_ = *whose.split(" "), "", ""
    found = peer.get("kernel", ""), None, peer.get("speedup", 0)
    return Timing(layer, format, engine, backend, release, *found, [], [], [])._asdict()


def _timing(value: Any) -> Timing:
    if isinstance(value, dict) and value.keys() == set(Timing._fields):
        timing = Timing(**value)
        texts, (tokens, *times) = (*timing[:6], timing.baseline or ""), timing[8:]
        if (
            all(isinstance(text, str) and text.isprintable() for text in texts)
            and all(isinstance(row, list) and len(row) == len(tokens) for row in timing[8:])
            and all(map(_is_positive, (timing.speedup, *tokens, *times[0], *times[1])))
            and tokens == sorted({int(size) for size in tokens})
        ):
            return timing
    raise _unexpected(value, "a layer's timing")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e9


def _unexpected(value: Any, expected: str) -> ValueError:
    return ValueError(f"{reprlib.repr(value)} is not {expected}")
