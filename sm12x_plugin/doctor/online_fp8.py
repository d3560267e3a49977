"""Doctor's offer of vLLM's own quantization at load, for an NVFP4 checkpoint's 16-bit layers."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence

from sm12x_plugin.doctor.dry_run.outcome import UNQUANTIZED, Layer
from sm12x_plugin.doctor.trap import Trap
from sm12x_plugin.policy.memory import GIB

FLAG = "--quantization-config"
# vLLM matches a merged layer by its own name, or by those of all its parts. kv_b_proj is left
# out, as decode reads a 16-bit copy of it. So are the routers, the indexers and the head.
_ATTENTION = (
    "fused_qkv_a_proj|q_a_proj|kv_a_proj_with_mqa",
    "q_b_proj|q_proj",
    "qkv_proj|[qkv]_proj",
    "o_proj",
)
_MLP = "gate_up_proj|gate_proj|up_proj", "down_proj"
_MODULES = {"self_attn": _ATTENTION, "mlp": _MLP, r"\w+\.shared_experts?": _MLP}
_LAYER = r".*model\.layers\.\d+\."


def offer(layers: Sequence[Layer]) -> Iterator[Trap]:
    """Yield the flag for those matrices that are in 16 bits in every layer."""
    if not any(layer.format == "NVFP4" for layer in layers):
        return
    patterns, size = [], 0
    for module, matrices in _MODULES.items():
        chosen = []
        for names in matrices:
            found = [
                each for each in layers if re.fullmatch(rf"{_LAYER}{module}\.({names})", each.name)
            ]
            if {each.format for each in found} == {UNQUANTIZED}:
                chosen.append(names)
                size += sum(each.weight_bytes for each in found)
        patterns += [rf"{module}\.({'|'.join(chosen)})"] * bool(chosen)
    if patterns:
        # With "linear" in place of "targets", vLLM would requantize the NVFP4 layers too.
        words = (
            FLAG,
            json.dumps({"targets": {f"re:{_LAYER}({'|'.join(patterns)})$": "fp8_per_block"}}),
        )
        yield Trap(
            "unquantized-dense-layers",
            f"Every token reads {size / GIB:.2f} GiB a rank of dense layers that are in 16 "
            f"bits. FP8 would save {size / 2 / GIB:.2f} GiB of that, at a loss of precision.",
            f"If you accept the loss, add {shlex.join(words)}",
        )
