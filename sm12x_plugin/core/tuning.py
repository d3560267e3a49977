"""The file in which `sm12x tune` keeps its results for one kind of card and one Triton.

docs/tuning.md describes the format. Every later release has to read it whole.
"""

import functools
import json
import os
import reprlib
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.core.json_file import read_object

VERSION = 1

# A plan's fields, by names such as "down.warps".
Knobs = dict[str, int | None]


class Step(NamedTuple):
    """A plan that takes the planner's place for a range of batch sizes."""

    fewest_tokens: int
    most_tokens: int
    plan: Knobs


class FasterPeer(NamedTuple):
    kernel: str
    speedup: float


@dataclass(frozen=True, eq=False)
class Tuning:
    path: Path | None = None
    # By the name of a shape.
    plans: Mapping[str, Sequence[Step]] = field(default_factory=dict)
    # By `Rival.key`.
    faster_peers: Mapping[str, FasterPeer] = field(default_factory=dict)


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


def check_writable(path: Path) -> None:
    """Raises what `save` would, so that no time is spent on results that cannot be kept."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=path.parent).close()
    _read_unless_damaged(path)


def save(
    path: Path, plans: Mapping[str, Sequence[Step]], faster_peers: Mapping[str, FasterPeer | None]
) -> None:
    """Replace these entries and keep the others. A peer of None removes its entry."""
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if (old := _read_unless_damaged(path)) is None:
            old = UNTUNED
            warnings.warn(f"sm12x: the damaged tuning file is now {_set_aside(path)}", stacklevel=2)
        plans, faster_peers = {**old.plans, **plans}, {**old.faster_peers, **faster_peers}
        content = {
            "version": VERSION,
            "plans": {shape: [step._asdict() for step in steps] for shape, steps in plans.items()},
            "faster_peers": {key: peer._asdict() for key, peer in faster_peers.items() if peer},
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
            return Tuning(
                path,
                {shape: _steps(steps) for shape, steps in plans.items()},
                {key: _faster_peer(peer) for key, peer in peers.items()},
            )
    raise ValueError("it lacks a version, plans or faster_peers")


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


def _faster_peer(value: Any) -> FasterPeer:
    match value:
        case {"kernel": str(kernel), "speedup": int(speedup) | float(speedup)} if (
            kernel.isprintable() and 1 <= speedup < 1e9
        ):
            return FasterPeer(kernel, speedup)
    raise _unexpected(value, "a kernel and its speed-up")


def _unexpected(value: Any, expected: str) -> ValueError:
    return ValueError(f"{reprlib.repr(value)} is not {expected}")
