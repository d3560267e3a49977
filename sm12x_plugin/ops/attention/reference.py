"""The attention op in plain torch. It rounds where the kernels store 16 or 8 bits."""

import torch
from torch import Tensor

from sm12x_plugin.ops.attention.args import Compressor, Layer, Matrix, Tokens
from sm12x_plugin.ops.attention.caches import format_for, read_keys, slots_in, write_keys
from sm12x_plugin.ops.attention.spec import FAN_OUT, HEAD, INDEX_HEAD, ROPE
from sm12x_plugin.ops.reference import dequantize_weights, to_fp8


def reference_attention(layer: Layer, batch: Tokens) -> Tensor:
    """Write a batch's states, keys and picks, and return its result."""
    spec, caches, is_real = layer.spec, layer.caches, batch.window_slot >= 0
    rotation = layer.rotations[batch.positions.where(is_real, 0)]
    low_rank, key = _product(batch.x, layer.qkv).split([spec.rank, HEAD], dim=1)
    key = rotated(_normalized(key, spec.eps) * layer.key_norm, rotation)
    write_keys(caches.window, batch.window_slot[is_real], key[is_real])
    if layer.compressor:
        _write_compressed_keys(layer, layer.compressor, batch)

    # The kernels divide by the RMS only after the product.
    rms = (low_rank.square().mean(dim=1, keepdim=True) + spec.eps).sqrt()
    low_rank = (low_rank * layer.query_norm).bfloat16()
    query = (_product(low_rank, layer.query) / rms).unflatten(1, (-1, HEAD))
    query = rotated(query if spec.is_v41 else _normalized(query, spec.eps), rotation[:, None])

    counts = ((batch.positions + 1) // (spec.ratio or 1)).where(is_real, 0).tolist()
    if layer.indexer:
        _pick(layer, batch, low_rank, rotation, counts)
    heads = torch.zeros_like(query)
    for token in is_real.nonzero()[:, 0].tolist():
        slots = batch.window[token, : batch.window_count[token]]
        keys = read_keys(caches.window, slots[slots >= 0])
        if spec.ratio:
            seen = batch.picks[token] if spec.has_picks else torch.arange(counts[token]).to(slots)
            seen = seen[(seen >= 0) & (seen < counts[token])]
            slots = slots_in(layer.tables.keys, caches.keys.shape[1], batch.requests[token], seen)
            keys = torch.cat([keys, read_keys(caches.keys, slots)])
        logits = torch.cat([query[token] @ keys.T * HEAD**-0.5, layer.sink[:, None]], dim=1)
        heads[token] = logits.softmax(dim=1)[:, :-1] @ keys

    heads = rotated(heads, rotation[:, None], inverse=True).flatten(1).bfloat16()
    return _product(_product(heads, layer.wo_a).bfloat16(), layer.wo_b).bfloat16()


def rotated(x: Tensor, rotation: Tensor, inverse: bool = False) -> Tensor:
    """Turn the adjacent pairs in the last columns of x, by a row of RoPE's table."""
    cos, sin = rotation.chunk(2, dim=-1)
    pairs = torch.view_as_complex(x[..., -ROPE:].unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.complex(cos, -sin if inverse else sin))
    return torch.cat([x[..., :-ROPE], turned.flatten(-2)], dim=-1)


def _write_compressed_keys(layer: Layer, compressor: Compressor, batch: Tokens) -> None:
    spec, caches, tables = layer.spec, layer.caches, layer.tables
    ends = (batch.positions + 1) % spec.ratio == 0
    ends &= (batch.key_slot if batch.state_slot is None else batch.state_slot) >= 0
    rotation = layer.rotations[batch.positions[ends] + 1 - spec.ratio]

    def pooled(own: Compressor, states: Tensor, table: Tensor | None, slot: Tensor) -> Tensor:
        state = (batch.x.double() @ own.weight.double().T).float()
        if spec.ratio == 1:
            return state[ends]
        if own.bias is not None:
            state[:, own.bias.shape[1] :] += own.bias[batch.positions % spec.ratio]
        rows, saves = states.shape[1], slot >= 0
        states[slot[saves] // rows, slot[saves] % rows] = state[saves]
        step = torch.arange(spec.overlap * spec.ratio).to(slot)
        source = batch.positions[ends, None] + 1 - len(step) + step
        page = slot[ends, None] // rows
        if table is not None:
            page = table[batch.requests[ends, None], source.clamp(min=0) // rows]
        # A token has one part for the key that it ends up in, and with overlap one for the next.
        parts = states[page, source % rows].unflatten(-1, (2, spec.overlap, len(own.norm)))
        values, scores = parts.transpose(2, 3)[:, step, step // spec.ratio].unbind(2)
        shares = scores.masked_fill(source[..., None] < 0, -torch.inf).softmax(dim=1)
        return (shares * values.masked_fill(source[..., None] < 0, 0)).sum(dim=1)

    def write(own: Compressor, key: Tensor, cache: Tensor, slot: Tensor) -> Tensor:
        key, slot = _normalized(key, spec.eps) * own.norm, slot[ends]
        write_keys(cache, slot[slot >= 0], rotated(key, rotation)[slot >= 0])
        return key

    key = pooled(compressor, caches.states, tables.states, batch.state_slot)
    key = write(compressor, key, caches.keys, batch.key_slot)
    if index := layer.index_compressor:
        if spec.is_v41:
            key = (key.bfloat16().float() @ index.weight.float().T).bfloat16().float()
        else:
            key = pooled(index, caches.index_states, tables.index_states, batch.index_state_slot)
        write(index, key, caches.index_keys, batch.index_key_slot)


def _pick(
    layer: Layer, batch: Tokens, low_rank: Tensor, rotation: Tensor, counts: list[int]
) -> None:
    """Write each token's top keys, and its candidates if the layer names them."""
    spec, indexer, cache = layer.spec, layer.indexer, layer.caches.index_keys
    assert indexer
    query = _product(low_rank, indexer.query).unflatten(1, (-1, INDEX_HEAD))
    query, scales = to_fp8(rotated(query, rotation[:, None]).bfloat16(), format_for(INDEX_HEAD))
    gains = batch.x.float() @ indexer.head_weights.float().T * scales[..., 0]
    for token, count in enumerate(counts):
        keys = torch.arange(count).to(batch.picks)
        if not spec.names_candidates and 0 < FAN_OUT * spec.candidates < count:
            keys = (batch.candidates[token, :, None] * FAN_OUT + keys[:FAN_OUT]).flatten()
            keys = keys[(keys >= 0) & (keys < count)]
        slots = slots_in(layer.tables.index_keys, cache.shape[1], batch.requests[token], keys)
        logits = (read_keys(cache, slots) @ query[token].float().T).relu() @ gains[token]
        _keep_top(batch.picks[token], keys, logits)
        if spec.names_candidates:
            padded = torch.nn.functional.pad(logits, (0, -count % FAN_OUT), value=-torch.inf)
            best = padded.view(-1, FAN_OUT).nan_to_num(-torch.inf).amax(dim=1)
            best[-1:] = torch.inf
            _keep_top(batch.candidates[token], keys[: len(best)], best)


def _keep_top(out: Tensor, numbers: Tensor, logits: Tensor) -> None:
    """Fill a list with the top numbers, in their order. The first wins a tie, and NaN never."""
    if len(numbers) > len(out):
        numbers, logits = numbers[~logits.isnan()], logits[~logits.isnan()]
        numbers = numbers[logits.argsort(descending=True, stable=True)[: len(out)].sort().values]
    out.fill_(-1)[: len(numbers)] = numbers


def _product(x: Tensor, matrix: Matrix) -> Tensor:
    """Multiply each group of x's columns by its own matrix, in float32."""
    parts = zip(x.float().chunk(len(matrix.values), dim=1), *matrix[:2], strict=True)
    return torch.cat([part @ dequantize_weights(matrix.format, *w).T for part, *w in parts], dim=1)


def _normalized(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
