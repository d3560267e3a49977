"""Reads and writes the keys of a paged cache in plain torch."""

import torch
from torch import Tensor

from sm12x_plugin.core.formats import WeightFormat, fp8_blocks
from sm12x_plugin.ops.attention.args import KEY_BYTES
from sm12x_plugin.ops.attention.kernels.keys import SMALLEST_KEY
from sm12x_plugin.ops.attention.spec import HEAD, INDEX_HEAD, ROPE
from sm12x_plugin.ops.reference import to_fp8
from sm12x_plugin.ops.samples import scales_as
from sm12x_plugin.runtime.dtypes import FP8, scale_values


def format_for(group: int) -> WeightFormat:
    """Return the format in which this many columns of e4m3 share a power of two as their scale."""
    return fp8_blocks((group, group), ue8m0=True)._replace(activation_scale="ue8m0")


def slots_in(table: Tensor, rows: int, requests: Tensor, index: Tensor) -> Tensor:
    """Return the slots of these requests' tokens or keys, in a cache with so many rows a page."""
    return table[requests, index // rows].long() * rows + index % rows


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
        pair = to_fp8(keys, format_for(INDEX_HEAD), smallest_amax=SMALLEST_KEY)
        values, scales = (each.view(torch.uint8) for each in pair)
    else:
        plain, scales = to_fp8(keys[:, :-ROPE], format_for(ROPE), smallest_amax=SMALLEST_KEY)
        values = torch.cat([plain.view(torch.uint8), keys[:, -ROPE:].view(torch.uint8)], dim=1)
        scales = torch.nn.functional.pad(scales_as(format_for(ROPE), torch.uint8, scales), (0, 1))
    for part, given in zip(_parts(cache), (values, scales), strict=True):
        part[slots // rows, slots % rows] = given


def _parts(cache: Tensor) -> list[Tensor]:
    """View a cache's values and its scales, each as [pages, rows, bytes]."""
    _, rows, width = cache.shape
    sizes = next(sizes for sizes in KEY_BYTES.values() if sum(sizes) == width)
    parts = cache.flatten(1).split([rows * size for size in sizes], dim=1)
    return [part.unflatten(1, (rows, -1)) for part in parts]
