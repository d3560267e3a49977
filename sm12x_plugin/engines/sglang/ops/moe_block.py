"""Runs the small batches of SGLang's `DeepseekV2MoE` as one op of ours.

The hooks are on the two methods that serve tensor and expert parallelism, with one stream and with
two. The all-reduce stays SGLang's.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sm12x_plugin.autotune.bind import is_capturing
from sm12x_plugin.autotune.block import WHAT, Block, made_of
from sm12x_plugin.core.formats import Layout
from sm12x_plugin.engines.linear import as_one_expert
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.ops import moe_loading
from sm12x_plugin.engines.sglang.server import SERVER
from sm12x_plugin.ops.moe.args import Batch
from sm12x_plugin.ops.moe.spec import Activation
from sm12x_plugin.ops.moe_block.args import BlockWeights, RouterWeights, Tokens
from sm12x_plugin.ops.moe_block.spec import RouterSpec
from sm12x_plugin.runtime.arguments import UnsupportedError, UnsupportedValueError

_IN_PARTS = compat.ENGINE.identify("DeepseekV2MoE", "module", layout=Layout.AS_LOADED)
# The positional arguments that a call may have after its input, and the options that we honour.
_POSITIONAL = 2
_PIECES = "return_moe_output", "leave_output_sum"
_HONOURED = frozenset({"input_ids_global", "use_vision_topk", *_PIECES})


class ModuleBlock(Block):
    """One `DeepseekV2MoE`."""

    def __init__(self, module: Any) -> None:
        served = getattr(moe_loading.method_of(module.experts), "sm12x", None)
        super().__init__(SERVER, made_of(_IN_PARTS, served and served.baseline))
        # The Triton runner writes its output over its input.
        self.module, self.overwrites = module, not served

    def weights(self) -> BlockWeights:
        return weights_of(self.module)

    def padding(self, x: torch.Tensor) -> torch.Tensor | None:
        real_rows, _ = self.module.topk.routing_inputs()  # Only with expert parallelism.
        return None if real_rows is None else torch.arange(len(x), device=x.device) >= real_rows

    def in_parts(self, batch: Tokens) -> torch.Tensor:
        module, x = self.module, batch.x.clone() if self.overwrites else batch.x
        overlaps = module.alt_stream is not None and is_capturing(x)
        method = module.forward_normal_dual_stream if overlaps else module.forward_normal
        options = dict(input_ids_global=batch.token_ids, use_vision_topk=_has_images(module))
        with self._as_stock():
            return method(x, **options, leave_output_sum=True).get_merged()

    def route(self, batch: Tokens) -> Batch:
        module = self.module
        with self._as_stock():
            routes = module.gate_and_topk(batch.x, None, batch.token_ids, _has_images(module))
        return Batch(batch.x, routes.topk_weights, routes.topk_ids)

    @contextlib.contextmanager
    def _as_stock(self) -> Iterator[None]:
        """Turn our hooks off, and the warm-up's context, in which tokens may count as padding."""
        context, self.module.sm12x_block = compat.set_forward_context(None), None
        try:
            yield
        finally:
            compat.set_forward_context(context)
            self.module.sm12x_block = self


def forward(
    original: Callable[..., Any], self: Any, hidden_states: Any, *args: Any, **options: Any
) -> Any:
    """Return what `original` would, from our op if that is the faster for this batch."""
    block = None if torch.compiler.is_compiling() else block_of(self)
    if block is None or not _is_plain(self, args, options):
        return original(self, hidden_states, *args, **options)
    token_ids = options.get("input_ids_global")
    if (out := block.try_run(hidden_states, token_ids)) is None:
        result = original(self, hidden_states, *args, **options)
        block.bind_once(hidden_states, token_ids)
        return result
    if any(map(options.get, _PIECES)):
        return compat.MergedMoEOutput(out, None, self.experts, 1.0, False)
    return self._finalize_normal_output(out, None)


def block_of(module: Any) -> ModuleBlock | None:
    """Return a loaded module's block, or None if our op is not to run it."""
    if module.shared_experts is None:  # It has none, or serves it as one more routed expert.
        return None
    if not hasattr(module, "sm12x_block"):
        module.sm12x_block = None
        try:
            if reason := _why_unsupported(module):
                raise UnsupportedValueError(reason)
            _mark_shared_expert(module.shared_experts)
            if not (decision := SERVER.decide(weights_of(module).spec)).takes:
                raise UnsupportedValueError(decision.why)
            module.sm12x_block = ModuleBlock(module)
        except UnsupportedError as error:
            SERVER.leave(WHAT, error)
    return module.sm12x_block


def weights_of(module: Any) -> BlockWeights:
    """Return a module's tensors as our op takes them. Raises UnsupportedError."""
    mlp, factor = module.shared_experts, float(module.routed_scaling_factor)
    is_in_router = module.routed_scaling_factor_fused_in_topk
    experts = dataclasses.replace(
        moe_loading.weights_of(module.experts),
        output_scale=None if is_in_router or factor == 1 else factor,
    )
    shared = as_one_expert(mlp.gate_up_proj, mlp.down_proj, Activation(limit=mlp.swiglu_limit))
    return BlockWeights(_router_of(module, factor if is_in_router else 1.0), experts, shared)


def _router_of(module: Any, scale: float) -> RouterWeights:
    gate, topk = module.gate, module.topk
    if module.is_hash:
        scoring, table = topk.score_func, topk.tid2eid
        spec = RouterSpec(scoring, scoring != "softmax", scale, False, table_rows=len(table))
        return RouterWeights(spec, module.top_k, gate.weight, table=table)
    config, bias = topk.topk_config, gate.e_score_correction_bias
    spec = RouterSpec(config.scoring_func, bool(config.renormalize), scale, bias is not None)
    if config.use_grouped_topk:
        spec = spec._replace(groups=config.num_expert_group, top_groups=config.topk_group)
    if _has_images(module):
        image = module.config.image_token_id
        spec = spec._replace(image_tokens=range(image, image + 1))
    return RouterWeights(spec, module.top_k, gate.weight, bias, gate.e_score_correction_bias_vl)


def _has_images(module: Any) -> bool:
    return module.gate.e_score_correction_bias_vl is not None and not module.is_hash


def _mark_shared_expert(mlp: Any) -> None:
    """Note on each layer how our kernels read it, if they serve it."""
    for layer in (mlp.gate_up_proj, mlp.down_proj):
        function = getattr(layer.quant_method, "w8a8_block_fp8_linear", None)
        dense = getattr(function, "dense", None)
        layer.sm12x_dense = dense and (dense, ["weight", "weight_scale_inv"])


def _is_plain(module: Any, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Return whether a call asks for the whole block, with no option that we do not know."""
    others = (value for name, value in options.items() if name not in _HONOURED)
    return (
        len(args) <= _POSITIONAL
        and all(value is None or value is False for value in others)
        and options.get("use_vision_topk", False) == _has_images(module)
    )


def _why_unsupported(module: Any) -> str | None:
    """Return what a module does beyond a router, a shared expert and the experts' sum, or None."""
    for part, kinds in (
        (module, (compat.DeepseekV2MoE,)),
        (module.experts, (compat.FusedMoE,)),
        (module.gate, (compat.MoEGate,)),
        (module.topk, (compat.TopK, compat.HashTopK)),
        (module.shared_experts, (compat.DeepseekV2MLP,)),
    ):
        if type(part) not in kinds:
            return f"kernel does not support {type(part).__name__}"
    features, moe = compat.get_exec().features, compat.get_exec().moe
    balances = moe.ep_dispatch_algorithm or compat.is_expert_remapping_enabled()
    records = features.enable_return_routed_experts or moe.expert_distribution_recorder_mode
    for is_used, what in (
        (compat.get_lora().enable_lora, "LoRA"),
        (balances, "expert load balancing"),
        (records, "recording routes"),
        (compat.routing_simulation_enabled(), "simulated routes"),
        (module._shared_expert_tp1, "a shared expert that every rank has whole"),
        (module.gate.weight.dtype != torch.bfloat16, f"a router in {module.gate.weight.dtype}"),
    ):
        if is_used:
            return f"kernel does not support {what}"
    return SERVER.why_unsupported()
