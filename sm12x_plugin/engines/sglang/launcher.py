"""What SGLang's launcher knows while it resolves its arguments, before any weights load."""

import functools
import logging
from pathlib import Path
from typing import Any

from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.formats import MX_FORMATS
from sm12x_plugin.checkpoint.model import Model, describe
from sm12x_plugin.common.capability import Capability
from sm12x_plugin.engines.sglang import mx_loading, selection
from sm12x_plugin.engines.sglang.log import log_once
from sm12x_plugin.policy import ops
from sm12x_plugin.policy.ops import Options


class Launch:
    """A `policy.switches.Build`."""

    def __init__(self, server_args: Any, options: Options) -> None:
        from sglang.srt.arg_groups.model_override_base import resolving_view

        self.raw, self.resolved, self.options = server_args, resolving_view(server_args), options

    @classmethod
    def if_enabled(cls, server_args: Any) -> "Launch | None":
        """None too where there is no NVIDIA GPU to judge by."""
        options = Options.if_enabled()
        launch = options and cls(server_args, options)
        return launch if launch and launch.cards else None

    @functools.cached_property
    def cards(self) -> dict[Capability, str]:
        """A name for each kind among the GPUs that this server will use on this node."""
        import torch

        flags = self.resolved
        if flags.device != "cuda" or torch.version.hip:
            return {}
        # Before 1.0, this flag turned dp_size into a split of the same GPUs.
        replicas = 1 if getattr(flags, "enable_dp_attention", False) else flags.dp_size
        count = max(1, flags.tp_size * flags.pp_size * replicas // flags.nnodes)
        used = range(flags.base_gpu_id, torch.cuda.device_count(), flags.gpu_id_step)[:count]
        return {torch.cuda.get_device_capability(i): torch.cuda.get_device_name(i) for i in used}

    @property
    def capability(self) -> Capability:
        return next(iter(self.cards))

    @functools.cached_property
    def model(self) -> Model:
        config = self._model_config.hf_config.to_dict()
        try:
            return describe(config)
        except CheckpointError as error:
            log_once(logging.WARNING, f"no checks by format, as the config is unusual: {error}")
            return describe({"model_type": "unusual"})

    def has_capable_deep_gemm(self) -> bool:
        from sglang.srt.layers import deep_gemm_wrapper

        return bool(deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0)

    def plugin_serves_wo_a(self) -> bool:
        if self.resolved.enable_deterministic_inference:
            return False  # The order of its sums depends on the batch size.
        return all(selection.serves_wo_a(capability, self.options) for capability in self.cards)

    def mx_problem(self) -> str | None:
        """Why the plugin's kernels would not take the checkpoint's experts as MX ones."""
        flags, experts = self.resolved, self.model.experts
        if experts is None or experts.scheme.format not in MX_FORMATS:
            return "the checkpoint does not store its experts in that format"
        if problem := mx_loading.producer_problem(self.model):
            return problem
        for flag, used in (
            ("--enable-deterministic-inference", flags.enable_deterministic_inference),
            ("--enable-lora", flags.enable_lora or flags.lora_paths),
            ("--moe-a2a-backend", flags.moe_a2a_backend != "none"),
        ):
            if used:
                return f"it does not support {flag}"
        problems = (ops.problem("moe", capability, self.options) for capability in self.cards)
        return next(filter(None, problems), None) or mx_loading.seam_problem()

    def stored_wo_a_dtype(self) -> str | None:
        from sglang.srt.arg_groups import model_hook

        config = self._model_config
        # SGLang's own probe reads a header from the Hub, but needs an index file.
        probe = getattr(model_hook, "_probe_wo_a_weight_dtype", lambda *_: None)
        local = files.stored_dtype(Path(config.model_path), ".wo_a.weight")
        return local or probe(config, self.resolved.download_dir)

    @property
    def _model_config(self) -> Any:
        from sglang.srt.arg_groups.model_override_base import model_config_of

        return model_config_of(self.raw)
