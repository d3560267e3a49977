"""Tries the links with peer-to-peer copies, and without them if that fails."""

import contextlib
import itertools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from sm12x_plugin.comm import result, topology
from sm12x_plugin.comm.ranks import Ranks
from sm12x_plugin.comm.result import Links
from sm12x_plugin.core.worker import Failure

SECONDS_A_COPY, SECONDS_AN_ALL_REDUCE = 8.0, 15.0
_DIRECT = {"NCCL_P2P_DISABLE": "0", "NCCL_SHM_DISABLE": "0"}
# Through the host's memory, and then through its network stack.
_DETOURS = {"NCCL_P2P_DISABLE": "1"}, {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


def check(indices: Sequence[int], probe: ModuleType) -> Links:
    """Check the links between these cards with the module `probe`. Raises OSError if it cannot."""
    devices = list(map(probe.device, indices))
    slots = {slot.uuid: slot._asdict() for slot in topology.slots()}
    problems: list[str] = []

    def attempt(ranks: Ranks, variables: dict[str, str]) -> Any:
        speeds = ranks.together(probe.all_reduce, seconds=SECONDS_AN_ALL_REDUCE)
        what = " ".join(["the all-reduce", *(f"with {name}=1" for name in variables)])
        return _unless_failed(speeds, what, problems)

    with contextlib.closing(Ranks(devices, _DIRECT)) as ranks:
        uuids = ranks.start(probe.start)
        cards = [{"index": i, **slots.get(u, {})} for i, u in zip(indices, uuids, strict=True)]
        copies = _copies(ranks, indices, probe, problems)
        if not problems and (speeds := attempt(ranks, {})):
            is_whole = all(row.count(None) == 1 for row in copies)
            verdict = result.SOUND if is_whole else result.ABSENT
            return Links(verdict, cards, copies, [], {}, [], *speeds)
    for variables in _DETOURS:
        with contextlib.closing(Ranks(devices, _DIRECT | variables)) as ranks:
            ranks.start(probe.start)
            if speeds := attempt(ranks, variables):
                flags = [result.NO_CUSTOM_ALL_REDUCE]
                return Links(result.BROKEN, cards, copies, problems, variables, flags, *speeds)
    return Links(result.UNUSABLE, cards, copies, problems, {}, [])


def _copies(
    ranks: Ranks, indices: Sequence[int], probe: ModuleType, problems: list[str]
) -> list[list[float | None]]:
    """Try copies between the cards up to the first that fails, as each hang costs a deadline."""
    copies: list[list[float | None]] = [[None] * len(indices) for _ in indices]
    worker, devices = ranks.workers[0], ranks.devices
    # One process makes them all, since each context on a card takes half a second to create.
    for device in devices[::-1]:
        if isinstance(started := worker.call(probe.start, device), Failure):
            raise OSError(f"a process could not start on its card: {started.reason}")
    for a, b in itertools.permutations(range(len(indices)), 2):
        speed = worker.call(probe.copy, devices[a], devices[b], seconds=SECONDS_A_COPY)
        what = f"a copy from card {indices[a]} to card {indices[b]}"
        copies[a][b] = _unless_failed(speed, what, problems)
        if problems:
            break
    return copies


def _unless_failed(outcome: Any, what: str, problems: list[str]) -> Any:
    if not isinstance(outcome, Failure):
        return outcome
    if outcome.transient:
        raise OSError(f"{what} could not be tried: {outcome.reason}")
    problems.append(f"{what}: {outcome.reason}")
    return None
