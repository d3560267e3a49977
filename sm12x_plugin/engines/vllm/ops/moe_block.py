"""Runs the small batches of vLLM's `MoERunner` as one op of ours.

The runner's custom op returns the shared and the routed experts' outputs, and `forward` adds them.
A runner that we take calls vLLM's op for layers without a shared expert instead, which returns the
sum. So the choice by batch size is hidden from torch.compile, and the all-reduce stays vLLM's.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from sm12x_plugin.autotune.block import WHAT, Block, made_of
from sm12x_plugin.core.formats import Layout
from sm12x_plugin.engines.linear import as_one_expert
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.enable import last_config, note_taken
from sm12x_plugin.engines.vllm.ops import moe_loading
from sm12x_plugin.engines.vllm.ops.moe import index_of
from sm12x_plugin.engines.vllm.server import SERVER
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.spec import Activation
from sm12x_plugin.ops.moe_block.args import BlockWeights, RouterWeights, Tokens
from sm12x_plugin.ops.moe_block.spec import RouterSpec
from sm12x_plugin.runtime.arguments import UnsupportedError, UnsupportedValueError

_IN_PARTS = compat.ENGINE.identify("MoERunner", "runner", layout=Layout.AS_LOADED)
_MLP = "gate_up_proj", "down_proj", "act_fn"
# vLLM gives this many token ids to the parts of an image.
_IMAGE_TOKENS = 5


class RunnerBlock(Block):
    """Stands in for one runner's `_forward_impl`."""

    def __init__(self, runner: Any) -> None:
        dense, _ = runner.shared_experts._layer.down_proj.sm12x_dense
        experts = getattr(runner.routed_experts.quant_method, "shares_with_sm12x", None)
        super().__init__(SERVER, made_of(_IN_PARTS, experts, dense.baseline))
        self.runner, self.original, self.config = runner, runner._forward_impl, last_config()

    def __call__(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor,
        shared_experts_input: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> Any:
        if shared_experts_input is not None:  # Some models call the runner's body themselves.
            return self.original(hidden_states, router_logits, shared_experts_input, input_ids)
        if (out := self.try_run(hidden_states, input_ids)) is None:
            out = self._summed(hidden_states, input_ids)
            self.bind_once(hidden_states, input_ids)
        return out

    def weights(self) -> BlockWeights:
        return weights_of(self.runner)

    def padding(self, x: torch.Tensor) -> torch.Tensor | None:
        return compat.get_moe_padding_mask(len(x))

    def in_parts(self, batch: Tokens) -> torch.Tensor:
        # In the warm-up's own context, these tokens may count as padding.
        with compat.set_forward_context(None, self.config):
            return self._summed(batch.x, batch.token_ids)

    def route(self, batch: Tokens) -> Batch:
        with compat.set_forward_context(None, self.config):
            logits, _ = self.runner.gate(batch.x)
            routes = self.runner.router.select_experts(batch.x, logits, input_ids=batch.token_ids)
        return Batch(batch.x, *routes)

    def _summed(self, x: torch.Tensor, token_ids: torch.Tensor | None) -> torch.Tensor:
        shared, routed = self.original(x, x, x, token_ids)
        return torch.add(shared, routed, alpha=self.runner.routed_scaling_factor)


def take(original: Callable[..., None], self: Any) -> None:
    """Finish loading a runner, and give its small batches to our op if that can run them."""
    original(self)
    if self.gate is None or self.shared_experts is None or isinstance(self._forward_impl, Block):
        return
    try:
        if reason := _why_unsupported(self):
            raise UnsupportedValueError(reason)
        spec = weights_of(self).spec
    except UnsupportedError as error:
        SERVER.leave(WHAT, error)
        return
    if not (decision := SERVER.decide(spec, None, index_of(self.moe_config))).takes:
        SERVER.leave(WHAT, decision.why)
        return
    note_taken(spec)
    self._forward_impl, self._forward_entry = RunnerBlock(self), _forward_summed
    self._maybe_apply_routed_scale_to_output = _already_scaled


def weights_of(runner: Any) -> BlockWeights:
    """Return a runner's tensors as our op takes them. Raises UnsupportedError."""
    layer, mlp = runner.routed_experts, runner.shared_experts._layer
    experts = moe_loading.weights_of(layer.quant_method, layer)
    if (factor := float(runner.routed_scaling_factor)) != 1:
        experts = dataclasses.replace(experts, output_scale=factor)
    activation = Activation()
    if type(mlp.act_fn) is compat.SiluAndMulWithClamp:
        activation = Activation("silu", mlp.act_fn.swiglu_limit, mlp.act_fn.alpha, mlp.act_fn.beta)
    shared = as_one_expert(mlp.gate_up_proj, mlp.down_proj, activation)
    return BlockWeights(_router_of(runner.router, runner.gate), experts, shared)


def _router_of(router: Any, gate: Any) -> RouterWeights:
    # vLLM turns these on after the model has loaded.
    if router.eplb_state is not None:
        raise UnsupportedValueError("kernel does not support expert load balancing")
    if router.capture_fn or getattr(router, "_routing_replay_out", None) is not None:
        raise UnsupportedValueError("kernel does not record routes")
    bias, table = router.e_score_correction_bias, getattr(router, "_hash_indices_table", None)
    first = getattr(router, "image_sentinel_lo", 0)
    image_bias = router.bias_vl if first else None
    spec = RouterSpec(
        router.scoring_func,
        bool(router.renormalize),
        float(router.routed_scaling_factor),
        has_bias=bias is not None,
        groups=getattr(router, "num_expert_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        table_rows=0 if table is None else len(table),
        image_tokens=range(0) if image_bias is None else range(first, first + _IMAGE_TOKENS),
        rounds_logits=gate.out_dtype != torch.float32,
    )
    return RouterWeights(spec, router.top_k, gate.weight, bias, image_bias, table)


def _why_unsupported(runner: Any) -> str | None:
    """Return what a runner does beyond a router, a shared expert and the experts' sum, or None."""
    config, mlp, served = runner.moe_config, runner.shared_experts._layer, last_config()
    for part, kinds in (
        (runner, (compat.MoERunner,)),
        (runner.routed_experts, (compat.RoutedExperts,)),
        (runner.gate, (compat.GateLinear,)),
        (runner.router, (compat.FusedTopKBiasRouter, compat.GroupedTopKRouter)),
        (getattr(mlp, "act_fn", mlp), (compat.SiluAndMul, compat.SiluAndMulWithClamp)),
    ):
        if type(part) not in kinds:
            return f"kernel does not support {type(part).__name__}"
    others = "shared_expert_gate", "routed_input_transform", "routed_output_transform"
    for is_used, what in (
        (served is None, "a layer outside a model"),
        (served and served.lora_config, "LoRA"),
        (config.dp_size > 1 or config.is_sequence_parallel, "tokens that the ranks exchange"),
        (config.pcp_size > 1, "prefill context parallelism"),
        (any(getattr(runner, name) is not None for name in others), "a gate or transform more"),
        (runner.gate.bias is not None, "a bias in the router's logits"),
        (runner.router.num_fused_shared_experts, "fused shared experts"),
        (config.hidden_dim != runner.gate.weight.shape[1], "a padded hidden size"),
        (config.in_dtype != torch.bfloat16, f"{config.in_dtype} activations"),
        (tuple(dict(mlp.named_children())) != _MLP, type(mlp).__name__),
        (getattr(getattr(mlp, "down_proj", None), "reduce_results", 0), "a reduced shared expert"),
    ):
        if is_used:
            return f"kernel does not support {what}"
    return SERVER.why_unsupported()


def _forward_summed(x: torch.Tensor, logits: torch.Tensor, _: Any, *rest: Any) -> torch.Tensor:
    return torch.ops.vllm.moe_forward(x, logits, None, *rest)


def _already_scaled(shared: None, total: torch.Tensor) -> tuple[None, torch.Tensor]:
    return shared, total
