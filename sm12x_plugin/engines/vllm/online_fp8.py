"""Doctor's offer of vLLM's own quantization at load, for an NVFP4 checkpoint's 16-bit layers."""

import json
import shlex
from collections.abc import Iterator

from sm12x_plugin.checkpoint.weights import unquantized_matrices
from sm12x_plugin.core.capability import is_sm12x
from sm12x_plugin.policy.deployment import Deployment, Trap
from sm12x_plugin.policy.memory import GIB

FLAG = "--quantization-config"
# vLLM matches a merged layer by its own name, or by those of all its parts. kv_b_proj is left
# out, as decode reads a 16-bit copy of it. So are the routers, the indexers and the head.
_ATTENTION = {
    "kv_a_proj_with_mqa": "fused_qkv_a_proj|q_a_proj|kv_a_proj_with_mqa",
    "q_b_proj": "q_b_proj|q_proj",
    "q_proj": "qkv_proj|[qkv]_proj",
    "o_proj": "o_proj",
}
_MLP = {"gate_proj": "gate_up_proj|gate_proj|up_proj", "down_proj": "down_proj"}
# By a module's name in checkpoints: its pattern in vLLM, and those of its matrices.
_MODULES = {
    "self_attn": ("self_attn", _ATTENTION),
    "mlp": ("mlp", _MLP),
    "mlp.shared_experts": (r"\w+\.shared_experts?", _MLP),
}


def offer(deployment: Deployment) -> Iterator[Trap]:
    model = deployment.model
    is_nvfp4 = model.dense.global_scale or (model.experts and model.experts.format.global_scale)
    is_open = is_sm12x(deployment.capability) and FLAG not in deployment.launch.flags()
    if not (is_nvfp4 and is_open) or model.is_v4:  # V4's are in FP8 already.
        return
    weights, patterns, saved = unquantized_matrices(model, deployment.ranks), [], 0
    for module, (pattern, matrices) in _MODULES.items():
        if found := [name for name in matrices if f"{module}.{name}" in weights]:
            patterns.append(rf"{pattern}\.({'|'.join(matrices[name] for name in found)})")
            saved += sum(weights[f"{module}.{name}"] for name in found)
    if patterns:
        # With "linear" in place of "targets", vLLM would requantize the NVFP4 layers too.
        target = rf"re:.*model\.layers\.\d+\.({'|'.join(patterns)})$"
        words = FLAG, json.dumps({"targets": {target: "fp8_per_block"}})
        yield Trap(
            "unquantized-dense-layers",
            f"Every token reads {2 * saved / GIB:.2f} GiB a rank of dense layers that are in 16 "
            f"bits. FP8 would save {saved / GIB:.2f} GiB of that, at a loss of precision.",
            f"If you accept the loss, add {shlex.join(words)}",
        )
