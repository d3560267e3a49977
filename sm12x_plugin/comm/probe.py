"""What a process is asked to do on the links. Any of it may hang, or return wrong data."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

# A token's activations, and those of a prefill.
_SMALL_BYTES, _LARGE_BYTES = 2**14, 2**26
_REPEATS, _CALLS_IN_A_GRAPH = 5, 32


class CorruptionError(Exception):
    pass


def count() -> int:
    return torch.cuda.device_count()


def device(index: int) -> str:
    return f"cuda:{index}"


def start(device: str) -> str:
    """Start CUDA on a card and return its UUID. No link is used yet."""
    torch.ones(1, device=device).item()
    if device == "cpu":
        return device
    torch.cuda.set_device(device)
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def copy(source: str, target: str) -> float | None:
    """Time a copy in GB/s, or return None if the driver offers no direct way."""
    if source != "cpu" and not torch.cuda.can_device_access_peer(source, target):
        return None
    sent, expected = (_pattern(_LARGE_BYTES, device) for device in (source, target))
    received = torch.zeros_like(expected)
    each = seconds(lambda: received.copy_(sent), source, target)
    _expect(received, expected)
    return round(_LARGE_BYTES / each / 1e9, 1)


def join(device: str, rank: int, ranks: int, meeting: str) -> None:
    """Join the other ranks by way of `meeting`, a file that is not there yet."""
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, f"file://{meeting}", rank=rank, world_size=ranks)


def all_reduce(device: str, rank: int, ranks: int, meeting: str) -> tuple[float, float]:
    """Time NCCL's all-reduce: in microseconds for the small buffer, and GB/s for the large one."""
    join(device, rank, ranks, meeting)
    small, large = (_summed(size, device, rank, ranks) for size in (_SMALL_BYTES, _LARGE_BYTES))
    return round(small * 1e6, 1), round(_LARGE_BYTES / large / 1e9, 1)


def _summed(size: int, device: str, rank: int, ranks: int) -> float:
    buffer = _pattern(size, device) + rank
    dist.all_reduce(buffer)
    _expect(buffer, _pattern(size, device) * ranks + sum(range(ranks)))
    return seconds(lambda: dist.all_reduce(buffer), device)


def _pattern(size: int, device: str) -> torch.Tensor:
    """Return words that all differ and use every bit. Their sums wrap, so they are exact."""
    return torch.arange(1, size // 4 + 1, dtype=torch.int32, device=device) * 0x61C88647


def _expect(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if wrong := int((actual != expected).sum()):
        raise CorruptionError(f"{wrong} of {expected.numel()} words arrived wrong")


def seconds(work: Callable[[], object], *devices: str) -> float:
    """Return the seconds that a call takes, leaving out the first."""
    moments = []
    for calls in (1, _REPEATS):
        for _ in range(calls):
            work()
        for device in set(devices) - {"cpu"}:
            torch.cuda.synchronize(device)
        moments.append(time.perf_counter())
    return (moments[1] - moments[0]) / _REPEATS


def build_pcie() -> None:
    """Compile FlashInfer's PCIe all-reduce, which may take minutes and uses no link."""
    from flashinfer.comm.pcie_ipc_ar import get_pcie_ipc_comm_module

    get_pcie_ipc_comm_module()


def time_pcie(
    device: str, rank: int, ranks: int, meeting: str, sizes: Sequence[int], hidden: int
) -> list[tuple[float, float]]:
    """Return the microseconds of that kernel and of NCCL's, for each count of tokens.

    The kernel is set up and tuned as the engines do it. Raises CorruptionError on a wrong sum.
    """
    from flashinfer.comm import PcieIpcAllReduceWorkspace

    join(device, rank, ranks, meeting)
    workspace = PcieIpcAllReduceWorkspace(
        dist.group.WORLD, max(sizes) * hidden, tune_batches=sizes, tune_cache=f"{meeting}.json"
    )
    workspace.tune([hidden], tune_group=dist.new_group(backend="gloo"))
    times = []
    for tokens in sizes:
        # Small integers, whose sums are exact. They change, so that stale data shows too.
        for turn in range(_REPEATS):
            x = (_pattern(4 * tokens * hidden, device) >> turn + 8).remainder(16).view(tokens, -1)
            total = workspace.all_reduce((x + rank).bfloat16())
            _expect(total, (x * ranks + sum(range(ranks))).bfloat16())
        x = x.bfloat16()
        calls = partial(workspace.all_reduce, x), partial(dist.all_reduce, x)
        own, nccl = (_microseconds_in_a_graph(call, device) for call in calls)
        times.append((own, nccl))
    return times


def _microseconds_in_a_graph(call: Callable[[], object], device: str) -> float:
    """Time a call in a CUDA graph, outside which the host would take longer than the card."""
    call()
    if device == "cpu":
        return seconds(call) * 1e6
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(_CALLS_IN_A_GRAPH):
            call()
    return seconds(graph.replay, device) * 1e6 / _CALLS_IN_A_GRAPH
