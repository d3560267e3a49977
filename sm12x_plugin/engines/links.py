"""What a launcher does about the links between its cards, before any weights load."""

import contextlib
import logging
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from filelock import FileLock

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import Capability, is_sm12x
from sm12x_plugin.engines.contract import Log
from sm12x_plugin.links import check, result
from sm12x_plugin.links.result import Links

# The groups that FlashInfer's PCIe all-reduce takes.
_PCIE_RANKS = 2, 4, 8


class Server(NamedTuple):
    # Its cards on this host, in CUDA's order, if it has no others.
    indices: Sequence[int]
    capabilities: Collection[Capability]
    ranks: int
    # The variable that turns the engine's PCIe all-reduce on, if nothing speaks against it.
    pcie_variable: str | None


def prepare(server: Server, log: Log) -> bool:
    """Sets variables that the user has not. Says whether the custom all-reduce has to go."""
    has_links = len(server.indices) > 1 and all(map(is_sm12x, server.capabilities))
    if settings.LINK_CHECK in settings.disabled() or not has_links:
        return False
    try:
        links = _known_or_checked(server.indices, log)
    except OSError as error:
        log(logging.WARNING, f"the links between the cards are unchecked: {error}")
        return False
    if links.verdict == result.BROKEN:
        return _avoid_peer_to_peer(links, log)
    if links.verdict == result.UNUSABLE:
        log(logging.ERROR, f"{links.summary}, so this start may hang. Run sm12x check --links.")
    variable = server.pcie_variable
    is_free = variable not in os.environ and server.ranks in _PCIE_RANKS
    is_wanted = os.environ.get("NCCL_P2P_DISABLE") != "1"
    if variable and is_free and is_wanted and links.verdict == result.SOUND:
        os.environ[variable] = "1"
        log(logging.INFO, f"{links.summary}, so {variable} is 1.")
    return False


def _avoid_peer_to_peer(links: Links, log: Log) -> bool:
    own = [name for name in links.variables if os.environ.get(name, "1") != "1"]
    if own := own or [*os.environ.keys() & {"NCCL_P2P_LEVEL"}]:
        advice = f"Your {own[0]} stands; if the start hangs, {links.remedy}."
        log(logging.WARNING, f"{links.summary}. {advice}")
        return False
    os.environ.update(links.variables)
    log(
        logging.WARNING, f"{links.summary}. This start goes without them, as if you {links.remedy}."
    )
    return True


def _known_or_checked(indices: Sequence[int], log: Log) -> Links:
    where = result.folder()
    if links := result.find(indices, where):
        return links
    from sm12x_plugin.links import probe

    with contextlib.ExitStack() as held:
        # An engine may have several launchers. A read-only cache is no reason to risk a hang.
        with contextlib.suppress(OSError):
            where.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(where / "lock"))
        if links := result.find(indices, where):
            return links
        switch = f"{settings.DISABLE}={settings.LINK_CHECK}"
        log(logging.INFO, f"checking the links between the cards, once ({switch} skips this)")
        links = check.check(indices, probe)
        try:
            result.save(links, where)
        except OSError as error:
            log(logging.WARNING, f"the links' result could not be kept for the next start: {error}")
    return links
