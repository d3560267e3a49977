"""The op in plain torch: the definition that the kernels are checked against."""

import torch
import torch.nn.functional as F

from sm12x_plugin.ops.moe.args import Batch, MoeWeights
from sm12x_plugin.ops.moe.plan import Plan
from sm12x_plugin.ops.moe.spec import SILU_THEN_CLAMP, Activation
from sm12x_plugin.ops.reference import as_multiplied, dequantize_weights


def reference_moe(layer: MoeWeights, batch: Batch, plan: Plan | None = None) -> torch.Tensor:
    """Return the layer's output, with activations rounded as a plan's kernels round them."""
    x, topk_weights, topk_ids = batch
    tokens, top_k = topk_ids.shape
    experts, _, hidden, inner, *_ = spec = layer.spec(top_k)
    up, down = (
        plan.multiplies(each, plan.gate_up) if plan else each.in_bf16
        for each in (spec.format, spec.down_format)
    )
    if tokens == 0:
        return torch.empty_like(x)

    routed = (topk_ids >= 0) & (topk_ids < layer.num_ids)
    local = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids * routed]
    local = torch.where(routed & (local < experts), local, -1).flatten()
    routes_of = {e: (local == e).nonzero()[:, 0] for e in local.unique().tolist() if e >= 0}

    live = x.masked_fill(~routed.any(1, keepdim=True), 0)
    a = as_multiplied(live, up, layer.a1_scale)
    h = x.new_zeros(tokens * top_k, inner)
    for expert, routes in routes_of.items():
        w13 = dequantize_weights(up, layer.w13[expert], layer.w13_scale[expert])
        gate_up = a[routes // top_k] @ w13.T
        if layer.up_first:
            gate_up = gate_up.roll(inner, dims=1)
        if layer.w13_global_scale is not None:
            gate_up *= layer.w13_global_scale[expert].expand(2).repeat_interleave(inner)
        if topk_weights is not None and layer.weight_gate_up:
            gate_up *= topk_weights.flatten()[routes, None]
        h[routes] = _activate(gate_up.to(x.dtype), layer.activation)

    a = as_multiplied(h, down, layer.a2_scale)
    outputs = x.new_zeros(tokens * top_k, hidden)
    for expert, routes in routes_of.items():
        w2 = dequantize_weights(down, layer.w2[expert], layer.w2_scale[expert])
        y = a[routes] @ w2.T
        if layer.w2_global_scale is not None:
            y *= layer.w2_global_scale[expert]
        if topk_weights is not None and not layer.weight_gate_up:
            y *= topk_weights.flatten()[routes, None]
        outputs[routes] = y.to(x.dtype)
    total = outputs.view(tokens, top_k, hidden).sum(1, dtype=torch.float32)
    return (total if layer.output_scale is None else total * layer.output_scale).to(x.dtype)


def _activate(gate_up: torch.Tensor, activation: Activation) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    limit = torch.inf if activation.limit is None else activation.limit
    up = up.clamp(-limit, limit)
    if activation.name == SILU_THEN_CLAMP:
        gate = F.silu(gate).clamp(max=limit)
    elif activation.name == "silu":
        gate = gate.clamp(max=limit)
        gate = gate * torch.sigmoid(activation.alpha * gate)
    else:
        gate = F.gelu(gate, approximate="tanh" if activation.name == "gelu_tanh" else "none")
    return (gate.to(gate_up.dtype).float() * (up + activation.beta)).to(gate_up.dtype)
