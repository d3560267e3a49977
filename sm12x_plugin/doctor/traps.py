"""Traps in the machine, the installation and the checkpoint's files."""

import contextlib
import difflib
import os
import re
from collections.abc import Iterator
from types import ModuleType

from sm12x_plugin.checkpoint.files import CONFIG, UNFETCHED, Checkpoint
from sm12x_plugin.core import settings, tuning
from sm12x_plugin.core.capability import dotted, emulates_fp8, is_sm12x
from sm12x_plugin.doctor.machine import Cards
from sm12x_plugin.engines import source, toolkit
from sm12x_plugin.links import result
from sm12x_plugin.policy.deployment import NONE, Deployment, Severity, Software, Trap
from sm12x_plugin.policy.gates import E5M2_REMEDY, e5m2_refusal

REMOTE_CODE = "needs-remote-code"
# By the major version of the CUDA runtime: the first driver that runs it on sm_12x.
_DRIVERS = {12: 570, 13: 580}
_ONLY_SILU = re.compile(r"deepseek_v|glm_moe_dsa")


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
            "goes by each worker's own, but the engines pick most kernels by the first card.",
            "Serve on one kind, with CUDA_DEVICE_ORDER=PCI_BUS_ID and CUDA_VISIBLE_DEVICES.",
        )
    for name in sorted(os.environ.keys() - settings.VARIABLES):
        if name.startswith("SM12X_"):
            (nearest,) = difflib.get_close_matches(name, settings.VARIABLES, 1, cutoff=0)
            problem = f"The plugin reads no variable called {name!r}."
            yield Trap("unknown-variable", problem, f"The nearest that it reads is {nearest}.")


def of_installation(engine: ModuleType, software: Software) -> Iterator[Trap]:
    version, newest = software.versions.get(engine.PACKAGE), engine.ENGINE.tested[-1]
    if version and not engine.ENGINE.is_tested(version):
        yield Trap(
            "unsupported-engine",
            f"The plugin has not been tested with {engine.NAME} {version}.",
            f"Features that do not fit it stay off, and its kernels are forecast from the nearest "
            f"tested release. The newest of those is {newest}.",
        )
    if not engine.allows_plugin(os.environ.get(engine.ALLOW_LIST, "sm12x")):
        yield Trap(
            "plugin-not-allowed",
            f"{engine.ALLOW_LIST} leaves the plugin out, so --plugin is not recognized.",
            "Add sm12x to it, without spaces.",
            Severity.CHANGE,
        )


def of_checkpoint(checkpoint: Checkpoint) -> Iterator[Trap]:
    model, quantization = checkpoint.model, checkpoint.model.quantization
    if checkpoint.file and checkpoint.file.name != CONFIG:
        yield Trap(
            "other-config",
            f"The engines read only {CONFIG}, and this report is of {checkpoint.file.name!r}.",
            f"Save it as {CONFIG}, in the folder with the weights.",
            Severity.CHANGE,
        )
    if model.dense == UNFETCHED:
        problem = f"The format is {UNFETCHED}, so kernels and memory are not forecast."
        yield Trap("file-not-fetched", problem, "Run doctor once with the Hub in reach.")
    if refusal := e5m2_refusal(model):
        yield Trap("e5m2-weights", refusal, E5M2_REMEDY, Severity.FATAL)
    activation = model.config.text("hidden_act") or "silu"
    if _ONLY_SILU.match(model.model_type) and activation != "silu":
        problem = f"Its hidden_act is {activation!r}, and the engines build it only with 'silu'."
        remedy = f"Use the {CONFIG} that was published with the weights."
        yield Trap("unknown-model", problem, remedy, Severity.FATAL)
    scales = quantization.get("scale_fmt")
    if str(scales).lower() == "ue8m0" != scales and model.dense.has_float_blocks:
        problem = f"The engines take scale_fmt {scales!r} for float32, as they mind its case."
        yield Trap("scale-format-ignored", problem, 'Write "ue8m0".')


def of_architecture(engine: ModuleType, deployment: Deployment) -> Iterator[Trap]:
    """Both engines fall back on Transformers' own model, or on the checkpoint's code."""
    if not source.package_folder(engine.PACKAGE):
        return
    model, name = deployment.model, deployment.model.architecture
    has_code = "auto_map" in model.config
    has_config = _in_transformers(model.outer_type) or engine.has_config_class(model.outer_type)
    is_native = engine.has_architecture(name)
    has_model = is_native or _in_transformers(name, "modeling_auto.py")
    unknown = f"model_type {model.outer_type!r}" if not has_config else f"the architecture {name!r}"
    if not ((has_config and has_model) or has_code):
        problem = f"Neither {engine.NAME} nor its Transformers knows {unknown}."
        remedy = f"Check {CONFIG}, or upgrade {engine.NAME}."
        yield Trap("unknown-model", problem, remedy, Severity.FATAL)
        return
    if not ((has_config and has_model) or deployment.launch.trusts_code):
        problem = f"{engine.NAME} has to run the checkpoint's own Python code for {unknown}."
        remedy = "If you trust its publisher, pass --trust-remote-code."
        yield Trap(REMOTE_CODE, problem, remedy, Severity.CHANGE)
    if not is_native:
        problem = f"{engine.NAME} has no {name!r} of its own, and will try Transformers' model."
        yield Trap("transformers-fallback", problem, "Expect other kernels than those named here.")


def _in_transformers(name: str, files: str = "*auto*.py") -> bool:
    return source.has_text("transformers", f'"{re.escape(name)}"', f"models/auto/{files}")


def of_links(deployment: Deployment, cards: Cards) -> Iterator[Trap]:
    launch, links = deployment.launch, None
    if deployment.capability != (12, 0) or launch.cards <= launch.nodes:
        return
    with contextlib.suppress(OSError):
        if cards.are_here and launch.nodes == 1:
            links = result.find(range(launch.cards), result.folder())
    is_checked = launch.has_plugin and settings.LINK_CHECK not in deployment.options.disabled
    if links is None:
        by_hand = "If the start hangs, set NCCL_P2P_DISABLE=1 and pass --disable-custom-all-reduce."
        at_start = "The plugin does that at its first start."
        yield Trap(
            "unchecked-pcie",
            "The cards talk over PCIe. The links are unchecked, and peer-to-peer copies hang "
            "behind some IOMMU and ACS settings.",
            f"Run sm12x check --links. {at_start if is_checked and launch.nodes == 1 else by_hand}",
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


def of_deployment(engine: ModuleType, deployment: Deployment) -> Iterator[Trap]:
    software, launch = deployment.software, deployment.launch
    nvcc = software.deep_gemm_nvcc or software.with_plugin().nvcc or (0, 0)
    if deployment.model.has_indexer and is_sm12x(deployment.capability):
        problem = (
            "This model's sparse attention is compiled with nvcc 12.9 or later, and none is found."
        )
        if nvcc < toolkit.OLDEST:
            remedy = software.toolkit_remedy or "Install that toolkit, and point CUDA_HOME at it."
            yield Trap("indexer-needs-nvcc", problem, remedy, Severity.CHANGE)
        elif software.pip_nvcc and not software.deep_gemm_nvcc:
            remedy = "--plugin sm12x points CUDA_HOME at the toolkit that pip installed."
            yield Trap("indexer-needs-nvcc", problem, remedy, Severity.REMOVED)
    for pick in engine.picks(deployment):
        if pick.layer != "moe" and pick.with_plugin == NONE:
            problem = f"{engine.NAME} cannot serve its dense layers here: {pick.why}."
            remedy = "Use the other engine, or a checkpoint in another format."
            yield Trap("no-dense-kernel", problem, remedy, Severity.FATAL)
    for what, pattern in (
        ("kernels", engine.COMMAND.OTHER_KERNELS),
        ("kernels and memory", engine.COMMAND.OTHER_MEMORY),
    ):
        if flags := sorted(filter(pattern.fullmatch, launch.flags())):
            problem = f"Doctor does not follow {', '.join(flags)}, which can change the {what}."
            yield Trap("flag-not-forecast", problem, "The verdict is of the command without that.")
