"""What a launcher does about the links between its cards, before any weights load."""

import contextlib
import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from sm12x_plugin.comm import check, nccl, result
from sm12x_plugin.comm.result import Links
from sm12x_plugin.core import cache, settings
from sm12x_plugin.core.capability import Capability, is_sm12x
from sm12x_plugin.core.text import Log
from sm12x_plugin.core.worker import Failure

# The groups in which FlashInfer's PCIe all-reduce takes the place of NCCL's. Two ranks have the
# engine's own kernel, which we cannot time outside the engine.
_PCIE_RANKS = 4, 8


class Server(NamedTuple):
    # Its cards on this host, in CUDA's order, if it has no others.
    indices: Sequence[int]
    capabilities: Collection[Capability]
    ranks: int
    # The variable that turns the engine's PCIe all-reduce on, if nothing speaks against it.
    pcie_variable: str | None


def prepare(server: Server, log: Log) -> bool:
    """Set the variables that the user has not. Return whether the custom all-reduce has to go."""
    has_links = len(server.indices) > 1 and all(map(is_sm12x, server.capabilities))
    if settings.LINK_CHECK in settings.disabled() or not has_links:
        return False
    if setting := nccl.forbids_peer_to_peer():
        # The engines' own all-reduce kernels read other cards' memory, whatever NCCL is told.
        log(logging.INFO, f"you set {setting}, so this start has {result.NO_CUSTOM_ALL_REDUCE}")
        return True
    try:
        links = _known_or_checked(server.indices, log)
        if links.verdict == result.SOUND and not _try_pcie(server, log):
            links = _checked(server.indices, result.folder(), log)
    except OSError as error:
        log(logging.WARNING, f"the links between the cards are unchecked: {error}")
        return False
    if links.verdict == result.BROKEN:
        return _avoid_peer_to_peer(links, log)
    if links.verdict == result.UNUSABLE:
        log(logging.ERROR, f"{links.summary}, so this start may hang. Run sm12x check --links.")
    return False


def _try_pcie(server: Server, log: Log) -> bool:
    """Turn the PCIe all-reduce on if it works and is faster. False if the links may have broken.

    No result is kept: one from before a change of ACS would hang the server.
    """
    variable, ranks = server.pcie_variable, server.ranks
    is_free = variable not in os.environ and not nccl.limits_peer_to_peer()
    if not (variable and is_free and ranks in _PCIE_RANKS):
        return True
    from sm12x_plugin.comm import pcie, probe

    log(logging.INFO, f"trying the PCIe all-reduce ({variable}=0 skips this)")
    groups = (server.indices[at : at + ranks] for at in range(0, len(server.indices), ranks))
    found = next(filter(None, (pcie.why_not(group, probe) for group in groups)), None)
    if isinstance(found, Failure):
        log(logging.WARNING, f"the PCIe all-reduce failed its trial, and stays off: {found.reason}")
    elif found:
        log(logging.INFO, f"the PCIe all-reduce stays off: {found}")
    else:
        os.environ[variable] = "1"
        log(logging.INFO, f"the PCIe all-reduce works and beats NCCL's, so {variable} is 1")
    return not isinstance(found, Failure)


def _avoid_peer_to_peer(links: Links, log: Log) -> bool:
    own = [name for name in links.variables if nccl.setting(name) not in (None, "1")]
    if own := own or [nccl.LEVEL] * (nccl.setting(nccl.LEVEL) is not None):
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
    with contextlib.ExitStack() as held:
        # An engine may have several launchers. A read-only cache is no reason to risk a hang.
        with contextlib.suppress(OSError):
            held.enter_context(cache.lock(where / "lock"))
        return result.find(indices, where) or _checked(indices, where, log)


def _checked(indices: Sequence[int], where: Path, log: Log) -> Links:
    from sm12x_plugin.comm import probe

    switch = f"{settings.DISABLE}={settings.LINK_CHECK}"
    log(logging.INFO, f"checking the links between the cards, once ({switch} skips this)")
    links = check.check(indices, probe)
    try:
        result.save(links, where)
    except OSError as error:
        log(logging.WARNING, f"the links' result could not be kept for the next start: {error}")
    return links
