"""The links between SGLang's cards: the launcher's check, and what schedulers send over them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sm12x_plugin.comm import launcher
from sm12x_plugin.core import source, toolkit
from sm12x_plugin.engines.hooks import Feature, Hook
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.compat import log_once
from sm12x_plugin.engines.sglang.server_args import ENVIRONMENT, ServerArgsView, at_step
from sm12x_plugin.policy.options import Options

_GROUP = "sglang.srt.distributed.parallel_state:GroupCoordinator"
_PCIE = "SGLANG_ENABLE_PCIE_IPC_ALLREDUCE"
# The groups that sum a layer's output.
_SUMMING = "tp", "attention_tp", "moe_tp"


def _check(view: ServerArgsView) -> None:
    flags = view.resolved
    if flags.nnodes == 1:
        # FlashInfer builds its kernel at the first all-reduce.
        has_nvcc = toolkit.is_pips() or toolkit.machines_nvcc()
        has_pcie = has_nvcc and not flags.disable_custom_all_reduce
        server = launcher.Server(
            view.indices, view.cards, flags.tp_size, _PCIE if has_pcie else None
        )
        if launcher.prepare(server, log_once):
            view.declare(disable_custom_all_reduce=True)


def _set_up(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    is_summing = self.unique_name.partition(":")[0] in _SUMMING and self.world_size > 1
    if not (is_summing and Options.from_environment().all_reduce):
        return
    from sm12x_plugin.comm.all_reduce import set_up
    from sm12x_plugin.comm.int8 import Wires

    is_deterministic = compat.get_exec().deterministic.enable_deterministic_inference
    obstacle = "deterministic inference was asked for" if is_deterministic else None
    wires = Wires(self.world_size, self._all_to_all_single, self._all_gather_into_tensor)
    own = self._all_reduce_in_place
    self.sm12x_int8 = set_up(self.cpu_group, wires, own, self.device, obstacle, log_once)


def _in_place(original: Callable[..., None], self: Any, input_: Any) -> None:
    if (ours := getattr(self, "sm12x_int8", None)) and ours.takes(input_):
        ours(input_, input_)
    else:
        original(self, input_)


def _out_of_place(original: Callable[..., Any], self: Any, input_: Any, *rest: Any) -> Any:
    ours = getattr(self, "sm12x_int8", None)
    return ours(input_) if ours and ours.takes(input_) else original(self, input_, *rest)


CHECK = Feature(
    compat.ENGINE,
    "the check of the links",
    (at_step(ENVIRONMENT, "peer-to-peer copies are used if they work", _check),),
    needs=tuple(compat.LAUNCHER),
)
_LARGE = "large all-reduces send INT8, if that was asked for"
INT8 = Feature(
    compat.ENGINE,
    "the INT8 all-reduce",
    (
        Hook(f"{_GROUP}.__init__", ("self",), _set_up, "ranks agree on sending INT8"),
        # Both are inside SGLang's custom ops.
        Hook(f"{_GROUP}._all_reduce_in_place", ("self", "input_"), _in_place, _LARGE),
        Hook(f"{_GROUP}._all_reduce_out_place", ("self", "input_"), _out_of_place, _LARGE),
    ),
    needs=tuple(compat.ALL_REDUCE),
)
_INDEXER = compat.ENGINE.ours("indexer")
_SHARE = "in a long prompt, each rank scores a share of the indexer's rows"
_V32_SPLIT = f"{compat.LAYERS}.attention.dsa.dsa_indexer:Indexer._indexer_tp_split"
_V41_BACKEND = f"{compat.V4_BACKEND}:DeepseekV4AttnBackend"
INDEXER_SPLIT = Feature(
    compat.ENGINE,
    "the split of the indexer's rows",
    (
        Hook(
            "sglang.srt.model_executor.model_runner:ModelRunner.load_model",
            ("self",),
            f"{_INDEXER}:set_up",
            "ranks check and time their gather",
        ),
        Hook(
            f"{compat.V4_INDEXER}:C4IndexerBackendMixin.forward_c4_indexer",
            compat.V4_INDEXER_PARAMETERS,
            f"{_INDEXER}:split_v4",
            _SHARE,
        ),
        # Older releases lack these two splits of SGLang's own.
        Hook(
            _V32_SPLIT,
            ("self", "forward_batch"),
            f"{_INDEXER}:split_v32",
            _SHARE,
            partial(source.has, _V32_SPLIT),
        ),
        Hook(
            f"{_V41_BACKEND}._make_low_ratio_prefill_indexer_inputs",
            compat.V41_INDEXER_PARAMETERS,
            f"{_INDEXER}:split_v41",
            _SHARE,
            partial(source.has, "sglang.srt.environ:Envs.SGLANG_OPT_DSV4_INDEXER_TP_SHARD"),
            keywords=("allow_row_shard",),
        ),
    ),
    needs=tuple(compat.INDEXER_SPLIT),
)
