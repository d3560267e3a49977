"""Whether a group of ranks sends INT8, and from what size. They decide as one, as they start."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sm12x_plugin.autotune.group import ask_all
from sm12x_plugin.comm import int8
from sm12x_plugin.comm.probe import seconds
from sm12x_plugin.core.text import Log
from sm12x_plugin.core.worker import one_line
from sm12x_plugin.runtime.arguments import ACTIVATION_DTYPES
from sm12x_plugin.runtime.launch import next_power_of_2

_CHECKED_VALUES, _TIMED_VALUES = 2**13, 2**22
# Normal values come out under 0.01 off, and a lost share 0.3 or more.
_MOST_ERROR = 0.02
# Our launches and the second collective, outside a CUDA graph.
_OVERHEAD_SECONDS = 150e-6
# Our kernels' passes over memory, for each value, at an RTX PRO 6000's bandwidth.
_KERNEL_SECONDS = 5e-12


@dataclass
class Int8AllReduce:
    wires: int8.Wires
    fewest_values: int
    log: Log
    calls: int = 0

    def takes(self, x: torch.Tensor) -> bool:
        """Return whether a tensor is sent as INT8, going only by what is the same on every rank."""
        return x.dtype in ACTIVATION_DTYPES and x.numel() >= self.fewest_values

    def __call__(self, x: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        self.calls += 1
        if self.calls == 10 ** (len(str(self.calls)) - 1):
            self.log(logging.INFO, f"INT8 all-reduces so far: {self.calls}")
        x = x.contiguous()
        if out is not None and out.is_contiguous():
            return int8.all_reduce(x, self.wires, out)
        total = int8.all_reduce(x, self.wires, torch.empty_like(x))
        return total if out is None else out.copy_(total)


def set_up(
    group: Any,
    wires: int8.Wires,
    own: Callable[[torch.Tensor], object],
    device: torch.device,
    obstacle: str | None,
    log: Log,
) -> Int8AllReduce | None:
    """Check and time INT8 over `group`, beside the engine's `own` all-reduce. None if it is off."""
    problems = ask_all(group, "ready", obstacle or _why_kernels_fail(wires.ranks, device))
    if not any(problems):
        problems = ask_all(group, "checked", _why_sums_differ(group.rank(), wires, device))
    if not any(problems):
        x = torch.zeros(_TIMED_VALUES, dtype=torch.bfloat16, device=device)
        times = ask_all(group, "timed", seconds(lambda: own(x), str(device)) / _TIMED_VALUES)
        problems = [time if isinstance(time, str) else None for time in times]
    if any(problems):
        rank, problem = next(entry for entry in enumerate(problems) if entry[1])
        log(logging.WARNING, f"the INT8 all-reduce is off on all ranks: on rank {rank}, {problem}")
        return None
    speed = f"the engine's sums {2 / min(times) / 1e9:.1f} GB/s"
    if (saved := min(times) * (1 - int8.WIRE_SHARE) - _KERNEL_SECONDS) <= 0:
        log(logging.WARNING, f"the INT8 all-reduce is off, as it would be slower: {speed}")
        return None
    fewest = next_power_of_2(int(_OVERHEAD_SECONDS / saved) + 1)
    log(logging.INFO, f"all-reduces of {fewest} values or more send INT8, which is lossy; {speed}")
    return Int8AllReduce(wires, fewest, log)


def _why_kernels_fail(ranks: int, device: torch.device) -> str | None:
    """Compile and check the kernels with no other rank, so that a failure leaves none waiting."""
    alone = int8.Wires(ranks, torch.Tensor.copy_, lambda out, x: out.view(ranks, -1).copy_(x))
    try:
        for dtype in ACTIVATION_DTYPES:
            x = _normal(0, device).to(dtype).repeat(ranks)
            if reason := _why_off(int8.all_reduce(x, alone, torch.empty_like(x)), x * ranks):
                return reason
    except Exception as error:  # Triton's compiler and launcher share no exception type.
        return f"its kernels did not run: {one_line(error)}"
    return None


def _why_sums_differ(rank: int, wires: int8.Wires, device: torch.device) -> str | None:
    shares = [
        torch.cat([_normal(each * wires.ranks + share, device) for share in range(wires.ranks)])
        for each in range(wires.ranks)
    ]
    x = shares[rank].bfloat16()
    return _why_off(int8.all_reduce(x, wires, x), torch.stack(shares).sum(0))


def _normal(seed: int, device: torch.device) -> torch.Tensor:
    """Return normal values that are the same on any kind of card."""
    generator = torch.Generator("cpu").manual_seed(seed)
    values = torch.randn(_CHECKED_VALUES, generator=generator, device="cpu", dtype=torch.float32)
    return values.to(device)


def _why_off(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    error = ((actual.float() - expected.float()).norm() / expected.float().norm()).item()
    return None if error <= _MOST_ERROR else f"SELF-CHECK FAILED: a sum was {error:.0%} off"
