"""The cards and software at hand."""

import shutil

from sm12x_plugin.core import tuning
from sm12x_plugin.core.capability import Card
from sm12x_plugin.engines import toolkit
from sm12x_plugin.engines.contract import installed_versions
from sm12x_plugin.policy.deployment import Software


def find_cards() -> list[Card]:
    """Those that CUDA shows, in its order."""
    import torch
    import triton  # Its distribution's version may have a suffix that this lacks.

    if torch.version.hip or not torch.cuda.is_available():
        return []
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        Card((c.major, c.minor), triton.__version__, c.name, c.multi_processor_count) for c in found
    ]


def find_tuning(card: Card) -> tuning.Tuning:
    if not (card.sm_count and card.triton):
        return tuning.UNTUNED
    return tuning.load(tuning.path_for(card.capability, card.sm_count, card.triton))


def find_software() -> Software:
    ninja = shutil.which("ninja") is not None
    software = Software(installed_versions(), toolkit.machines_nvcc(), ninja)
    try:
        wheels = toolkit.wanted_wheels()
    except toolkit.NoToolkitError as error:
        return software._replace(toolkit_remedy=str(error))
    return software._replace(pip_nvcc=wheels.release if wheels else None)
