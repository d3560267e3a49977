"""Engine settings that the plugin turns on where the build can really do what they ask."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.capability import Capability, is_sm12x


class Build(Protocol):
    """The engine answers from its loaded modules, and doctor from files. Asked only if needed."""

    @property
    def model(self) -> Model: ...

    @property
    def capability(self) -> Capability: ...

    def has_capable_deep_gemm(self) -> bool: ...

    def plugin_serves_wo_a(self) -> bool: ...

    def stored_wo_a_dtype(self) -> str | None:
        """As safetensors names it, or None if the checkpoint's header cannot be read."""


class Decision(NamedTuple):
    on: bool
    why: str
    # The engine itself overrules a user who asks for it.
    impossible: bool = False


class Rule(NamedTuple):
    variable: str
    # None where the model or the card is none of this switch's business.
    judge: Callable[[Build], Decision | None]

    def decide(self, build: Build, explicit: bool | None) -> Decision | None:
        """`explicit` is the user's own setting, which the plugin never reverses."""
        decision = self.judge(build)
        if decision is None or explicit is None or explicit == decision.on or decision.impossible:
            return decision
        return Decision(explicit, "that is your own setting")


def is_v4_on_sm12x(model: Model, capability: Capability) -> bool:
    return model.architecture == "DeepseekV4ForCausalLM" and is_sm12x(capability)


def _judge_fp8_wo_a(build: Build) -> Decision | None:
    if not is_v4_on_sm12x(build.model, build.capability):
        return None
    has_deep_gemm = build.has_capable_deep_gemm()
    if not (has_deep_gemm or build.plugin_serves_wo_a()):
        return Decision(False, "this build's DeepGEMM has no sm_12x kernels", impossible=True)
    if build.model.dense.block != (128, 128):
        return Decision(False, "FP8 wo_a needs scale blocks of 128x128")
    dtype = build.stored_wo_a_dtype()
    if dtype not in (None, "F8_E4M3"):
        return Decision(False, f"the checkpoint stores wo_a as {dtype}")
    evidence = "the checkpoint's wo_a is FP8" if dtype else "the config says that wo_a is FP8"
    runner = "this build's DeepGEMM" if has_deep_gemm else "the plugin's grouped kernel"
    return Decision(True, f"{evidence}, and {runner} can run it")


FP8_WO_A = Rule("SGLANG_OPT_FP8_WO_A_GEMM", _judge_fp8_wo_a)
SGLANG = (FP8_WO_A,)
