"""What a vLLM worker knows of its card, its settings and the model that it is loading."""

from typing import Any

import torch

from sm12x_plugin.autotune.server import Server, Serving
from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.capability import Capability
from sm12x_plugin.engines.vllm import card, compat
from sm12x_plugin.engines.vllm.config import model_of
from sm12x_plugin.engines.vllm.enable import AUTOTUNING, current_options, installer, last_config
from sm12x_plugin.policy.options import Options
from sm12x_plugin.runtime.arguments import ACTIVATION_DTYPES
from sm12x_plugin.runtime.dtypes import FP8, SCALE_DTYPES


class VllmServer(Server):
    """A worker of vLLM's."""

    def capability(self, index: int | None = None) -> Capability:
        return card.own_capability(index)

    def options(self) -> Options | None:
        return current_options()

    def serving(self) -> Serving:
        if (config := last_config()) is None:
            return Serving()
        # The experts get every data-parallel rank's tokens.
        ranks = config.parallel_config.data_parallel_size
        pools = "enable_sleep_mode", "enable_cumem_allocator"
        autotunes = getattr(config.kernel_config, "enable_flashinfer_autotune", False)
        return Serving(
            largest=ranks * config.scheduler_config.max_num_batched_tokens,
            is_pooled=any(getattr(config.model_config, name, False) for name in pools),
            autotunes=bool(autotunes) and not installer.why_off(AUTOTUNING),
        )

    def process_group(self) -> torch.distributed.ProcessGroup | None:
        """Include the data-parallel ranks, which exchange tokens for their experts."""
        if not compat.model_parallel_is_initialized() or (config := last_config()) is None:
            return None
        # A rank that joins later would wait for those that are serving.
        is_fixed = not config.parallel_config.enable_elastic_ep
        has_experts = config.model_config is not None and config.model_config.is_moe
        group = compat.get_ep_group() if has_experts and is_fixed else compat.get_tp_group()
        return group.cpu_group

    def why_unsupported(self) -> str | None:
        is_invariant = compat.envs.VLLM_BATCH_INVARIANT
        return "kernel does not support batch invariance" if is_invariant else None


SERVER = VllmServer(compat.ENGINE)


def current_model() -> Model | None:
    """Return the model that is being loaded."""
    return model_of(compat.get_current_vllm_config_or_none())


def has_ue8m0_scales() -> bool:
    return (model := current_model()) is not None and model.dense.scale == "ue8m0"


def is_weight_only(op: str) -> bool:
    """Return whether the checkpoint leaves the activations of its MX layers in 16 bits."""
    if (model := current_model()) is None:
        return False
    if model.producer in ("native", "modelopt", "compressed-tensors"):
        return (model.experts.format if op == "moe" and model.experts else model.dense).weight_only
    # For Quark, and for what the user has quantized as it loads, vLLM's own keys say.
    has_keys = model.producer in ("quark", "none")
    return not has_keys and (model.quantization.count("act_bits") or 16) > 8


def why_not_linear(scheme: str, dtype: torch.dtype) -> str | None:
    """Return why vLLM's settings keep a dense layer from us. `scheme` is vLLM's word for it."""
    if (config := last_config()) is not None:
        by_scheme = getattr(config.kernel_config, "linear_backend_per_quant", None) or {}
        if (backend := by_scheme.get(scheme) or config.kernel_config.linear_backend) != "auto":
            return f"the linear backend {backend} was asked for"
    if dtype not in ACTIVATION_DTYPES:
        return f"kernel does not support {dtype} outputs"
    return SERVER.why_unsupported()


def is_plain_fp8(key: Any) -> bool:
    return (
        key is not None
        and key.dtype == FP8
        and key.symmetric
        and key.scale.dtype in SCALE_DTYPES
        and key.scale2 is None
    )
