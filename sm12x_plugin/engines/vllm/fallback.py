"""vLLM's Triton kernel, for a call that we turn down after vLLM has chosen our class.

It is the one kernel of vLLM's that takes the weights as they were loaded, in every scheme.
"""

from typing import Any

import torch

from sm12x_plugin.engines.vllm import compat


def apply_stock(experts: Any, *, hidden_states: torch.Tensor, **call: Any) -> None:
    """`call` has the rest of `apply`'s arguments, but no workspaces and no input scale."""
    stock = compat.TritonExperts(moe_config=experts.moe_config, quant_config=experts.quant_config)
    stock.post_gemm2_hook = getattr(experts, "post_gemm2_hook", None)
    local_experts, *sizes = stock.moe_problem_size(
        hidden_states, call["w1"], call["w2"], call["topk_ids"]
    )
    workspace13, workspace2, _ = stock.workspace_shapes(
        *sizes, call["global_num_experts"], local_experts, None, call["activation"]
    )
    # A padding row may hold anything, which must not reach a tensor-wide scale.
    padding = (call["topk_ids"] < 0).all(dim=1, keepdim=True)
    values, scales = compat.moe_kernel_quantize_input(
        hidden_states.masked_fill(padding, 0),
        stock.a1_scale,
        quant_dtype=stock.quant_dtype,
        per_act_token_quant=stock.per_act_token_quant,
        block_shape=stock.block_shape,
    )
    stock.apply(
        hidden_states=values,
        a1q_scale=scales,
        workspace13=hidden_states.new_empty(workspace13),
        workspace2=hidden_states.new_empty(workspace2),
        **call,
    )
