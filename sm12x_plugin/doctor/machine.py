"""The cards and software at hand."""

import shutil
from typing import NamedTuple

from sm12x_plugin.core import tuning
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.engines import toolkit
from sm12x_plugin.engines.contract import installed_versions
from sm12x_plugin.policy.deployment import Software


class Card(NamedTuple):
    name: str
    capability: Capability
    # Not known of a card that is only asked about.
    sm_count: int | None = None


def find_cards() -> list[Card]:
    """Those that CUDA shows, in its order."""
    import torch

    if torch.version.hip or not torch.cuda.is_available():
        return []
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [Card(card.name, (card.major, card.minor), card.multi_processor_count) for card in found]


def find_tuning(card: Card) -> tuning.Tuning:
    if card.sm_count is None:
        return tuning.UNTUNED
    import triton  # Its distribution's version may have a suffix that this lacks.

    return tuning.load(tuning.path_for(card.capability, card.sm_count, triton.__version__))


def find_software() -> Software:
    ninja = shutil.which("ninja") is not None
    software = Software(installed_versions(), toolkit.machines_nvcc(), ninja)
    try:
        wheels = toolkit.wanted_wheels()
    except toolkit.NoToolkitError as error:
        return software._replace(toolkit_remedy=str(error))
    return software._replace(pip_nvcc=wheels.release if wheels else None)
