"""Takes `vllm serve` as far as its first forward pass, with one real worker for all ranks."""

import contextlib
import os
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from sm12x_plugin.core import settings
from sm12x_plugin.core.formats import MXFP4, NVFP4
from sm12x_plugin.core.imports import when_imported
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.doctor.dry_run import arguments, card, tensors
from sm12x_plugin.doctor.dry_run.outcome import UNQUANTIZED, Machine, Request, Settings, Step
from sm12x_plugin.doctor.dry_run.start import Driver, FinishedError, Start
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.engines.vllm.config import model_of
from sm12x_plugin.ops.moe.args import MoeWeights
from sm12x_plugin.ops.moe.synthetic import meta_layer
from sm12x_plugin.policy.memory import GIB, SMALLEST_RESERVE

ENGINE = compat.ENGINE
_NVML = "vllm.third_party.pynvml"
# What --max-model-len auto leaves in the config.
_AUTO = -1


def prepare(machine: Machine) -> None:
    """Import vLLM, which asks NVML about the cards, and all that every command needs."""
    quiet = "VLLM_NO_USAGE_STATS", "VLLM_DISABLE_PYNCCL", "HUMMING_DISABLE_PARALLEL_BUILD"
    os.environ.update(dict.fromkeys(quiet, "1"))
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # As `vllm serve` does.
    when_imported(_NVML, lambda: _fake_nvml(compat.pynvml, machine))
    for name in ("ServeSubcommand", "EngineCore", "UniProcExecutor", "Worker", "base_loader"):
        ENGINE.load(name)
    compat.load_general_plugins()
    with contextlib.suppress(ImportError):
        import flashinfer  # noqa: F401


def _fake_nvml(nvml: ModuleType, machine: Machine) -> None:
    total = machine.card.memory_bytes
    vars(nvml).update(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: machine.cards,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetCudaComputeCapability=lambda handle: machine.card.capability,
        nvmlDeviceGetName=lambda handle: machine.card.name,
        nvmlDeviceGetMemoryInfo=lambda handle: SimpleNamespace(total=total, free=total, used=0),
    )


def run(start: Start, request: Request) -> None:
    """Start vLLM's engine core. Raises FinishedError, or whatever stops the start."""
    config = _configure(start, request)
    start.step = Step.BUILD
    _replace_the_loader(start, config)
    card.without_communicators(compat.GroupCoordinator, but="ep")  # Layers ask for its all-to-all.
    compat.parallel_state._node_count = lambda group: config.parallel_config.nnodes
    _without_binaries()
    compat.EngineCore(config, _executor_class(start, request), False)


def _without_binaries() -> None:
    """Answer for the compiled code that vLLM, Humming and the plugin ask as a model is built."""
    from sm12x_plugin.engines.vllm.ops import moe, moe_loading, wo_a

    def weights_of(method: Any, layer: Any) -> MoeWeights:
        """Make up shared experts, whose loading ends where compiled code lays out their scales."""
        if getattr(method, "shares_with_sm12x", None):
            format = NVFP4 if hasattr(method, "nvfp4_backend") else MXFP4
            return meta_layer(moe.spec_of(method.moe, format))
        return real(method, layer)

    real, moe_loading.weights_of = moe_loading.weights_of, weights_of
    wo_a._why_differ = lambda *args: None
    vars(torch.ops._C)["get_cuda_view_from_cpu_tensor"] = tensors.mapped
    for name, kernel in vars(compat.linear_kernels).items():
        if name.startswith("Humming") and hasattr(kernel, "executed_activation_key"):
            kernel.executed_activation_key = lambda *args, **kwargs: None


def _configure(start: Start, request: Request) -> Any:
    command, parser = compat.ServeSubcommand(), compat.FlexibleArgumentParser(prog="vllm")
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    with arguments.parsing(request.is_stock):
        given = parser.parse_args(["serve", *request.arguments])
        given.model = given.model_tag or given.model
        start.outcome.settings = _settings_of(given)
    command.validate(given)
    if given.enable_auto_tool_choice and not given.tool_parser_plugin:
        compat.ToolParserManager.get_tool_parser(given.tool_call_parser)
    given.trust_remote_code &= not arguments.lacks_code(given.model)
    given.enable_sleep_mode = given.enable_cumem_allocator = False  # Those pools are the driver's.
    given.tokenizer = given.tokenizer or arguments.stand_in_tokenizer(given.model)
    compat.registry._run_in_subprocess = lambda function: function()
    engine_arguments = compat.AsyncEngineArgs.from_cli_args(given)
    return engine_arguments.create_engine_config(compat.UsageContext.OPENAI_API_SERVER)


def _settings_of(given: Any) -> Settings:
    speculation, fraction = given.speculative_config or {}, given.gpu_memory_utilization
    method = speculation.get("method") or getattr(given, "spec_method", None) or ""
    tp_size, pp_size = given.tensor_parallel_size, given.pipeline_parallel_size
    return Settings(
        model=given.model,
        revision=given.revision,
        tp_size=tp_size,
        pp_size=pp_size,
        world_size=tp_size * pp_size * (given.data_parallel_size_local or given.data_parallel_size),
        nodes=given.nnodes,
        has_plugin=settings.is_on(settings.PLUGIN),
        has_expert_parallelism=given.enable_expert_parallel,
        has_ray="ray" in (given.distributed_executor_backend, given.data_parallel_backend),
        has_drafts=bool(speculation or method),
        has_mtp=method.endswith("mtp") and not speculation.get("model"),
        has_tool_parser=bool(given.tool_call_parser),
        has_reasoning_parser=bool(given.reasoning_parser),
        memory_fraction=None if fraction is compat.CacheConfig.gpu_memory_utilization else fraction,
        context_length=None if given.max_model_len == _AUTO else given.max_model_len,
    )


def _replace_the_loader(start: Start, config: Any) -> None:
    build, default = compat.base_loader.initialize_model, compat.DefaultModelLoader
    compat.base_loader.initialize_model = lambda *args, **kwargs: start.adopt(
        build(*args, **kwargs)
    )
    default._get_weights_iterator = lambda self, source: start.tensors_of(source)
    if type(compat.get_model_loader(config.load_config)) is not default:
        # Its files are not the checkpoint's, or it has none.
        config.load_config = type(config.load_config)()
        default._get_weights_iterator = lambda self, source: iter(())


def _executor_class(start: Start, request: Request) -> type:
    class OneForAll(compat.UniProcExecutor):
        """Runs the first rank of a pipeline stage, and gives its answers for every rank."""

        def _distributed_args(self) -> tuple[str, int, int]:
            parallel = self.parallel_config
            stage_size = parallel.world_size // parallel.pipeline_parallel_size
            return "env://", request.pipeline_stage * stage_size, 0

        def _init_executor(self) -> None:
            super()._init_executor()
            start.finish_loading(
                model_of(self.vllm_config), self.parallel_config.tensor_parallel_size
            )

        def collective_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
            answers = [None]
            # That asks the driver, which has it on all of these cards.
            if method != "extensible_kv_cache_unsupported_reason":
                answers = super().collective_rpc(method, *args, **kwargs)
            return answers * self.parallel_config.world_size

        def determine_available_memory(self) -> list[int]:
            memory = start.outcome.memory
            assert memory is not None
            worker = self.driver_worker.worker
            offloaded = (self.cache_config.kv_offloading_size or 0) * GIB
            memory.host += int(offloaded / self.parallel_config.world_size)
            memory.fraction = worker.requested_memory / start.machine.card.memory_bytes
            memory.cache = _room_for_the_cache(start, worker)
            if hasattr(self.cache_config, "enable_extensible_kv_cache"):
                self.cache_config.enable_extensible_kv_cache = False  # It grows after a warm-up.
            return [memory.cache] * self.parallel_config.world_size

        def initialize_from_config(self, configs: list[Any]) -> None:
            memory = start.outcome.memory
            assert memory is not None
            memory.cache_tokens = self.cache_config.kv_cache_size_tokens
            memory.context_length = self.model_config.max_model_len
            start.step = Step.ATTENTION
            if self.vllm_config.kv_transfer_config is None:  # A connector would call its server.
                with start.as_far_as_possible():
                    super().initialize_from_config(configs)
            raise FinishedError

        def shutdown(self) -> None:
            pass

    return OneForAll


def _room_for_the_cache(start: Start, worker: Any) -> int:
    """Stand in for vLLM's profile run, with a rule of thumb for activations and CUDA graphs."""
    free = card.free_bytes(start.machine)
    held = start.machine.card.memory_bytes - free
    return worker.cache_config.kv_cache_memory_bytes or max(
        0, worker.requested_memory - held - SMALLEST_RESERVE
    )


def describe(module: Any) -> tuple[str, str] | None:
    """Return a processed layer's kind, and the name of the kernel that runs it."""
    if getattr(module, "shared_experts", None) is not None and hasattr(module, "_forward_impl"):
        return "moe_block", NAME if "_forward_impl" in vars(module) else "MoERunner"
    method = getattr(module, "quant_method", None)
    if method is None:
        return None
    is_plain = "Unquantized" in type(method).__name__
    if hasattr(module, "moe_config"):
        if getattr(method, "shares_with_sm12x", False):
            return "moe", NAME
        return "moe", UNQUANTIZED if is_plain else _name(
            getattr(method, "experts_cls", None) or type(method)
        )
    if not hasattr(module, "input_size"):
        return None
    parts = vars(getattr(module, "scheme", None) or method).values()
    kernel = next((part for part in parts if type(part).__name__.endswith("Kernel")), method)
    is_wo_a_in_fp8 = (
        "Emulation" in type(kernel).__name__
        and module.weight.dtype.is_floating_point
        and module.weight.itemsize == 1
    )
    if is_wo_a_in_fp8 or "apply_weights" in vars(kernel):
        return "dense", NAME
    return "dense", "torch" if is_plain else _name(type(kernel))


def _name(kernel: type) -> str:
    name = kernel.__name__
    return NAME if name.startswith("Sm12x") else ENGINE.identify(name, "auto").name or name


DRIVER = Driver(ENGINE, ("vllm", "transformers", "torch", "sm12x_plugin"), prepare, run, describe)
