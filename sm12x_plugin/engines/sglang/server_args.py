"""What SGLang's launcher knows while it resolves its arguments, before any weights load."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.fields import CheckpointError
from sm12x_plugin.checkpoint.model import Experts, Model, describe
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.sglang import compat, hooks
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.enable import installer
from sm12x_plugin.ops.moe.spec import MoeSpec, experts_spec
from sm12x_plugin.policy.decide import why_off
from sm12x_plugin.policy.options import Options

# The steps at which we act, in their order. The last has SGLang's last word on its variables.
MODEL_DEFAULTS = "model_hook:handle_model_specific_adjustments"
FORMAT_DEFAULTS = "moe_hook:handle_moe_kernel_config"
ENVIRONMENT = "serving_hook:handle_environment_variables"


class ServerArgsView:
    def __init__(self, server_args: Any, options: Options) -> None:
        self.raw, self.options = server_args, options
        self.resolved = compat.resolving_view(server_args)

    @functools.cached_property
    def indices(self) -> range:
        """The indices of the GPUs that this server will use on this node."""
        import torch

        flags = self.resolved
        if flags.device != "cuda" or torch.version.hip:
            return range(0)
        # Before 1.0, this flag turned dp_size into a split of the same GPUs.
        replicas = 1 if getattr(flags, "enable_dp_attention", False) else flags.dp_size
        count = max(1, flags.tp_size * flags.pp_size * replicas // flags.nnodes)
        return range(flags.base_gpu_id, torch.cuda.device_count(), flags.gpu_id_step)[:count]

    @functools.cached_property
    def cards(self) -> dict[Capability, str]:
        """The name of each kind of card that this server will use, by its capability."""
        from torch import cuda

        return {cuda.get_device_capability(i): cuda.get_device_name(i) for i in self.indices}

    @property
    def capability(self) -> Capability:
        return next(iter(self.cards))

    @functools.cached_property
    def model(self) -> Model:
        config = self._model_config
        fields, modelopt = config.hf_config.to_dict(), None
        if not fields.get("quantization_config"):
            with contextlib.suppress(CheckpointError):  # SGLang has sources that we cannot read.
                modelopt = files.modelopt_of(config.model_path)
        try:
            model = describe(fields, modelopt)
        except CheckpointError as error:
            log_once(logging.WARNING, f"no checks by format, as the config is unusual: {error}")
            return describe({"model_type": "unusual"})
        # V4's experts are FP4 unless its config says otherwise, but SGLang looks at the weights.
        is_v4 = model.is_v4 and model.producer == "native"
        experts = model.experts
        if is_v4 and experts and experts.format.name == "mxfp4" and not config.is_fp4_experts:
            return model._replace(experts=experts._replace(format=model.dense))
        return model

    @property
    def dtype(self) -> Any:
        return self._model_config.dtype

    def experts_spec(self, experts: Experts) -> MoeSpec:
        flags = self.resolved
        # An all-to-all backend means expert parallelism, which SGLang writes down only later.
        ep = flags.tp_size if flags.moe_a2a_backend != "none" else flags.ep_size
        return experts_spec(
            self.model, experts, max(1, flags.tp_size // ep // flags.moe_dp_size), ep
        )

    @property
    def attention_ranks(self) -> int:
        flags = self.resolved
        if getattr(flags, "enable_dp_attention", False):
            return max(1, flags.tp_size // flags.dp_size)
        return max(1, flags.tp_size // (getattr(flags, "attn_dp_size", None) or 1))

    def declare(self, **fields: Any) -> None:
        compat.declare_resolution(self.raw, "sm12x", **fields)

    def plugin_serves_wo_a(self) -> bool:
        if self.resolved.enable_deterministic_inference:
            return False  # The order of its sums depends on the batch size.
        is_off = any(why_off("linear", capability, self.options) for capability in self.cards)
        return not (is_off or hooks.WO_A.why_off()) and hooks.WO_A_EINSUM.still_needed()

    def why_no_mx(self) -> str | None:
        """Return why the plugin's kernels would not take the checkpoint's experts as MX ones."""
        experts = self.model.experts
        if experts is None or not experts.format.is_mx:
            return "the checkpoint does not store its experts in that format"
        if (producer := self.model.producer) not in ("native", "modelopt"):
            return f"SGLang loads {producer} checkpoints by a path that the plugin does not take"
        return self._why_not(experts, hooks.MX_EXPERTS)

    def plugin_takes_nvfp4(self) -> bool:
        experts = self.model.experts
        return experts is not None and not self._why_not(experts, hooks.NVFP4_EXPERTS)

    def _why_not(self, experts: Experts, feature: Feature) -> str | None:
        flags = self.resolved
        for flag, used in (
            ("--enable-deterministic-inference", flags.enable_deterministic_inference),
            ("--enable-lora", flags.enable_lora or flags.lora_paths),
            ("--enable-symm-mem", flags.enable_symm_mem),
            ("--moe-a2a-backend", flags.moe_a2a_backend != "none"),
        ):
            if used:
                return f"it does not support {flag}"
        reasons = (why_off("moe", capability, self.options) for capability in self.cards)
        return (
            next(filter(None, reasons), None)
            or self.experts_spec(experts).why_unsupported()
            or installer.why_off(feature)
        )

    def stored_wo_a_dtype(self) -> str | None:
        config = self._model_config
        # SGLang's own probe reads a header from the Hub, but needs an index file.
        probe = getattr(compat.model_hook, "_probe_wo_a_weight_dtype", lambda *_: None)
        local = files.stored_dtype(Path(config.model_path), ".wo_a.weight")
        return local or probe(config, self.resolved.download_dir)

    @property
    def _model_config(self) -> Any:
        return compat.model_config_of(self.raw)


Action = Callable[[ServerArgsView], None]


def at_step(step: str, reason: str, *after: Action, before: Action | None = None) -> Hook:
    """Return a hook on a step of the resolution. An action stops the launch with ValueError."""

    def act(server_args: Any, actions: Iterable[Action]) -> None:
        view = ServerArgsView(server_args, Options.from_environment())
        if view.cards:  # Otherwise there is no NVIDIA GPU to judge by.
            for action in actions:
                action(view)

    def around(original: Callable[[Any], None], server_args: Any) -> None:
        act(server_args, [before] if before else [])
        original(server_args)
        act(server_args, after)

    return Hook(f"{compat.ARGUMENTS}.{step}", ("server_args",), around, reason)
