"""Splits the rows of a sparse-attention indexer's prefill over the tensor-parallel ranks.

Every rank holds the whole indexer, and the engines have each of them score every row. Rows are
independent, so a rank can score its share and gather the others' picks. That pays once the context
is long enough. All ranks decide from the same numbers, or they would hang in the gather.
"""

import functools
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sm12x_plugin.autotune.group import ask_all
from sm12x_plugin.autotune.server import Server
from sm12x_plugin.comm.probe import seconds
from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import is_sm12x

# Takes this rank's rows and every rank's count of rows, and returns the rows of all.
Gather = Callable[[torch.Tensor, list[int]], torch.Tensor]

HAS_SPLIT = "a prompt was long enough for the ranks to split the indexer's rows"
# The logits kernels give a row or two to an SM, so fewer rows are no faster when they are split.
FEWEST_ROWS = 512
# The peak FP8 rate of the fastest sm_12x card. The real saving is larger than this makes it.
_OPERATIONS_A_SECOND = 1e15
# The host's work to narrow a batch and copy the gathered rows.
_OVERHEAD_SECONDS = 100e-6
_TIMED_ROWS, _TIMED_COLUMNS = 4096, 512


class Prefill(NamedTuple):
    """The requests whose rows an indexer scores, in the order of the rows."""

    # Each one's tokens so far, including the new ones.
    lengths: tuple[int, ...]
    new_tokens: tuple[int, ...]
    tokens_a_key: int


class Shares(NamedTuple):
    """Each rank's count of consecutive rows, and of the keys that those rows score."""

    rows: list[int]
    keys: list[int]

    def of(self, rank: int) -> slice:
        start = sum(self.rows[:rank])
        return slice(start, start + self.rows[rank])


@functools.lru_cache(4)  # All layers of a step ask about the same batch.
def balanced(prefill: Prefill, ranks: int) -> Shares:
    """Cut the rows so that each rank scores about as many keys. A later row sees more of them."""
    requests = zip(prefill.lengths, prefill.new_tokens, strict=True)
    seen = [torch.arange(length - new, length, device="cpu") + 1 for length, new in requests]
    keys = torch.nn.functional.pad((torch.cat(seen) // prefill.tokens_a_key).cumsum(0), (1, 0))
    targets = torch.arange(1, ranks, device="cpu") * keys[-1] // ranks
    bounds = [0, *torch.searchsorted(keys, targets).tolist(), len(keys) - 1]
    rows = [end - start for start, end in itertools.pairwise(bounds)]
    return Shares(rows, keys[bounds].diff().tolist())


@dataclass(frozen=True)
class IndexerSplit:
    """One rank of a group that has checked and timed its gather."""

    rank: int
    ranks: int
    gather: Gather
    latency: float
    seconds_a_byte: float

    def shares(self, prefill: Prefill, query_values: int, picks: int) -> Shares | None:
        """Return the ranks' shares, or None if gathering would take longer than it saves.

        A row has `query_values` in all its heads, and `picks` 32-bit indices to gather.
        """
        if (rows := sum(prefill.new_tokens)) < FEWEST_ROWS:
            return None
        shares = balanced(prefill, self.ranks)
        saved = (sum(shares.keys) - max(shares.keys)) * 2 * query_values / _OPERATIONS_A_SECOND
        cost = _OVERHEAD_SECONDS + self.latency + rows * picks * 4 * self.seconds_a_byte
        return shares if saved > cost and all(shares.keys) else None

    def fill_in(self, picks: torch.Tensor, shares: Shares) -> None:
        """Write the other ranks' rows into `picks`, which starts at the prefill's first row."""
        own = picks[shares.of(self.rank)].contiguous()
        picks[: sum(shares.rows)] = self.gather(own, shares.rows)


def set_up(server: Server, group: Any, obstacle: str | None) -> IndexerSplit | None:
    """Check and time the gather of an engine's `GroupCoordinator`. None if rows are not split."""
    options, ranks, rank = server.options(), group.world_size, group.rank_in_group
    if dist.get_backend(group.cpu_group) == "fake":  # Doctor builds one rank alone.
        return None
    # Unless the roll call has found that the ranks differ, they all return here or none does.
    if server.agreed().why_off or options is None or not options.ops:
        return None
    is_for_card = options.force or is_sm12x(server.capability())
    if not is_for_card or settings.INDEXER_SPLIT in options.disabled:
        return None

    def gather(own: torch.Tensor, rows: list[int]) -> torch.Tensor:
        return group.all_gatherv(own, sizes=rows)

    answers = ask_all(group.cpu_group, "indexer/ready", obstacle or server.why_unsupported())
    if not any(answers):
        measured = _measure(gather, rank, ranks, group.device)
        answers = ask_all(group.cpu_group, "indexer/timed", measured)
    if problems := [answer for answer in answers if isinstance(answer, str)]:
        server.log(logging.INFO, f"every rank runs the whole indexer, because {problems[0]}")
        return None
    latency, seconds_a_byte = map(max, zip(*answers, strict=True))
    server.log(
        logging.INFO,
        f"{ranks} ranks split the indexer's rows in long prompts. Gathering the picks takes "
        f"{latency * 1e6:.0f} µs, and runs at {1e-9 / seconds_a_byte:.1f} GB/s",
    )
    return IndexerSplit(rank, ranks, gather, latency, seconds_a_byte)


def _measure(gather: Gather, rank: int, ranks: int, device: torch.device) -> list[float] | str:
    """Return the gather's latency and its seconds a byte, or else what is wrong with it."""
    times, is_right = [], True
    for fewest in (1, _TIMED_ROWS // ranks):
        # Real shares are uneven too, and NCCL gathers those in another way.
        shares = Shares([fewest + each for each in range(ranks)], [])
        whole = torch.arange(sum(shares.rows) * _TIMED_COLUMNS, dtype=torch.int32, device=device)
        whole = whole.view(-1, _TIMED_COLUMNS)
        call = functools.partial(gather, whole[shares.of(rank)], shares.rows)
        is_right &= torch.equal(call(), whole)
        times.append(seconds(call, str(device)))
    return [times[0], times[1] / whole.nbytes] if is_right else "a test of the gather failed"
