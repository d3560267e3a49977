"""NCCL's all-reduce beside the INT8 one, on one rank."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from sm12x_plugin.comm import int8, probe


def time_both(
    device: str, rank: int, ranks: int, meeting: str, sizes: Sequence[int], hidden: int
) -> list[dict[str, float]]:
    probe.join(device, rank, ranks, meeting)
    wires = int8.Wires(ranks, dist.all_to_all_single, dist.all_gather_into_tensor)
    generator = torch.Generator(device).manual_seed(rank)

    def measure(tokens: int) -> dict[str, float]:
        x = torch.randn(tokens, hidden, generator=generator, device=device, dtype=torch.bfloat16)
        exact, out = x.float(), torch.zeros_like(x)
        dist.all_reduce(exact)
        own = probe.seconds(lambda: dist.all_reduce(out), device)
        ours = probe.seconds(lambda: int8.all_reduce(x, wires, out), device)
        return {
            "tokens": tokens,
            "nccl_microseconds": round(own * 1e6, 1),
            "int8_microseconds": round(ours * 1e6, 1),
            "int8_error": ((out - exact).norm() / exact.norm()).item(),
        }

    return list(map(measure, sizes))
