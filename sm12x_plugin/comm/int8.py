"""Each rank sums one share of the tensor in float32, and all gather the quantized sums."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from sm12x_plugin.comm import kernels
from sm12x_plugin.runtime.launch import Launch, ceil_div, on_device

GROUP = kernels.GROUP.value
# The bytes that are sent, over those that 16-bit values take.
WIRE_SHARE = (GROUP + 2) / (2 * GROUP)
_GROUPS_A_BLOCK = 64

# Takes an output and an input, both flat and of int8.
Collective = Callable[[torch.Tensor, torch.Tensor], object]


class Wires(NamedTuple):
    ranks: int
    all_to_all: Collective
    all_gather: Collective


def all_reduce(x: torch.Tensor, wires: Wires, out: torch.Tensor) -> torch.Tensor:
    """Sum contiguous `x` over the ranks into `out`, which may be `x`. All get the same bits."""
    ranks, count = wires.ranks, x.numel()
    blocks = ceil_div(count, ranks * _GROUPS_A_BLOCK * GROUP)
    size = blocks * _GROUPS_A_BLOCK * (GROUP + 2)
    sent, received = (x.new_empty(ranks * size, dtype=torch.int8) for _ in range(2))

    def run(kernel: object, programs: int, **arguments: object) -> None:
        Launch(kernel, programs, dict(arguments, blocks=blocks, GROUPS=_GROUPS_A_BLOCK)).run()

    with on_device(x.device):
        run(kernels.quantize_shares_kernel, ranks * blocks, x=x, count=count, messages=sent)
        wires.all_to_all(received, sent)
        run(kernels.sum_shares_kernel, blocks, messages=received, total=sent, RANKS=ranks)
        wires.all_gather(received, sent[:size])
        run(kernels.widen_shares_kernel, ranks * blocks, messages=received, out=out, count=count)
    return out
