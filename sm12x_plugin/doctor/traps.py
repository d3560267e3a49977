"""Traps that do not depend on the engine's choice of kernel."""

import os
from collections.abc import Iterator, Sequence
from types import ModuleType

from sm12x_plugin.checkpoint.layers import splits_block
from sm12x_plugin.core.capability import Capability, dotted, emulates_fp8
from sm12x_plugin.core.formats import BLOCK_SIZES, WeightFormat
from sm12x_plugin.policy.deployment import Deployment, Software, Trap


def of_machine(capabilities: Sequence[Capability], software: Software) -> Iterator[Trap]:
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


def of_installation(engine: ModuleType, software: Software) -> Iterator[Trap]:
    version, newest = software.versions.get(engine.PACKAGE), engine.ENGINE.tested[-1]
    if version and not engine.ENGINE.is_tested(version):
        yield Trap(
            "unsupported-engine",
            f"The plugin has not been tested with {engine.NAME} {version}.",
            f"Features that do not fit it stay off, and its kernels are forecast from the nearest "
            f"tested release. Install {engine.PACKAGE}=={newest}.",
        )
    allowed = os.environ.get(engine.ALLOW_LIST)
    if allowed and "sm12x" not in map(str.strip, allowed.split(",")):
        yield Trap(
            "plugin-not-allowed",
            f"{engine.ALLOW_LIST} leaves the plugin out, so --plugin is not recognized.",
            "Add sm12x to it.",
        )


def of_shards(engine: ModuleType, deployment: Deployment) -> Iterator[Trap]:
    model, ranks, experts = deployment.model, deployment.ranks, deployment.model.experts
    dense = [(width, model.dense) for width in model.mlp_widths]
    sizes = _ranks_that_fit([*dense, (experts.inner, experts.format)] if experts else dense)

    def trap(whose: str, width: int, format: WeightFormat, outcome: str, remedy: str) -> Trap:
        in_blocks = format.name == "block"
        shards = f"{ranks} shards of whole scale blocks" if in_blocks else f"{ranks} shards"
        return Trap(
            "split-scale-block" if in_blocks else "uneven-shards",
            f"{whose} width of {width} does not divide into {shards}, so {outcome}.",
            f"{remedy} a tensor parallel size of {sizes}.",
        )

    for width, format in dense:
        if not _fits(width, ranks, format):
            yield trap("A dense MLP's", width, format, "the model may not load", "Use")
    if experts and not _fits(experts.inner, ranks, experts.format):
        side = (deployment.experts_spec(experts).format.block or (0,))[0]
        loads = side in BLOCK_SIZES and experts.inner % ranks == 0
        loads = loads and engine.refines_blocks(deployment)
        outcome = f"they run on slower blocks of {side}" if loads else "they may not load"
        flags = engine.expert_parallel_flags(ranks)
        remedy = f"Pass {' '.join(flags)}, or use"
        found = trap("The experts'", experts.inner, experts.format, outcome, remedy)
        yield found._replace(flags=() if loads else flags)


def _fits(width: int, ranks: int, format: WeightFormat) -> bool:
    return width % ranks == 0 and (ranks == 1 or not splits_block(width, ranks, format))


def _ranks_that_fit(widths: Sequence[tuple[int, WeightFormat]]) -> str:
    sizes = (1, 2, 4, 8, 16)
    return " or ".join(str(n) for n in sizes if all(_fits(w, n, format) for w, format in widths))
