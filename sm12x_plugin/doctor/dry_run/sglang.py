"""Takes `sglang serve` through its launcher and one scheduler, as far as the CUDA graphs."""

import importlib.abc
import importlib.machinery
import os
import re
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

from sm12x_plugin.core import settings
from sm12x_plugin.core.imports import when_imported
from sm12x_plugin.core.packages import package_folder
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.doctor.dry_run import arguments, card, tensors
from sm12x_plugin.doctor.dry_run.outcome import UNQUANTIZED, Machine, Request, Settings, Step
from sm12x_plugin.doctor.dry_run.start import Driver, FinishedError, Start
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang import memory as room
from sm12x_plugin.engines.sglang.enable import installer
from sm12x_plugin.engines.sglang.hooks import MOE_BLOCK
from sm12x_plugin.engines.sglang.server_args import ServerArgsView
from sm12x_plugin.policy.options import Options

ENGINE = compat.ENGINE
# A scheduler's steps that open sockets or files.
_LEFT_OUT = "init_ipc_channels", "init_idle_sleeper", "init_metrics_collector", "init_soft_watchdog"
_DEEP_GEMM = (home := package_folder("deep_gemm")) and (home / "__init__.py").read_text()


class _Binary(ModuleType):
    """Stands for a package of compiled kernels, which cannot be loaded without a card."""

    def __getattr__(self, name: str) -> Any:
        # SGLang tells from DeepGEMM's names whether the build has kernels for sm_12x.
        is_missing = self.__name__ == "deep_gemm" and name not in (_DEEP_GEMM or name)
        if name.startswith("__") or is_missing:
            raise AttributeError(name)

        def call(*args: Any, **kwargs: Any) -> Any:
            if name.startswith(("set_", "is_")):
                return None
            if name == "get_num_sms":
                return sys.modules["torch"].cuda.get_device_properties().multi_processor_count
            raise card.NeedsCardError(f"{self.__name__}.{name} needs a card")

        return call


class BinaryFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Has SGLang's compiled kernels import without a card, and fail if one is called."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name == "sgl_kernel.scalar_type":  # SGLang has a stand-in of its own for that.
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name.partition(".")[0] in ("sgl_kernel", "deep_gemm"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec: Any) -> ModuleType:
        return _Binary(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def prepare(machine: Machine) -> None:
    """Import SGLang's launcher. The rest reads variables that the launcher is yet to set."""
    sys.meta_path.insert(0, BinaryFinder())
    compat.load_plugins()
    # These would ask the driver.
    compat.custom_all_reduce_utils.is_one_nvlink_clique = lambda *args: False
    _replace(compat.get_nvgpu_memory_capacity, lambda: machine.card.memory_bytes / 2**20)
    _import_models_on_demand()
    for name in ("prepare_server_args", "loader", "Scheduler"):
        ENGINE.load(name)


def _import_models_on_demand() -> None:
    """Import only the model that is asked for. SGLang would import 300, and hide their errors."""
    package = package_folder("sglang")
    assert package is not None
    texts = {file.stem: file.read_text() for file in package.glob("srt/models/*.py")}

    class Models(dict[str, type]):
        def __contains__(self, name: object) -> bool:
            entry = re.compile(rf"\nEntryClass\b[^=]*= (\[[^\]]*)?\b{re.escape(str(name))}\b")
            for stem in (stem for stem, text in texts.items() if entry.search(text)):
                classes = importlib.import_module(f"sglang.srt.models.{stem}").EntryClass
                for each in classes if isinstance(classes, list) else [classes]:
                    self.setdefault(each.__name__, each)
            return super().__contains__(name)

        def keys(self) -> Any:
            return self

    with mock.patch.dict(os.environ, SGLANG_DISABLED_MODEL_ARCHS=",".join(texts)):
        compat.ModelRegistry.models = Models(compat.ModelRegistry.models)


def run(start: Start, request: Request) -> None:
    """Start a scheduler. Raises FinishedError, or whatever stops the start."""
    given = _configure(start, request)
    start.step = Step.BUILD
    _replace_the_loader(start)
    card.without_communicators(compat.GroupCoordinator)
    _replace(compat.tp_worker.broadcast_pyobj, lambda data, *args, **kwargs: data)
    when_imported(f"{compat.LAYERS}.engram", _count_engrams_tables)
    rank = request.pipeline_stage * compat.resolving_view(given).tp_size
    compat.publish(given, role="scheduler", ranks=compat.SpawnRanks(rank, None, 0))
    _scheduler_class(start, ServerArgsView(given, Options.from_environment()))(
        given, SimpleNamespace(nccl_port=0)
    )


def _configure(start: Start, request: Request) -> Any:
    words = list(request.arguments)
    if words and not words[0].startswith("-"):
        words.insert(0, "--model-path")
    with arguments.parsing(request.is_stock):
        given = compat.prepare_server_args(words)
        if arguments.lacks_code(given.model_path):
            words = [word for word in words if word != "--trust-remote-code"]
        if not given.tokenizer_path and (folder := arguments.stand_in_tokenizer(given.model_path)):
            words += ["--tokenizer-path", folder]
            # A folder with only a config has no processor for images either.
            tokenizer_of = compat.tp_worker.get_tokenizer
            _replace(compat.tp_worker.get_processor, lambda path, **options: tokenizer_of(path))
        given = compat.prepare_server_args(words)
        start.outcome.settings = _settings_of(given)
    given.resolve_once()
    given.check_server_args()
    return given


def _settings_of(given: Any) -> Settings:
    replicas = 1 if getattr(given, "enable_dp_attention", False) else given.dp_size
    algorithm = (given.speculative_algorithm or "").upper()
    return Settings(
        model=given.model_path,
        revision=given.revision,
        tp_size=given.tp_size,
        pp_size=given.pp_size,
        world_size=given.tp_size * given.pp_size * replicas,
        nodes=given.nnodes,
        has_plugin=settings.is_on(settings.PLUGIN),
        has_expert_parallelism=given.ep_size > 1,
        has_ray=getattr(given, "use_ray", False),
        has_drafts=bool(algorithm),
        has_mtp=algorithm in ("EAGLE", "NEXTN") and not given.speculative_draft_model_path,
        has_tool_parser=bool(given.tool_call_parser),
        has_reasoning_parser=bool(given.reasoning_parser),
        memory_fraction=given.mem_fraction_static,
        context_length=given.context_length,
    )


def _replace_the_loader(start: Start) -> None:
    loader = compat.loader
    build, choose, default = (
        loader._initialize_model,
        loader.get_model_loader,
        loader.DefaultModelLoader,
    )
    loader._initialize_model = lambda *args, **kwargs: start.adopt(build(*args, **kwargs))
    default._get_weights_iterator = lambda self, source, **options: start.tensors_of(source)

    def default_loader(load_config: Any, *args: Any, **kwargs: Any) -> Any:
        if load_config.load_format in ("auto", "safetensors", "fastsafetensors"):
            return choose(load_config, *args, **kwargs)
        # Its files are not the checkpoint's, or it has none.
        default._get_weights_iterator = lambda self, source, **options: iter(())
        return default(compat.LoadConfig())

    _replace(choose, default_loader)


def _replace(function: Any, replacement: Any) -> None:
    """Replace a function of SGLang's in every module that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang"):
            names = [key for key, value in vars(module).items() if value is function]
            vars(module).update(dict.fromkeys(names, replacement))


def _count_engrams_tables() -> None:
    """Count Engram's tables, which SGLang would map into the host's memory and fill."""

    class Table:
        device_ptr = 0

        def __init__(self, replication: str, size: int, name: str, group: Any) -> None:
            self.replication = replication
            self.bytes = tensors.on_the_host(size)

        def finish_load(self, label: str) -> None:
            pass

    engram = vars(sys.modules[f"{compat.LAYERS}.engram"])
    engram.update(_HostTable=Table, _sorted_host_reads=lambda device: False)


def _scheduler_class(start: Start, view: ServerArgsView) -> type:
    # That check waits until the weights have been counted.
    check_room, room.check = room.check, lambda: None

    class DryScheduler(compat.Scheduler):
        def init_memory_pools(self) -> None:
            memory = start.finish_loading(view.model, view.resolved.tp_size)
            if settings.is_on(settings.PLUGIN):
                check_room()
            free = card.free_bytes(start.machine)
            memory.fraction = self.tp_worker.model_runner.mem_fraction_static
            super().init_memory_pools()
            runner = self.tp_worker.model_runner
            memory.cache = free - card.free_bytes(start.machine)
            memory.cache_tokens = runner.max_total_num_tokens
            memory.context_length = min(memory.cache_tokens, self.model_config.context_len)

        def init_all_attention_backends(self) -> None:
            start.step = Step.ATTENTION
            with start.as_far_as_possible():
                super().init_all_attention_backends()
            raise FinishedError

    # It would import every model's processor, and go without if that fails.
    vars(sys.modules[compat.Scheduler.__module__])["import_processors"] = None
    for name in _LEFT_OUT:
        setattr(DryScheduler, name, lambda *args, **kwargs: None)
    return DryScheduler


def describe(module: Any) -> tuple[str, str] | None:
    """Return a processed layer's kind, and the name of the kernel that runs it."""
    if hasattr(module, "forward_normal_dual_stream") and getattr(module, "shared_experts", None):
        return "moe_block", NAME if _has_block(module) else type(module).__name__
    method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
    is_plain = "Unquantized" in type(method).__name__
    if method is not None and hasattr(module, "moe_runner_config"):
        return "moe", UNQUANTIZED if is_plain else _experts_kernel(module, method)
    if method is not None and hasattr(module, "input_size"):
        return "dense", "torch" if is_plain else _dense_kernel(method)
    return None


def _has_block(module: Any) -> bool:
    from sm12x_plugin.engines.sglang.ops import moe_block

    is_hooked = all(installer.acts(MOE_BLOCK, hook) for hook in MOE_BLOCK.hooks)
    return is_hooked and moe_block.block_of(module) is not None


def _experts_kernel(module: Any, method: Any) -> str:
    from sm12x_plugin.engines.sglang.ops import moe

    runner = getattr(method, "runner", None)
    name = runner.runner_backend.value if runner else type(method).__name__
    is_taken = getattr(method, "sm12x", None) or getattr(method, "on_sm12x_kernels", False)
    is_offered = name == "triton" and settings.is_on(settings.PLUGIN)
    return NAME if is_taken or (is_offered and moe.takes_fp8(module)) else name


def _dense_kernel(method: Any) -> str:
    if getattr(method, "sm12x", None):
        return NAME
    kind = "w8a8_mxfp8_linear" if getattr(method, "use_mxfp8", False) else "w8a8_block_fp8_linear"
    if getattr(method, "weight_block_size", None) and (function := getattr(method, kind, None)):
        named: Any = getattr(function, "func", function)
        return str(named.__name__.partition("_")[0])
    name = type(method).__name__
    if "A16" in name:
        return "marlin"
    if "Fp4" in name:
        return compat.get_fp4_gemm_runner_backend().value
    return "its scaled FP8 GEMM" if "Fp8" in name else name


# SGLang's own modules read its variables as they are imported, so none is reusable.
DRIVER = Driver(ENGINE, ("transformers", "torch", "flashinfer"), prepare, run, describe)
