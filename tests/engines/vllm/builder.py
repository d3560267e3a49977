"""Takes a `vllm serve` command to rank 0's model on `meta`, on the fake cards of this process."""

import functools
import os
from types import SimpleNamespace

import torch

from tests.engines.meta_device import rank_0_on_meta
from tests.engines.vllm.gate_probe import fake_torch_card, without_humming_setup
from tests.engines.vllm.survey import dense_name, experts_name
from tests.engines.whole_model import Built, Kernel, in_a_fork, weight_bytes
from tests.support.layers_on_meta import dense_rejection, experts_rejection
from tests.support.self_check import running_no_dense_kernel, skipping_the_self_check

# By a part of the class's name: what N and K must be multiples of on sm_12x, from its source.
_DENSE_SIDES = {
    "CutlassFp8Block": (128, 128),
    "DeepGemmFp8Block": (64, 128),
    "FlashInferCutlassMxfp8": (1, 32),
    "FlashInferCutlassNvFp4": (1, 16),
    "FlashInferFp8": (16, 16),
    "FlashInferFP8": (16, 16),
    "CutlassFp8": (16, 16),
    "CutlassFP8": (16, 16),
    # These pad, or mask.
    "Humming": (1, 1),
    "Marlin": (1, 1),
    "Triton": (1, 1),
}
# Unless a flag says otherwise.
_ON_THE_HOST = "engram.embed_tokens"


def build(command, environment=()):
    _import_once()
    return _build(command, environment)


@functools.cache
def _import_once():
    major, minor = fake_torch_card()
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(
        major=major,
        minor=minor,
        multi_processor_count=188,
        shared_memory_per_block_optin=101_376,
        total_memory=int(os.environ["FAKE_MEMORY"]),
        name="A card of no known name",
    )
    import vllm.entrypoints.cli.serve
    import vllm.model_executor.model_loader.utils
    import vllm.model_executor.models.deepseek_v2  # noqa: F401


@in_a_fork
def _build(command):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = configure(command)
    ranks = config.parallel_config.world_size
    without_communicators()
    with (
        rank_0_on_meta(ranks),
        set_current_vllm_config(config),
        without_humming_setup(),
        skipping_the_self_check(),
    ):
        with torch.device("cpu"):
            parallel_state.init_distributed_environment(ranks, 0, "env://", 0, "fake")
            parallel_state.initialize_model_parallel(ranks)
        with set_default_torch_dtype(config.model_config.dtype):
            model, drafts = initialize_model(config), frozenset()
            if speculation := config.speculative_config:
                draft = initialize_model(config, model_config=speculation.draft_model_config)
                drafts = _all_kernels(draft)
        kernels = _all_kernels(model)  # This quantizes what vLLM would as it loads.
        tables = (module for name, module in model.named_modules() if name.endswith(_ON_THE_HOST))
        on_the_card = weight_bytes(model) - sum(map(weight_bytes, tables))
        return Built(kernels, on_the_card, draft_kernels=drafts)


def without_communicators():
    """For a process of its own, whose groups then need no card."""
    from vllm.distributed import parallel_state

    parallel_state._node_count = lambda group: 1
    construct = parallel_state.GroupCoordinator.__init__

    def constructor(self, *args, **kwargs):
        kwargs |= dict(use_device_communicator=False, use_message_queue_broadcaster=False)
        construct(self, *args, **kwargs)

    parallel_state.GroupCoordinator.__init__ = constructor


def configure(command):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    registry._run_in_subprocess = lambda function: function()
    parser = FlexibleArgumentParser(prog=command[0])
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    has_tokenizer = os.path.exists(f"{command[2]}/tokenizer.json")
    arguments = parser.parse_args(
        command[1:] + ([] if has_tokenizer else ["--skip-tokenizer-init"])
    )
    ServeSubcommand().validate(arguments)
    arguments.model = arguments.model_tag
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    return engine_arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _all_kernels(model):
    return frozenset(kernel for module in model.modules() for kernel in _kernels(module))


def _kernels(module):
    method = getattr(module, "quant_method", None)
    if method is None or "Unquantized" in type(method).__name__:
        return
    if hasattr(module, "moe_config"):
        name, config = experts_name(module), module.moe_config
        sizes = config.hidden_dim, config.intermediate_size_per_partition
        # vLLM's own classes are asked about the layer as they are chosen.
        rejection = experts_rejection(module) if name.startswith("Sm12x") else None
        yield Kernel("moe", name, sizes, rejection)
    elif hasattr(module, "input_size"):
        columns = getattr(module, "input_size_per_partition", module.input_size)
        sizes = sum(module.output_partition_sizes), columns
        if "Online" in type(method).__name__:
            with torch.compiler.set_stance("force_eager"), running_no_dense_kernel():
                method.process_weights_after_loading(module)
        for kernel in list(vars(getattr(module, "scheme", None) or method).values()):
            if type(kernel).__name__.endswith("Kernel"):
                rejection = _dense_rejection(module, kernel, sizes)
                yield Kernel("dense", dense_name(module, kernel), sizes, rejection)


def _dense_rejection(module, kernel, sizes):
    name = type(kernel).__name__
    if name.startswith("Sm12x"):
        if rejection := dense_rejection(module, tuple(kernel.weight_group_shape)):
            return rejection
        # Its large batches go to this one.
        name = type(getattr(kernel, "cutlass", None) or getattr(kernel, "stock", None)).__name__
        if name == "NoneType":
            return None
    sides = next((sides for part, sides in _DENSE_SIDES.items() if part in name), None)
    if sides is None:
        return f"the test knows nothing of {name}"
    is_aligned = all(size % side == 0 for size, side in zip(sizes, sides, strict=True))
    return None if is_aligned else f"{name} needs multiples of {sides}"
