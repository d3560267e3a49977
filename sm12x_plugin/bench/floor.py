"""The least time that a call can take, from the card's measured peaks."""

import statistics
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from sm12x_plugin.autotune import card
from sm12x_plugin.ops.base import Work
from sm12x_plugin.runtime.dtypes import FP8

_WORDS, _BLOCK, _SIDE = 2**29, 8192, 8192


class Peaks(NamedTuple):
    bytes_per_second: float
    # None where cuBLAS has no FP8 product for the card.
    operations_per_second: float | None

    def microseconds(self, work: Work) -> float:
        computing = work.operations / (self.operations_per_second or torch.inf)
        return 1e6 * max(
            (work.weight_bytes + work.activation_bytes) / self.bytes_per_second, computing
        )


@triton.jit
def _sum_blocks(words: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.load(words + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(sums + tl.program_id(0), tl.sum(block))


def bytes_per_second() -> float:
    words = torch.ones(_WORDS, dtype=torch.int32, device=card.torch_device())
    sums = words.new_empty(_WORDS // _BLOCK)

    def read() -> None:
        _sum_blocks[(len(sums),)](words, sums, _BLOCK, num_warps=8)

    return 1e6 * words.nbytes / _microseconds(read)


def operations_per_second() -> float:
    square = torch.randn(_SIDE, _SIDE, device=card.torch_device()).to(FP8)
    unit = square.new_ones((), dtype=torch.float32)

    def multiply() -> None:
        torch._scaled_mm(square, square.T, unit, unit, out_dtype=torch.bfloat16)

    return 1e6 * 2 * _SIDE**3 / _microseconds(multiply)


def _microseconds(call: card.Call) -> float:
    return statistics.median(*card.Clock(card.torch_device()).in_turns([[call] * 4]))
