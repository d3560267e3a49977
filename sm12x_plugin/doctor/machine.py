"""The cards and software at hand, or the cards that a user names."""

import contextlib
import re
from collections.abc import Mapping
from typing import NamedTuple

from sm12x_plugin.comm import topology
from sm12x_plugin.core import toolkit, tuning
from sm12x_plugin.core.capability import Card, is_spark
from sm12x_plugin.core.packages import installed_versions
from sm12x_plugin.doctor.dry_run.outcome import Machine
from sm12x_plugin.policy.memory import GIB

# How many cards one stands for, if it is named without a count.
MOST_CARDS = 16
# With the memory that CUDA reports. The first of a capability stands for it.
_CARDS = {
    spelling: Card(capability, name=name, sm_count=sms, memory_bytes=int(gibibytes * GIB))
    for spelling, name, capability, sms, gibibytes in (
        ("(pro)?6000(pro)?", "RTX PRO 6000", (12, 0), 188, 95.0),
        ("5090", "RTX 5090", (12, 0), 170, 31.4),
        ("spark|gb10", "DGX Spark", (12, 1), 48, 119.7),
    )
}
_NOISE = re.compile(
    r"nvidia|geforce|rtx|dgx|blackwell|workstation|server|max-?q|edition|[ _-]|s$|^sm"
)


class Cards(NamedTuple):
    each: tuple[Card, ...]
    # They are this machine's, and it may have others like it beside it.
    are_here: bool = False
    # One card stands for as many as it takes.
    are_unlimited: bool = False

    def to_fake(self) -> Machine:
        """Return a node of the first card's kind, with the least memory that any card has."""
        first = self.each[0]
        memory = min(filter(None, (card.memory_bytes for card in self.each)), default=1024 * GIB)
        count = MOST_CARDS if self.are_unlimited else len(self.each)
        card = first._replace(memory_bytes=memory, sm_count=first.sm_count or 128)
        return Machine(card, 1 if is_spark(first.capability) else count)


class Software(NamedTuple):
    # By distribution name, for those that are installed.
    versions: Mapping[str, str]
    nvcc: tuple[int, int] | None
    # The nvcc of pip's wheels, if the plugin would turn to it, or else what keeps it from that.
    pip_nvcc: tuple[int, int] | None = None
    toolkit_remedy: str | None = None
    # DeepGEMM's own, where a variable names one.
    deep_gemm_nvcc: tuple[int, int] | None = None
    # The NVIDIA driver's major version, and that of the CUDA runtime that torch brought.
    driver: int | None = None
    runtime: int | None = None


def named_cards(text: str) -> Cards:
    """Parse "12.0", "sm_120a", "RTX PRO 6000" or "2x Spark". Raises ValueError."""
    counted = re.fullmatch(
        r"([1-9][0-9]{0,2})(?: ?[x\xd7*] ?| +(?=[a-z]))(.+)", text.strip().lower()
    )
    kind = _NOISE.sub("", counted[2] if counted else text.lower())
    card = next((card for name, card in _CARDS.items() if re.fullmatch(name, kind)), None)
    if number := re.fullmatch(r"([5-9]|1[0-9])\.?([0-9])[af]?", kind):
        capability = int(number[1]), int(number[2])
        like = (card for card in _CARDS.values() if card.capability == capability)
        card = next(like, Card(capability))
    if card is None or kind == "6000":  # Cards of three generations have that number.
        names = ", ".join(card.name for card in _CARDS.values())
        raise ValueError(f"{text!r} is not a capability, such as 12.0 or sm_120, or one of {names}")
    return Cards((card,) * int(counted[1] if counted else 1), are_unlimited=not counted)


def find_cards() -> Cards:
    """Return the cards that CUDA shows, in its order."""
    import torch
    import triton  # Its distribution's version may have a suffix that this lacks.

    count = torch.cuda.device_count() if torch.cuda.is_available() and not torch.version.hip else 0
    cards = tuple(
        Card((c.major, c.minor), triton.__version__, c.name, c.multi_processor_count)._replace(
            memory_bytes=c.total_memory
        )
        for c in map(torch.cuda.get_device_properties, range(count))
    )
    return Cards(cards, True, are_unlimited=any(is_spark(card.capability) for card in cards))


def find_tuning(card: Card) -> tuning.Tuning:
    if not (card.sm_count and card.triton):
        return tuning.UNTUNED
    return tuning.load(tuning.path_for(card.capability, card.sm_count, card.triton))


def find_software() -> Software:
    driver = None
    with contextlib.suppress(OSError, IndexError):
        driver = int(topology.slots()[0].driver.partition(".")[0])
    runtime = toolkit.release_of(toolkit.RUNTIME) or toolkit.release_of(f"{toolkit.RUNTIME}-cu12")
    software = Software(
        installed_versions(),
        toolkit.machines_nvcc(),
        deep_gemm_nvcc=toolkit.deep_gemms_nvcc(),
        driver=driver,
        runtime=runtime[0] if runtime else None,
    )
    try:
        wheels = toolkit.wanted_wheels()
    except toolkit.NoToolkitError as error:
        return software._replace(toolkit_remedy=str(error))
    return software._replace(pip_nvcc=wheels.release if wheels else None)
