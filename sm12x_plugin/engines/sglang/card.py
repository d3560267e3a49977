"""What a scheduler process knows of its own card and settings."""

import dataclasses
from typing import Any

import torch

from sm12x_plugin.core.settings import Options
from sm12x_plugin.engines.chooser import Chooser
from sm12x_plugin.engines.race import Serving
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.enable import AUTOTUNING, installer


def _serving() -> Serving:
    settings, schedule = compat.get_exec(), compat.get_schedule()
    graphs, drafts = (
        settings.graph.cuda_graph_config,
        compat.get_spec().speculative_num_draft_tokens,
    )
    phases = graphs.decode, graphs.prefill
    decode, prefill = ((each.backend != "disabled" and each.bs) or () for each in phases)
    sizes = *decode, *(size * (drafts or 1) for size in decode), *prefill
    chunk = schedule.chunked_prefill_size or 0
    largest = max(chunk if chunk > 0 else schedule.max_prefill_tokens, *sizes, 1)
    # The experts get the tokens of every attention rank.
    ranks = compat.get_parallel().attn_dp_size
    autotunes = not (settings.kernel.disable_flashinfer_autotune or installer.why_off(AUTOTUNING))
    return Serving(sizes, ranks * largest, settings.features.enable_memory_saver, autotunes)


def _process_group() -> Any:
    has_group = compat.model_parallel_is_initialized()
    return getattr(compat.get_parallel().tp_group, "cpu_group", None) if has_group else None


def _capability(index: int | None) -> tuple[int, int]:
    return torch.cuda.get_device_capability(index)


chooser = Chooser(log_once, _capability, Options.from_environment, _serving, _process_group)
choose = chooser.choose
# The launcher chooses a runner before it has settled the batch sizes.
launchers_chooser = dataclasses.replace(chooser, serving=lambda: Serving(largest=8192))


def why_unsupported() -> str | None:
    if compat.is_batch_invariant_mode_enabled():
        return "deterministic inference is on, and the order of a sum depends on the batch size"
    return None
