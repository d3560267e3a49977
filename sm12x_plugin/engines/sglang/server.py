"""What a process of SGLang's knows of its card and its settings."""

import torch

from sm12x_plugin.autotune.server import Server, Serving
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.enable import AUTOTUNING, installer
from sm12x_plugin.policy.options import Options


class Scheduler(Server):
    """A scheduler, which holds one rank's layers."""

    def capability(self, index: int | None = None) -> Capability:
        return torch.cuda.get_device_capability(index)

    def options(self) -> Options:
        return Options.from_environment()

    def serving(self) -> Serving:
        settings, schedule = compat.get_exec(), compat.get_schedule()
        phases = settings.graph.cuda_graph_config.decode, settings.graph.cuda_graph_config.prefill
        decode, prefill = (max((each.backend != "disabled" and each.bs) or [1]) for each in phases)
        drafts = compat.get_spec().speculative_num_draft_tokens or 1
        chunk = schedule.chunked_prefill_size or 0
        largest = max(chunk if chunk > 0 else schedule.max_prefill_tokens, decode * drafts, prefill)
        is_off = settings.kernel.disable_flashinfer_autotune or installer.why_off(AUTOTUNING)
        # The experts get the tokens of every attention rank.
        ranks = compat.get_parallel().attn_dp_size
        return Serving(ranks * largest, settings.features.enable_memory_saver, not is_off)

    def process_group(self) -> torch.distributed.ProcessGroup | None:
        has_group = compat.model_parallel_is_initialized()
        return getattr(compat.get_parallel().tp_group, "cpu_group", None) if has_group else None

    def why_unsupported(self) -> str | None:
        if compat.is_batch_invariant_mode_enabled():
            return "deterministic inference is on, and the order of a sum depends on the batch size"
        return None


class Launcher(Scheduler):
    """The launcher, which chooses the runner of MX experts before it has settled batch sizes."""

    def serving(self) -> Serving:
        return Serving(largest=8192)


SERVER, LAUNCHER = Scheduler(compat.ENGINE), Launcher(compat.ENGINE)
