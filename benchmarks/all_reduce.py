"""The INT8 all-reduce's three kernels on one card, without the collectives between them.

python -m benchmarks.all_reduce
"""

import torch

from benchmarks.clock import microseconds
from sm12x_plugin.bench.floor import bytes_per_second
from sm12x_plugin.comm import int8

SHAPE, COPIES = (8192, 7168), 4


def main():
    peak = bytes_per_second()
    print(f"{torch.cuda.get_device_name()} reads {peak / 1e12:.2f} TB/s")
    print("| Ranks | Kernels, µs | Floor, µs | Share of the floor's speed |")
    inputs = [torch.randn(SHAPE, dtype=torch.bfloat16, device="cuda") for _ in range(COPIES)]
    out = torch.empty_like(inputs[0])
    for ranks in (2, 4, 8):
        idle = int8.Wires(ranks, *[lambda *_: None] * 2)
        taken = microseconds(lambda x, idle=idle: int8.all_reduce(x, idle, out), inputs)
        # The tensor in and out; the messages out, in and in again; and the rank's own sum.
        floor = 1e6 * out.nbytes * (2 + (3 + 1 / ranks) * int8.WIRE_SHARE) / peak
        print(f"| {ranks} | {taken:.0f} | {floor:.0f} | {floor / taken:.0%} |")


if __name__ == "__main__":
    main()
