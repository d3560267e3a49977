"""Reads and writes the keys of a paged cache in plain torch."""

import torch
from torch import Tensor

from sm12x_plugin.ops.attention.args import KEY_BYTES
from sm12x_plugin.ops.attention.kernels.keys import SMALLEST_KEY
from sm12x_plugin.ops.attention.spec import HEAD, INDEX_HEAD, ROPE
from sm12x_plugin.runtime.dtypes import FP8, FP8_MAX, scale_values


def quantized(x: Tensor, group: int, smallest: float) -> tuple[Tensor, Tensor]:
    """Return x in e4m3, and for each group of columns a scale that is a power of two."""
    groups = x.float().unflatten(-1, (-1, group))
    amax = groups.abs().amax(-1, keepdim=True).clamp(min=smallest)
    scales = (amax.double() / FP8_MAX).log2().ceil().exp2().float()
    return (groups / scales).to(FP8).flatten(-2), scales[..., 0]


def read_keys(cache: Tensor, slots: Tensor | None = None) -> Tensor:
    """Return the float32 keys in these slots, or in all of them."""
    rows = cache.shape[1]
    slots = torch.arange(len(cache) * rows, device=cache.device) if slots is None else slots
    values, scales = (part[slots // rows, slots % rows] for part in _parts(cache))
    if values.shape[-1] == INDEX_HEAD:
        return values.view(FP8).float() * scales.view(torch.float32)
    plain = values[..., : HEAD - ROPE].view(FP8).float().unflatten(-1, (-1, ROPE))
    plain = (plain * scale_values(scales)[..., :-1, None]).flatten(-2)
    return torch.cat([plain, values[..., HEAD - ROPE :].view(torch.bfloat16).float()], dim=-1)


def write_keys(cache: Tensor, slots: Tensor, keys: Tensor) -> None:
    """Write keys to their slots, rounded to bfloat16 first as the engine does."""
    rows, keys = cache.shape[1], keys.bfloat16()
    if keys.shape[-1] == INDEX_HEAD:
        values, scales = (t.view(torch.uint8) for t in quantized(keys, INDEX_HEAD, SMALLEST_KEY))
    else:
        plain, scales = quantized(keys[:, :-ROPE], ROPE, SMALLEST_KEY)
        values = torch.cat([plain.view(torch.uint8), keys[:, -ROPE:].view(torch.uint8)], dim=1)
        scales = torch.nn.functional.pad((scales.log2().round() + 127).to(torch.uint8), (0, 1))
    for part, given in zip(_parts(cache), (values, scales), strict=True):
        part[slots // rows, slots % rows] = given


def _parts(cache: Tensor) -> list[Tensor]:
    """View a cache's values and its scales, each as [pages, rows, bytes]."""
    _, rows, width = cache.shape
    sizes = next(sizes for sizes in KEY_BYTES.values() if sum(sizes) == width)
    parts = cache.flatten(1).split([rows * size for size in sizes], dim=1)
    return [part.unflatten(1, (rows, -1)) for part in parts]
