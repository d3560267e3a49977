"""Tries FlashInfer's PCIe all-reduce, the very kernel that an engine would run, beside NCCL's.

It stores into the other cards' memory and spins until they answer, so on a bad link it never ends.
"""

import contextlib
from collections.abc import Sequence
from types import ModuleType

from sm12x_plugin.comm.ranks import Ranks
from sm12x_plugin.core.tuning import LEAST_GAIN
from sm12x_plugin.core.worker import Failure

SECONDS_TO_BUILD, SECONDS_TO_RUN = 600.0, 60.0
# An engine gives it the batches of its CUDA graphs.
_TOKENS, _HIDDEN = (1, 8, 64), 4096


def why_not(indices: Sequence[int], probe: ModuleType) -> Failure | str | None:
    """Return why the kernel is to stay off: a Failure if it hung, crashed or gave wrong sums."""
    with contextlib.closing(Ranks(list(map(probe.device, indices)), {})) as ranks:
        try:
            ranks.start(probe.start)
        except OSError as error:
            return str(error)
        if failure := ranks.workers[0].call(probe.build_pcie, seconds=SECONDS_TO_BUILD):
            return f"it could not be built ({failure.reason})"
        times = ranks.together(probe.time_pcie, _TOKENS, _HIDDEN, seconds=SECONDS_TO_RUN)
    if isinstance(times, Failure):
        return times
    for tokens, (own, nccl) in zip(_TOKENS, times, strict=True):
        if own * LEAST_GAIN > nccl:
            return f"it takes {own:.0f} µs for {tokens} tokens, where NCCL takes {nccl:.0f}"
    return None
