"""The attention op in plain torch. It rounds where the kernels store 16 or 8 bits."""

import torch
from torch import Tensor

from sm12x_plugin.ops.attention.args import Attended, Compressor, Layer, Matrix, Tokens, new_output
from sm12x_plugin.ops.attention.caches import format_for, read_keys, slots_in, write_keys
from sm12x_plugin.ops.attention.spec import BLOCK, HEAD, INDEX_HEAD, ROPE
from sm12x_plugin.ops.reference import dequantize, to_fp8
from sm12x_plugin.ops.samples import scales_as


def reference_attention(layer: Layer, batch: Tokens) -> Attended:
    """Write a batch's states and keys to the caches, and return its result."""
    spec, x, is_real = layer.spec, batch.x.float(), batch.window_slot >= 0
    rotation = layer.rotations[batch.positions.where(is_real, 0)]
    low_rank, key = _product(x, layer.qkv).split([spec.rank, HEAD], dim=1)
    key = rotated(_normalized(key, spec.eps) * layer.key_norm, rotation)
    write_keys(layer.window, batch.window_slot[is_real], key[is_real])
    for compressor, slots in zip(layer.compressors, batch.slots, strict=True):
        _compress(layer, compressor, batch, *slots)

    # The kernels divide by the RMS only after the product.
    rms = (low_rank.square().mean(dim=1, keepdim=True) + spec.eps).sqrt()
    low_rank = (low_rank * layer.query_norm).bfloat16().float()
    query = (_product(low_rank, layer.query) / rms).unflatten(1, (-1, HEAD))
    query = rotated(_normalized(query, spec.eps), rotation[:, None])

    out = new_output(layer, batch.x)
    lists = [(layer.window, _first(batch.window, batch.window_count))]
    if layer.compressor and out.picks is not None:
        lists.append((layer.compressor.keys, out.picks.copy_(_picks(layer, batch, low_rank))))
    elif layer.compressor and batch.compressed is not None and batch.compressed_count is not None:
        lists.append((layer.compressor.keys, _first(batch.compressed, batch.compressed_count)))
    heads = torch.zeros_like(query)
    for token in is_real.nonzero()[:, 0].tolist():
        keys = torch.cat([read_keys(cache, s[token][s[token] >= 0]) for cache, s in lists])
        logits = torch.cat([query[token] @ keys.T * HEAD**-0.5, layer.sink[:, None]], dim=1)
        heads[token] = logits.softmax(dim=1)[:, :-1] @ keys

    heads = rotated(heads, rotation[:, None], inverse=True).reshape(out.values.shape)
    values, scales = to_fp8(heads, format_for(BLOCK))
    out.values.copy_(values)
    out.scales.copy_(scales_as(format_for(BLOCK), out.scales.dtype, scales))
    return out


def rotated(x: Tensor, rotation: Tensor, inverse: bool = False) -> Tensor:
    """Turn the adjacent pairs in the last columns of x, by a row of RoPE's table."""
    cos, sin = rotation.chunk(2, dim=-1)
    pairs = torch.view_as_complex(x[..., -ROPE:].unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.complex(cos, -sin if inverse else sin))
    return torch.cat([x[..., :-ROPE], turned.flatten(-2)], dim=-1)


def _compress(
    layer: Layer, compressor: Compressor, batch: Tokens, state_slot: Tensor, key_slot: Tensor
) -> None:
    spec, states, saves = layer.spec, compressor.states, state_slot >= 0
    rows, width = states.shape[1], len(compressor.norm)
    state = (batch.x.double() @ compressor.weight.double().T).float()
    state[:, spec.overlap * width :] += compressor.bias[batch.positions % spec.ratio]
    states[state_slot[saves] // rows, state_slot[saves] % rows] = state[saves]

    ends = saves & (key_slot >= 0) & ((batch.positions + 1) % spec.ratio == 0)
    position, step = batch.positions[ends], torch.arange(spec.overlap * spec.ratio).to(key_slot)
    source = position[:, None] + 1 - len(step) + step
    page = compressor.state_table[batch.requests[ends, None], source.clamp(min=0) // rows]
    # A token has one part for the key that it ends up in, and with overlap one for the next.
    parts = states[page, source % rows].unflatten(-1, (2, spec.overlap, width))
    values, scores = parts.transpose(2, 3)[:, step, step // spec.ratio].unbind(2)
    shares = scores.masked_fill(source[..., None] < 0, -torch.inf).softmax(dim=1)
    key = (shares * values.masked_fill(source[..., None] < 0, 0)).sum(dim=1)
    key = _normalized(key, spec.eps) * compressor.norm
    key = rotated(key, layer.rotations[position + 1 - spec.ratio])
    write_keys(compressor.keys, key_slot[ends], key)


def _picks(layer: Layer, batch: Tokens, low_rank: Tensor) -> Tensor:
    """Return the slots of each token's top keys. Of equal logits the first wins, and NaN never."""
    spec, indexer, compressor = layer.spec, layer.indexer, layer.compressor
    assert indexer and compressor
    counts = ((batch.positions + 1) // spec.ratio).where(batch.window_slot >= 0, 0)
    query = _product(low_rank, indexer.query).unflatten(1, (-1, INDEX_HEAD))
    query = rotated(query, layer.rotations[batch.positions.where(counts > 0, 0), None])
    query, scales = to_fp8(query.bfloat16(), format_for(INDEX_HEAD))
    gains = batch.x.float() @ indexer.head_weights.float().T * scales[..., 0]
    picks = batch.requests.new_full((len(counts), spec.top_k), -1)
    for token, (count, request) in enumerate(torch.stack([counts, batch.requests], 1).tolist()):
        keys = torch.arange(count, device=picks.device)
        if count > spec.top_k:
            index = read_keys(indexer.compressor.keys, _slots(indexer.compressor, request, keys))
            logits = (index @ query[token].float().T).relu().mul(gains[token]).sum(dim=1)
            keys = keys[~logits.isnan()]
            order = logits[keys].argsort(descending=True, stable=True)
            keys = keys[order[: spec.top_k]].sort().values
        if count:
            picks[token, : len(keys)] = _slots(compressor, request, keys)
    return picks


def _slots(compressor: Compressor, request: int, keys: Tensor) -> Tensor:
    return slots_in(compressor.key_table, compressor.keys.shape[1], request, keys)


def _first(slots: Tensor, count: Tensor) -> Tensor:
    return slots.where(torch.arange(slots.shape[1], device=slots.device) < count[:, None], -1)


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    return x @ dequantize(*matrix, (BLOCK, BLOCK)).T


def _normalized(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
