"""`sm12x check --links` and `sm12x bench --all-reduce`, on all the cards that CUDA shows."""

import contextlib
import json
import sys
from collections.abc import Sequence
from types import ModuleType

from sm12x_plugin.comm import check, result
from sm12x_plugin.comm.ranks import Ranks
from sm12x_plugin.comm.result import Links
from sm12x_plugin.core.text import markdown_table
from sm12x_plugin.core.worker import Failure, Worker

SCHEMA_VERSION = 1
# DeepSeek-V3's.
HIDDEN = 7168
_SECONDS_TO_TIME = 300


def _indices(probe: ModuleType) -> range:
    """Return the numbers of the cards whose links are to be tried. Raises OSError."""
    with contextlib.closing(Worker({})) as worker:
        count = worker.call(probe.count)
    if isinstance(count, Failure) or count < 2:
        found = count.reason if isinstance(count, Failure) else f"CUDA shows {count}"
        raise OSError(f"it needs two NVIDIA GPUs or more: {found}")
    return range(count)


def run_check(as_json: bool) -> bool:
    """Check the links and print the result. Return whether they work as they are."""
    from sm12x_plugin.comm import probe

    links = check.check(_indices(probe), probe)
    print(links.as_json() if as_json else describe(links))
    try:
        result.save(links, result.folder())
    except OSError as error:
        print(f"sm12x check: the result could not be kept: {error}", file=sys.stderr)
    return links.verdict in (result.SOUND, result.ABSENT)


def describe(links: Links) -> str:
    rows = [["Card", "PCIe", "IOMMU", *(f"GB/s to {index}" for index in links.indices)]]
    for card, copies in zip(links.cards, links.copies, strict=True):
        name = f"{card['index']}: {card.get('name', '?')}"
        slot = f"{card.get('generation', '?')}.0 x{card.get('width', '?')}"
        speeds = ("-" if speed is None else f"{speed:.1f}" for speed in copies)
        rows.append([name, slot, card.get("iommu", "unknown"), *speeds])
    lines = [
        *markdown_table(rows[0], rows[1:]),
        "",
        f"{links.summary}.",
        *(f"Also, {p}." for p in links.problems[1:]),
    ]
    if links.verdict == result.BROKEN:
        lines.append(f"To go without them, {links.remedy}. The plugin does that for you.")
    if links.verdict != result.UNUSABLE:
        lines.append(
            f"An all-reduce takes {links.small_microseconds:.0f} µs for one token, and sums "
            f"{links.large_gigabytes_per_second} GB/s in prefill."
        )
    if links.verdict in (result.BROKEN, result.UNUSABLE):
        lines.append("The usual causes are a translating IOMMU, and ACS on a PCIe switch.")
    return "\n".join(lines)


def run_bench(sizes: Sequence[int], as_json: bool) -> None:
    """Time both all-reduces and print the result. Raises OSError."""
    from sm12x_plugin.comm import probe, timing

    indices = _indices(probe)
    links = result.find(indices, result.folder()) or check.check(indices, probe)
    if links.verdict == result.UNUSABLE:
        raise OSError(links.summary)
    with contextlib.closing(Ranks(list(map(probe.device, indices)), links.variables)) as ranks:
        ranks.start(probe.start)
        rows = ranks.together(timing.time_both, sizes, HIDDEN, seconds=_SECONDS_TO_TIME)
    if isinstance(rows, Failure):
        raise OSError(f"the all-reduce failed: {rows.reason}")
    if as_json:
        setting = {"cards": links.cards, "variables": links.variables, "hidden_size": HIDDEN}
        print(json.dumps({"schema_version": SCHEMA_VERSION, **setting, "sizes": rows}, indent=2))
        return
    table = [[f"Tokens of {HIDDEN}", "NCCL, µs", "INT8, µs", "Speed-up", "INT8's error"]]
    for row in rows:
        own, int8 = row["nccl_microseconds"], row["int8_microseconds"]
        cells = f"{own:.0f}", f"{int8:.0f}", f"{own / int8:.2f}x", f"{row['int8_error']:.2%}"
        table.append([str(row["tokens"]), *cells])
    print(*markdown_table(table[0], table[1:]), sep="\n")
