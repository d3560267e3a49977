"""Made-up blocks and batches, for checks and benchmarks."""

import torch

from sm12x_plugin.ops.moe import routes
from sm12x_plugin.ops.moe import synthetic as moe
from sm12x_plugin.ops.moe_block.args import BlockWeights, RouterWeights, Tokens
from sm12x_plugin.ops.moe_block.spec import MoeBlockSpec
from sm12x_plugin.ops.samples import exact_activations

# Between two tokens of a request. A random router then gives them the overlap of `routes.draw`.
_CORRELATION = 0.6
# About the root mean square of `exact_activations`.
_EXACT_SPREAD = 6


def meta_block(spec: MoeBlockSpec) -> tuple[BlockWeights, Tokens]:
    """Return a block and a batch whose tensors have only shapes and dtypes."""
    experts, router, shared = spec

    def empty(is_needed: object, dtype: torch.dtype, *size: int) -> torch.Tensor | None:
        return torch.empty(size, dtype=dtype, device="meta") if is_needed else None

    x = torch.empty(2, experts.hidden, dtype=torch.bfloat16, device="meta")
    gate = RouterWeights(
        router,
        experts.top_k,
        x.new_empty(spec.scores, experts.hidden),
        empty(router.has_bias, torch.float32, spec.scores),
        empty(router.image_tokens, torch.float32, spec.scores),
        empty(router.table_rows, torch.int32, router.table_rows, experts.top_k),
    )
    batch = Tokens(
        x, x.new_empty(2, dtype=torch.bool), empty(router.needs_token_ids, torch.int32, 2)
    )
    return BlockWeights(gate, moe.meta_layer(experts), moe.meta_layer(shared)), batch


def normal_block(pattern: BlockWeights, generator: torch.Generator) -> BlockWeights:
    router, experts, shared = pattern
    layers = moe.normal_layer(experts, generator), moe.normal_layer(shared, generator)
    return BlockWeights(_router(router, 1, 0.01, generator), *layers)


def exact_block(pattern: BlockWeights, generator: torch.Generator) -> BlockWeights:
    """Make up weights for the self-check. Each expert copies one of a few, which is quick."""
    router, experts, shared = pattern
    made = moe.probed(len(experts.w2))
    layer = moe.exact_layer(experts, generator, made)
    scales = layer.w13_scale, layer.w2_scale, layer.w13_global_scale, layer.w2_global_scale
    originals = torch.randint(
        len(made), (len(layer.w2),), generator=generator, device=generator.device
    )
    for expert, original in enumerate(originals.tolist()):
        for tensor in (layer.w13, layer.w2, *scales):
            if tensor is not None and expert not in made:
                tensor[expert] = tensor[made[original]]
    router = _router(router, _EXACT_SPREAD, 0.2, generator)
    return BlockWeights(router, layer, moe.exact_layer(shared, generator))


def normal_tokens(
    spec: MoeBlockSpec, like: Tokens, tokens: int, generator: torch.Generator
) -> Tokens:
    """Make up tokens that are alike within a request, with none of them padding."""
    own, common = (_normal((tokens, spec.experts.hidden), generator) for _ in range(2))
    x = (1 - _CORRELATION) ** 0.5 * own + _CORRELATION**0.5 * routes.by_request(common)
    return _tokens(spec, like, x, generator)


def exact_tokens(
    spec: MoeBlockSpec, like: Tokens, tokens: int, generator: torch.Generator
) -> Tokens:
    """Make up tokens for the self-check. The second is padding, and the last two are alike."""
    x = exact_activations(spec.format, tokens, spec.experts.hidden, generator)
    batch = _tokens(spec, like, x, generator)
    batch.x[1], batch.padding[1], batch.x[-1] = torch.nan, True, batch.x[-2]
    if batch.token_ids is not None and spec.router.image_tokens:
        batch.token_ids[2] = spec.router.image_tokens[-1]
    return batch


def _tokens(
    spec: MoeBlockSpec, like: Tokens, x: torch.Tensor, generator: torch.Generator
) -> Tokens:
    token_ids = None
    if like.token_ids is not None:
        token_ids = x.new_empty(len(x), dtype=like.token_ids.dtype)
        token_ids.random_(max(1, spec.router.table_rows), generator=generator)
    return Tokens(x.to(like.x.dtype), x.new_zeros(len(x), dtype=torch.bool), token_ids)


def _router(
    pattern: RouterWeights, input_spread: float, bias_spread: float, generator: torch.Generator
) -> RouterWeights:
    """Make up a router whose logits have about unit variance."""

    def normal(like: torch.Tensor | None, spread: float) -> torch.Tensor | None:
        return None if like is None else (spread * _normal(like.shape, generator)).to(like.dtype)

    (experts, hidden), table = pattern.weight.shape, pattern.table
    if table is not None:
        table = torch.empty_like(table, device=generator.device).random_(
            experts, generator=generator
        )
    weight = _normal((experts, hidden), generator) / (input_spread * hidden**0.5)
    biases = normal(pattern.bias, bias_spread), normal(pattern.image_bias, bias_spread)
    return RouterWeights(*pattern[:2], weight.to(pattern.weight.dtype), *biases, table)


def _normal(size: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randn(size, generator=generator, device=generator.device, dtype=torch.float32)
