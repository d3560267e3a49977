"""The file that keeps what was found on one kind of card with one Triton: plans, times, faults.

docs/cli.md describes the format. Every later release has to read it whole.
"""

import contextlib
import functools
import hashlib
import json
import os
import reprlib
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sm12x_plugin import __version__
from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.core.json_file import read_object
from sm12x_plugin.core.layers import LayerSpec

VERSION = 2
# A smaller gain may be noise.
LEAST_GAIN = 1.03

# A plan's fields, by names such as "down.warps".
Knobs = dict[str, int | None]
_Entry = TypeVar("_Entry")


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
    # The two kernels read one copy of the weights, so each batch size has its own winner.
    shared: bool = False
    # `plugin_build()`, when it was measured.
    plugin: str = ""

    def is_of(self, layer: LayerSpec, engine: str, backend: str) -> bool:
        """Format 1 left the blocks out of a MoE layer's key."""
        keys = layer.key, layer.key.partition(" blocks=")[0]
        return self.layer in keys and self[1:4] == (layer.format.name, engine, backend)

    @property
    def is_moe(self) -> bool:
        return self.layer.startswith("moe ")

    @property
    def format_1_key(self) -> str:
        layer = (
            f"{self.layer.partition(' blocks=')[0]} {self.format}" if self.is_moe else self.layer
        )
        return f"{self.engine} {self.release} {self.backend}: {layer}"


class Fault(NamedTuple):
    """A kernel variant that crashed, hung or was wrong."""

    layer: str
    variant: str
    dependent_launch: bool
    reason: str


@dataclass(frozen=True, eq=False)
class Tuning:
    path: Path | None = None
    # By a layer's key.
    plans: Mapping[str, Sequence[Step]] = field(default_factory=dict)
    # Oldest first.
    timings: Sequence[Timing] = ()
    faults: Sequence[Fault] = ()


UNTUNED = Tuning()


class NewerFormatError(ValueError):
    pass


def path_for(capability: Capability, sm_count: int, triton_version: str) -> Path:
    name = f"sm{capability[0]}{capability[1]}-{sm_count}sm-triton{triton_version}.json"
    return settings.cache_folder() / name


def plugin_build() -> str:
    """What our kernels' times depend on, beside the card and Triton."""
    switches = (name for name in settings.disabled() if name in settings.KERNEL_SWITCHES)
    return " without ".join([__version__, *switches])


@functools.cache
def load(path: Path) -> Tuning:
    """Read once in a process, as a layer's plans must not change after they are checked."""
    return read(path)


def read(path: Path) -> Tuning:
    """An entry that cannot be read is left out, with a warning, and stays in the file."""

    def each(parse: Callable[[Any], _Entry], entries: Any) -> Iterator[_Entry]:
        for entry in entries if isinstance(entries, list) else [entries]:
            try:
                yield parse(entry)
            except ValueError as error:
                warnings.warn(f"sm12x: ignoring an entry of {path}: {error}", stacklevel=2)

    try:
        if (content := _content(path)) is None:
            return UNTUNED
    except (OSError, ValueError) as error:
        warnings.warn(f"sm12x: ignoring the tuning file {path}: {error}", stacklevel=2)
        return UNTUNED
    plans = {key: list(each(_step, steps)) for key, steps in content["plans"].items()}
    timings, faults = each(_timing, content["timings"]), each(_fault, content.get("faults", []))
    return Tuning(path, plans, tuple(timings), tuple(faults))


@functools.cache
def why_unused(path: Path) -> str | None:
    """That this kind of card was tuned, but for another Triton or another count of SMs."""
    others = sorted(path.parent.glob(f"{path.name.partition('-')[0]}-*sm-triton*.json"))
    for other in others:
        if other != path and (not path.exists() or (load(other).plans and not load(path).plans)):
            return f"{other} is not used, as it is for another Triton or SM count than {path.name}"
    return None


def fingerprint() -> str:
    """Return a digest of every card's timings that decide how a layer's weights are laid out."""
    paths = sorted(settings.cache_folder().glob("sm*-triton*.json"))
    timings = (timing for path in paths for timing in read(path).timings)
    # Format 1 had none such for dense layers.
    whole = sorted((*t[:4], t.speedup) for t in timings if (t.is_moe or t.tokens) and not t.shared)
    return hashlib.sha256(repr(whole).encode()).hexdigest()[:16]


def check_writable(path: Path) -> None:
    """Raises what saving would, so that no time is spent on results that cannot be kept."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.resolve().parent).close()
    _content_unless_damaged(path)


def save_plans(path: Path, plans: Mapping[str, Sequence[Step]]) -> None:
    """A layer's times go with the plans that they were taken on."""
    with _editing(path) as content:
        new = {key: [step._asdict() for step in steps] for key, steps in plans.items()}
        changed = [key for key, steps in new.items() if steps != content["plans"].get(key, [])]
        content["plans"] |= new
        content["timings"] = _without(content["timings"], _timing, lambda t: t.layer in changed)


def save_timing(path: Path, layer: LayerSpec, engine: str, backend: str, *new: Timing) -> None:
    """In place of the earlier ones, whatever their release."""
    with _editing(path) as content:
        others = _without(content["timings"], _timing, lambda t: t.is_of(layer, engine, backend))
        content["timings"] = others + [timing._asdict() for timing in new]


def save_faults(path: Path, failed: Sequence[Fault], passed: Sequence[Fault] = ()) -> None:
    """In place of what was known of those variants on those layers."""
    tried = {fault[:3] for fault in (*failed, *passed)}
    with _editing(path) as content:
        others = _without(content.get("faults", []), _fault, lambda fault: fault[:3] in tried)
        content["faults"] = others + [fault._asdict() for fault in failed]


def _without(entries: Any, parse: Callable[[Any], _Entry], goes: Callable[[_Entry], bool]) -> Any:
    def stays(entry: Any) -> bool:
        with contextlib.suppress(ValueError):
            return not goes(parse(entry))
        return True

    return list(filter(stays, entries if isinstance(entries, list) else [entries]))


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """The file's own JSON, so that what this release does not know of is kept."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    path = path.resolve()
    with FileLock(path.with_suffix(".lock")):
        if (content := _content_unless_damaged(path)) is None and path.exists():
            warnings.warn(f"sm12x: the damaged tuning file is now {_set_aside(path)}", stacklevel=2)
        content = content or {"version": VERSION, "plans": {}, "timings": []}
        yield content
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


def _content_unless_damaged(path: Path) -> dict[str, Any] | None:
    try:
        return _content(path)
    except NewerFormatError:
        raise
    except ValueError:
        return None


def _content(path: Path) -> dict[str, Any] | None:
    """In the present format."""
    if not path.exists():
        return None
    match content := read_object(path):
        case {"version": int(version)} if version > VERSION:
            raise NewerFormatError(f"{path.name} has format {version}, which needs a later release")
        case {"version": 1, "plans": dict(), "faster_peers": dict()}:
            timings = [_migrated(*peer) for peer in content.pop("faster_peers").items()]
            return content | {"version": VERSION, "timings": timings}
        case {"version": 2, "plans": dict(), "timings": list()}:
            return content
    raise ValueError("it lacks a version, plans or timings")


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
        return {key: peer}
    whose, _, layer = key.partition(": ")
    layer, format = layer.rsplit(" ", 1) if layer.startswith("moe ") else (layer, "block")
    engine, release, backend, *_ = *whose.split(" "), "", ""
    found = peer.get("kernel", ""), None, peer.get("speedup", 0)
    return Timing(layer, format, engine, backend, release, *found, [], [], [])._asdict()


def _timing(value: Any) -> Timing:
    if isinstance(value, dict) and value.keys() >= set(Timing._fields[:11]):
        timing = Timing(**{name: value[name] for name in Timing._fields if name in value})
        texts, (tokens, *times) = (*timing[:6], timing.baseline or "", timing.plugin), timing[8:11]
        if (
            all(isinstance(text, str) and text.isprintable() for text in texts)
            and all(isinstance(row, list) and len(row) == len(tokens) for row in timing[8:11])
            and all(map(_is_positive, (timing.speedup, *tokens, *times[0], *times[1])))
            and tokens == sorted({int(size) for size in tokens})
        ):
            return timing
    raise _unexpected(value, "a layer's timing")


def _fault(value: Any) -> Fault:
    match value:
        case {"layer": str(), "variant": str(), "dependent_launch": bool(), "reason": str()}:
            return Fault._make(value[name] for name in Fault._fields)
    raise _unexpected(value, "a variant's fault")


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e9


def _unexpected(value: Any, expected: str) -> ValueError:
    return ValueError(f"{reprlib.repr(value)} is not {expected}")
