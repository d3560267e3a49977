"""The links between vLLM's cards: their check in the launcher, and what workers send over them."""

from collections.abc import Callable
from typing import Any

from sm12x_plugin.comm import launcher
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.compat import log_once
from sm12x_plugin.engines.vllm.enable import current_options

_COMMUNICATOR = "vllm.distributed.device_communicators.cuda_communicator:CudaCommunicator"
_PCIE = "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC"


def _check(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    config, platform = original(self, *args, **kwargs), compat.current_platform
    parallel = config.parallel_config
    count = parallel.world_size * parallel.data_parallel_size
    # Under other executors, this process does not know the workers' cards.
    is_local = parallel.distributed_executor_backend in ("mp", "uni") and parallel.nnodes == 1
    if not (is_local and count > 1 and (indices := _indices(parallel, count))):
        return config
    capabilities = {tuple(platform.get_device_capability(index)) for index in indices}
    has_pcie = not parallel.disable_custom_all_reduce and compat.flashinfer_utils.has_flashinfer()
    ranks, variable = parallel.tensor_parallel_size, _PCIE if has_pcie else None
    if launcher.prepare(launcher.Server(indices, capabilities, ranks, variable), log_once):
        parallel.disable_custom_all_reduce = True
    return config


def _indices(parallel: Any, count: int) -> list[int] | None:
    """Return CUDA's numbers for the server's cards, if it shows them all."""
    platform = compat.current_platform
    visible = range(platform.device_count())
    physical = list(map(platform.visible_device_id_to_physical_device_id, visible))
    used = (parallel.assigned_physical_gpu_ids or physical)[:count]
    indices = [index for index in visible if physical[index] in used]
    return indices if len(indices) == count else None


def _set_up(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    options, is_tp = current_options(), self.unique_name.partition(":")[0] == "tp"
    if not (options and options.all_reduce and is_tp and self.world_size > 1):
        return
    from sm12x_plugin.comm.all_reduce import set_up
    from sm12x_plugin.comm.int8 import Wires

    nccl, ranks = self.pynccl_comm, self.world_size

    def all_to_all(received: Any, sent: Any) -> None:
        """Exchange shares between all ranks. vLLM has its own only in later releases."""
        nccl.group_start()
        for peer, theirs, ours in zip(
            range(ranks), received.chunk(ranks), sent.chunk(ranks), strict=True
        ):
            nccl.send(ours, peer)
            nccl.recv(theirs, peer)
        nccl.group_end()

    obstacle = "vLLM has no NCCL communicator" if nccl is None or nccl.disabled else None
    if compat.envs.VLLM_BATCH_INVARIANT:
        obstacle = "batch invariance was asked for"
    wires = Wires(ranks, all_to_all, lambda out, own: nccl.all_gather(out, own))
    self.sm12x_int8 = set_up(
        self.cpu_group, wires, self.all_reduce, self.device, obstacle, log_once
    )


def _all_reduce(original: Callable[..., Any], self: Any, input_: Any) -> Any:
    """Send a large tensor as INT8. Inside vLLM's custom op, one graph serves all sizes."""
    ours = getattr(self, "sm12x_int8", None)
    return ours(input_) if ours and ours.takes(input_) else original(self, input_)


CHECK = Feature(
    compat.ENGINE,
    "the check of the links",
    (Hook(compat.CREATE_CONFIG, ("self",), _check, "peer-to-peer copies are used if they work"),),
    needs=tuple(compat.LINKS),
)
INT8 = Feature(
    compat.ENGINE,
    "the INT8 all-reduce",
    (
        Hook(f"{_COMMUNICATOR}.__init__", ("self",), _set_up, "ranks agree on sending INT8"),
        Hook(
            f"{_COMMUNICATOR}.all_reduce",
            ("self", "input_"),
            _all_reduce,
            "large all-reduces send INT8, if that was asked for",
        ),
    ),
    needs=tuple(compat.ALL_REDUCE),
)
_INDEXER = compat.ENGINE.ours("indexer")
_SHARE = "in a long prompt, each rank scores a share of the indexer's rows"
INDEXER_SPLIT = Feature(
    compat.ENGINE,
    "the split of the indexer's rows",
    (
        Hook(
            f"{compat.INDEXER_LAYER}.__init__",
            ("self",),
            f"{_INDEXER}:set_up",
            "ranks check and time their gather",
        ),
        Hook(
            f"{compat.INDEXER_BUILDER}.build",
            ("self", "common_prefix_len", "common_attn_metadata"),
            f"{_INDEXER}:build",
            "notes the lengths of a prefill's requests",
        ),
        Hook(
            f"{compat.INDEXER_LAYER}.forward_cuda",
            ("self", "hidden_states", "q_quant"),
            f"{_INDEXER}:forward",
            _SHARE,
        ),
        Hook(
            "vllm.models.deepseek_v32.attention:sparse_attn_indexer",
            compat.INDEXER_PARAMETERS,
            f"{_INDEXER}:call",
            _SHARE,
        ),
    ),
    needs=tuple(compat.INDEXER_SPLIT),
)
