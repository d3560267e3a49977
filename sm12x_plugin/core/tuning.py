"""Reads and writes the tuning file: the plans, timings and faults found on one kind of card.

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
from typing import Annotated, Any, TypeVar

import msgspec

from sm12x_plugin import __version__
from sm12x_plugin.core import cache, settings
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.core.json_file import read_object
from sm12x_plugin.core.spec import Spec, format_of

VERSION = 2
# A smaller gain may be noise.
LEAST_GAIN = 1.03
# For each layer and backend, the results of this many releases are kept.
_MOST_RELEASES = 16

# A plan's fields, by names such as "down.warps".
Knobs = dict[str, int | bool | None]
_Count = Annotated[int, msgspec.Meta(ge=1)]
_Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e9)]
# It is printed, so it has no control characters.
_Text = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00-\x1f\x7f-\x9f]*\Z")]
_Entry = TypeVar("_Entry")


class Step(msgspec.Struct, frozen=True):
    """A plan that takes the planner's place for a range of batch sizes."""

    fewest_tokens: _Count
    most_tokens: _Count
    plan: Knobs

    def __post_init__(self) -> None:
        if self.fewest_tokens > self.most_tokens:
            raise ValueError("the range of tokens runs backwards")


class Race(msgspec.Struct, frozen=True, kw_only=True):
    """Names a race: the layer, the baseline's backend, and the releases of both sides."""

    layer: _Text
    format: _Text
    engine: _Text
    backend: _Text
    release: _Text
    # `plugin_build()`, when it was run.
    plugin: _Text = ""

    def is_of(self, spec: Spec, engine: str, backend: str) -> bool:
        """Return whether this race was for that layer and backend, in any release."""
        # Format 1 left the blocks out of a MoE layer's key.
        is_same = self.layer in (spec.key, spec.key.partition(" blocks=")[0])
        wanted = format_of(spec).name, engine, backend
        return is_same and (self.format, self.engine, self.backend) == wanted

    def is_current(self, release: str) -> bool:
        """Return whether it ran with this release of the engine and this build of the plugin."""
        return (self.release, self.plugin) == (release, plugin_build())


class Timing(Race, frozen=True, kw_only=True):
    """One layer's times on the plugin's kernels and on a baseline."""

    # The class or function that the backend gave, and its name as a baseline if that is known.
    kernel: _Text
    baseline: _Text | None
    # The geometric mean over the batch sizes. Format 1 had no other figure.
    engine_speedup: _Positive = msgspec.field(name="speedup")
    tokens: list[_Count]
    plugin_microseconds: list[_Positive]
    engine_microseconds: list[_Positive]
    # The two kernels read one copy of the weights, so each batch size has its own winner.
    shared: bool = False
    # The fields of the op's plans that the race chose, and with which it timed them.
    knobs: Knobs | msgspec.UnsetType = msgspec.UNSET

    def __post_init__(self) -> None:
        lengths = {len(self.tokens), len(self.plugin_microseconds), len(self.engine_microseconds)}
        if len(lengths) > 1 or self.tokens != sorted(set(self.tokens)):
            raise ValueError("the tokens must rise, and each needs both times")


class FailedRace(Race, frozen=True, kw_only=True):
    """A race whose baseline crashed or ran out of time, so that starts do not wait for it again."""

    reason: str


class Fault(msgspec.Struct, frozen=True):
    """A kernel variant that crashed, hung or was wrong."""

    layer: str
    variant: str
    dependent_launch: bool
    reason: str


@dataclass(frozen=True, eq=False)
class Tuning:
    """The content of a tuning file."""

    path: Path | None = None
    # By a layer's key.
    plans: Mapping[str, Sequence[Step]] = field(default_factory=dict)
    # Oldest first.
    timings: Sequence[Timing] = ()
    faults: Sequence[Fault] = ()
    failed_races: Sequence[FailedRace] = ()


UNTUNED = Tuning()


class NewerFormatError(ValueError):
    pass


def path_for(capability: Capability, sm_count: int, triton_version: str) -> Path:
    name = f"sm{capability[0]}{capability[1]}-{sm_count}sm-triton{triton_version}.json"
    return settings.cache_folder() / name


def plugin_build() -> str:
    """Return the plugin's version, with the switches that change its kernels' times."""
    switches = (name for name in settings.disabled() if name in settings.KERNEL_SWITCHES)
    return " without ".join([__version__, *switches])


@functools.cache
def load(path: Path) -> Tuning:
    """Read the file once in a process, as a layer's plans must not change after their check."""
    return read(path)


def read(path: Path) -> Tuning:
    """Read the file. A bad entry is left out with a warning, and stays in the file."""

    def parse(kind: type[_Entry], entries: Any) -> Iterator[_Entry]:
        for entry in _as_list(entries):
            try:
                yield msgspec.convert(entry, kind)
            except msgspec.ValidationError as error:
                problem = f"{reprlib.repr(entry)}: {error}"
                warnings.warn(f"sm12x: ignoring an entry of {path}: {problem}", stacklevel=2)

    try:
        if (content := _content(path)) is None:
            return UNTUNED
    except (OSError, ValueError) as error:
        warnings.warn(f"sm12x: ignoring the tuning file {path}: {error}", stacklevel=2)
        return UNTUNED
    return Tuning(
        path,
        {key: list(parse(Step, steps)) for key, steps in content["plans"].items()},
        tuple(parse(Timing, content["timings"])),
        tuple(parse(Fault, content.get("faults", []))),
        tuple(parse(FailedRace, content.get("failed_races", []))),
    )


@functools.cache
def why_unused(path: Path) -> str | None:
    """Return a warning if this kind of card was tuned only for another Triton or SM count."""
    others = sorted(path.parent.glob(f"{path.name.partition('-')[0]}-*sm-triton*.json"))
    for other in others:
        if other != path and (not path.exists() or (load(other).plans and not load(path).plans)):
            return f"{other} is not used, as it is for another Triton or SM count than {path.name}"
    return None


def fingerprint() -> str:
    """Return a digest of every card's timings that decide how a layer's weights are laid out."""
    paths = sorted(settings.cache_folder().glob("sm*-triton*.json"))
    timings = (timing for path in paths for timing in read(path).timings if not timing.shared)
    # Format 1, which stored no tokens, had such timings only for experts.
    deciding = sorted(repr(t) for t in timings if t.tokens or t.layer.startswith("moe "))
    return hashlib.sha256(repr(deciding).encode()).hexdigest()[:16]


def check_writable(path: Path) -> None:
    """Raise what saving would, so that no time is spent on results that cannot be kept."""
    path = path.resolve()
    with cache.lock(path.with_suffix(".lock")):
        tempfile.TemporaryFile(dir=path.parent).close()
        _content_unless_damaged(path)


def save_plans(path: Path, plans: Mapping[str, Sequence[Step]]) -> None:
    """Store these layers' plans, and drop the timings of those whose plans have changed."""
    with _editing(path) as content:
        new = msgspec.to_builtins(plans)
        changed = [key for key, steps in new.items() if steps != content["plans"].get(key, [])]
        content["plans"] |= new
        content["timings"] = _without(content["timings"], Timing, lambda t: t.layer in changed)


def save_race(path: Path, spec: Spec, new: Race) -> None:
    """Store a `Timing` or a `FailedRace` in place of the same releases' earlier result.

    A bare `Race` only removes that. Other releases' results stay.
    """

    def is_same_race(race: Race) -> bool:
        return race.is_of(spec, new.engine, new.backend)

    def is_replaced(race: Race) -> bool:
        return is_same_race(race) and (race.release, race.plugin) == (new.release, new.plugin)

    with _editing(path) as content:
        for key, kind in (("timings", Timing), ("failed_races", FailedRace)):
            entries = _without(content.get(key, []), kind, is_replaced)
            if isinstance(new, kind):
                entries.append(msgspec.to_builtins(new))
                releases = [each for each in entries if not _without([each], kind, is_same_race)]
                entries = [each for each in entries if each not in releases[:-_MOST_RELEASES]]
            if entries or key in content:
                content[key] = entries


def save_faults(path: Path, failed: Sequence[Fault], passed: Sequence[Fault] = ()) -> None:
    """Store faults in place of all that was known of those variants on those layers."""

    def which(fault: Fault) -> tuple[str, str, bool]:
        return fault.layer, fault.variant, fault.dependent_launch

    tried = set(map(which, (*failed, *passed)))
    with _editing(path) as content:
        others = _without(content.get("faults", []), Fault, lambda fault: which(fault) in tried)
        content["faults"] = others + msgspec.to_builtins(list(failed))


def _as_list(entries: Any) -> list[Any]:
    return entries if isinstance(entries, list) else [entries]


def _without(entries: Any, kind: type[_Entry], goes: Callable[[_Entry], bool]) -> list[Any]:
    """Return the file's entries without those that are to go. One that cannot be read stays."""

    def stays(entry: Any) -> bool:
        with contextlib.suppress(msgspec.ValidationError):
            return not goes(msgspec.convert(entry, kind))
        return True

    return list(filter(stays, _as_list(entries)))


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the file's own JSON and then save it, so that keys which we do not know are kept."""
    path = path.resolve()
    with cache.lock(path.with_suffix(".lock")):
        if (content := _content_unless_damaged(path)) is None and path.exists():
            descriptor, aside = tempfile.mkstemp(".damaged", f"{path.stem}.", path.parent)
            os.close(descriptor)
            path.replace(aside)
            warnings.warn(f"sm12x: the damaged tuning file is now {aside}", stacklevel=2)
        content = content or {"version": VERSION, "plans": {}, "timings": []}
        yield content
        cache.write(path, json.dumps(content, indent=2))


def _content_unless_damaged(path: Path) -> dict[str, Any] | None:
    try:
        return _content(path)
    except NewerFormatError:
        raise
    except ValueError:
        return None


def _content(path: Path) -> dict[str, Any] | None:
    """Return the file's JSON in the present format, or None if there is no file."""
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


def _migrated(key: str, peer: Any) -> dict[str, Any]:
    """Turn an entry of format 1 into a timing.

    Its key is "ENGINE RELEASE BACKEND: LAYER". A MoE layer's ends in its format, and a dense
    layer is block FP8.
    """
    if not isinstance(peer, dict):
        return {key: peer}
    whose, _, layer = key.partition(": ")
    layer, format = layer.rsplit(" ", 1) if layer.startswith("moe ") else (layer, "block")
    engine, release, backend, *_ = *whose.split(" "), "", ""
    return dict(
        layer=layer,
        format=format,
        engine=engine,
        backend=backend,
        release=release,
        kernel=peer.get("kernel", ""),
        baseline=None,
        speedup=peer.get("speedup", 0),
        tokens=[],
        plugin_microseconds=[],
        engine_microseconds=[],
    )
