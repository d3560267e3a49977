"""Engine settings that the plugin turns on where the build can really do what they ask."""

from typing import NamedTuple

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.capability import Capability, is_sm12x

FP8_WO_A = "SGLANG_OPT_FP8_WO_A_GEMM"


class Decision(NamedTuple):
    on: bool
    why: str


def is_v4_on_sm12x(model: Model, capability: Capability) -> bool:
    return model.architecture == "DeepseekV4ForCausalLM" and is_sm12x(capability)


def fp8_wo_a(
    model: Model, has_deep_gemm: bool, has_ours: bool, dtype: str | None, explicit: bool | None
) -> Decision:
    """For V4 on sm_12x. `dtype` is wo_a's in the checkpoint, and `explicit` the user's setting."""
    if not (has_deep_gemm or has_ours):
        return Decision(False, "this build's DeepGEMM has no sm_12x kernels")  # SGLang insists.
    if explicit is not None:
        return Decision(explicit, "that is your own setting")
    if model.dense.block != (128, 128):
        return Decision(False, "FP8 wo_a needs scale blocks of 128x128")
    if dtype not in (None, "F8_E4M3"):
        return Decision(False, f"the checkpoint stores wo_a as {dtype}")
    evidence = "the checkpoint's wo_a is FP8" if dtype else "the config says that wo_a is FP8"
    runner = "this build's DeepGEMM" if has_deep_gemm else "the plugin's grouped kernel"
    return Decision(True, f"{evidence}, and {runner} can run it")
