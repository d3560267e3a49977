"""What no engine knows: traps in the machine, its links, the toolkit and the checkpoint's files."""

import contextlib
import difflib
import os
from collections.abc import Iterator

from sm12x_plugin.checkpoint.files import CONFIG, UNFETCHED, Checkpoint
from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.comm import result
from sm12x_plugin.commands.base import Cli
from sm12x_plugin.core import settings, toolkit, tuning
from sm12x_plugin.core.capability import dotted, emulates_fp8, is_sm12x, is_spark
from sm12x_plugin.doctor.dry_run.outcome import Outcome, Settings
from sm12x_plugin.doctor.machine import Cards, Software
from sm12x_plugin.doctor.trap import Severity, Trap
from sm12x_plugin.policy.memory import GIB, UNIFIED_SHARE

# How far off the rule of thumb for activations and CUDA may well be.
_MARGIN = 2 * GIB
# By the major version of the CUDA runtime: the first driver that runs it on sm_12x.
_DRIVERS = {12: 570, 13: 580}


def of_machine(cards: Cards, software: Software) -> Iterator[Trap]:
    capabilities = list(dict.fromkeys(card.capability for card in cards.each))
    needed = _DRIVERS.get(software.runtime or 0, 0)
    if cards.are_here and software.driver and software.driver < needed and not cards.each:
        yield Trap(
            "old-driver",
            f"The NVIDIA driver is {software.driver}, and CUDA {software.runtime} needs {needed}.",
            f"Install driver {needed} or later.",
            Severity.FATAL,
        )
    elif not cards.each:
        yield Trap(
            "no-gpu",
            "CUDA shows no NVIDIA GPU.",
            "Check nvidia-smi, or a container's --gpus all. To ask about a card, pass --gpu 12.0.",
            Severity.FATAL,
        )
    for card in dict.fromkeys(card for card in cards.each if card.sm_count and card.triton):
        path = tuning.path_for(card.capability, card.sm_count, card.triton or "")
        if unused := tuning.why_unused(path):
            yield Trap("unused-tuning", f"{unused}.", "Run sm12x tune again, if you had.")
    triton = software.versions.get("triton")
    if triton and any(emulates_fp8(capability, triton) for capability in capabilities):
        yield Trap(
            "old-triton-on-sm121",
            f"Triton {triton} runs FP8 products in 16 bits on sm_121: right, but slower.",
            "Use an engine release that brings Triton 3.8 or later.",
        )
    if len(capabilities) > 1:
        yield Trap(
            "mixed-cards",
            f"The cards differ in capability ({', '.join(map(dotted, capabilities))}). The plugin "
            "then runs no kernel of its own, and this report is of cards like the first.",
            "Serve on one kind, with CUDA_DEVICE_ORDER=PCI_BUS_ID and CUDA_VISIBLE_DEVICES.",
        )
    for name in sorted(os.environ.keys() - settings.VARIABLES):
        if name.startswith("SM12X_"):
            (nearest,) = difflib.get_close_matches(name, settings.VARIABLES, 1, cutoff=0)
            problem = f"The plugin reads no variable called {name!r}."
            yield Trap("unknown-variable", problem, f"The nearest that it reads is {nearest}.")


def of_installation(cli: Cli, software: Software) -> Iterator[Trap]:
    version, newest = software.versions.get(cli.engine.package), cli.engine.tested[-1]
    if version and not cli.engine.is_tested(version):
        yield Trap(
            "unsupported-engine",
            f"The plugin has not been tested with {cli.engine.title} {version}.",
            f"Features that do not fit it stay off. The newest tested release is {newest}.",
        )
    if not cli.allows_plugin(os.environ.get(cli.ALLOW_LIST, "sm12x")):
        yield Trap(
            "plugin-not-allowed",
            f"{cli.ALLOW_LIST} leaves the plugin out, so --plugin is not recognized.",
            "Add sm12x to it, without spaces.",
            Severity.CHANGE,
        )


def of_checkpoint(checkpoint: Checkpoint) -> Iterator[Trap]:
    model, quantization = checkpoint.model, checkpoint.model.quantization
    if checkpoint.file and checkpoint.file.name != CONFIG:
        yield Trap(
            "other-config",
            f"The engines read only {CONFIG}, and not {checkpoint.file.name!r}.",
            f"Save it as {CONFIG}, in the folder with the weights, and ask again.",
            Severity.UNKNOWN,
        )
    if model.dense == UNFETCHED:
        problem = f"The format is {UNFETCHED}."
        yield Trap("file-not-fetched", problem, "Run doctor once with the Hub in reach.")
    scales = quantization.get("scale_fmt")
    if str(scales).lower() == "ue8m0" != scales and model.dense.has_float_blocks:
        problem = f"The engines take scale_fmt {scales!r} for float32, as they mind its case."
        yield Trap("scale-format-ignored", problem, 'Write "ue8m0".')


def of_memory(outcome: Outcome, cards: Cards) -> Iterator[Trap]:
    """Yield the traps in the memory that the engine has planned for a command."""
    memory, read = outcome.memory, outcome.settings
    assert memory is not None and read is not None
    if not any(card.memory_bytes for card in cards.each):
        problem = "The engine builds it, but doctor does not know this card's memory."
        remedy = "Compare the weights below with it, or run doctor beside the cards."
        yield Trap("unchecked-memory", problem, remedy, Severity.UNKNOWN)
    if (memory.cache or 0) < _MARGIN and (memory.cache_tokens or 0) < 2 * (
        memory.context_length or 0
    ):
        yield Trap(
            "tight-fit",
            f"Only {(memory.cache or 0) / GIB:.1f} GiB or so are left for the KV cache.",
            "If it runs out of memory, lower the largest batch, or add cards.",
        )
    if is_spark(cards.each[0].capability):
        yield Trap(
            "unified-memory",
            "A DGX Spark's GPU shares its memory with the system, which hangs if it runs out.",
            f"Keep the memory fraction at {UNIFIED_SHARE} or less, and close other programs.",
        )
    elif (host := memory.host * read.world_size // read.nodes) > GIB:
        problem = f"It keeps {host / GIB:.0f} GiB in the host's memory."
        has = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if cards.are_here and host > has:
            remedy = f"This machine has {has / GIB:.0f} GiB. Add memory, or machines."
            yield Trap("host-memory", problem, remedy, Severity.FATAL)
        else:
            yield Trap("host-memory", problem, "Have that much free.")


def of_links(read: Settings, cards: Cards) -> Iterator[Trap]:
    links = None
    if cards.each[0].capability != (12, 0) or read.world_size <= read.nodes:
        return
    with contextlib.suppress(OSError):
        if cards.are_here and read.nodes == 1:
            links = result.find(range(read.world_size), result.folder())
    is_checked = settings.LINK_CHECK not in settings.disabled()
    if links is None:
        by_hand = "If the start hangs, set NCCL_P2P_DISABLE=1 and pass --disable-custom-all-reduce."
        at_start = "The plugin does that at its first start."
        yield Trap(
            "unchecked-pcie",
            "The cards talk over PCIe. The links are unchecked, and peer-to-peer copies hang "
            "behind some IOMMU and ACS settings.",
            f"Run sm12x check --links. {at_start if is_checked and read.nodes == 1 else by_hand}",
        )
    elif links.verdict != result.BROKEN:
        speed = f"an all-reduce sums {links.large_gigabytes_per_second} GB/s"
        again = "Run sm12x check --links again after a change in the BIOS."
        yield Trap("checked-pcie", f"{links.summary}, and {speed}.", again)
    elif is_checked:
        remedy = "--plugin sm12x starts without them."
        yield Trap("broken-peer-to-peer", f"{links.summary}.", remedy, Severity.REMOVED)
    else:
        remedy = f"The start may hang, unless you {links.remedy}."
        yield Trap("broken-peer-to-peer", f"{links.summary}.", remedy)


def of_toolkit(model: Model, cards: Cards, software: Software) -> Iterator[Trap]:
    if not (model.has_indexer and is_sm12x(cards.each[0].capability)):
        return
    problem = (
        "This model's sparse attention is compiled with nvcc 12.9 or later, and none is found."
    )
    if (software.deep_gemm_nvcc or software.pip_nvcc or software.nvcc or (0, 0)) < toolkit.OLDEST:
        remedy = software.toolkit_remedy or "Install that toolkit, and point CUDA_HOME at it."
        yield Trap("indexer-needs-nvcc", problem, remedy, Severity.CHANGE)
    elif software.pip_nvcc and not software.deep_gemm_nvcc:
        remedy = "--plugin sm12x points CUDA_HOME at the toolkit that pip installed."
        yield Trap("indexer-needs-nvcc", problem, remedy, Severity.REMOVED)
