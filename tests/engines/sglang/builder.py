"""Takes an `sglang serve` command to rank 0's model on `meta`, on this process's fake cards."""

import contextlib
import functools
import inspect

import torch

from sm12x_plugin.core import settings
from sm12x_plugin.engines.sglang import nvfp4_selection
from tests.engines.meta_device import rank_0_on_meta
from tests.engines.whole_model import Built, Kernel, in_a_fork, weight_bytes
from tests.support.layers_on_meta import dense_rejection, experts_rejection
from tests.support.self_check import running_no_dense_kernel, skipping_the_self_check

_SETTINGS = ("mem_fraction_static", "dsa_prefill_backend", "dsa_decode_backend", "kv_cache_dtype")
# By MoE runner: what the hidden size and a rank's width must be multiples of, from its source.
_EXPERT_SIDES = {"flashinfer_mxfp4": 128, "flashinfer_cutlass": 64, "marlin": 1, "triton": 1}
_METHODS = {
    "ModelOptNvFp4A16LinearMethod": "marlin",
    "Mxfp4FlashinferTrtllmMoEMethod": "flashinfer_mxfp4",
    "CompressedTensorsW8A16Fp8": "marlin",
    "CompressedTensorsW4A16Fp4": "marlin",
    "CompressedTensorsW4A16Mxfp4": "marlin",
    "Fp8LinearMethod": "its scaled FP8 GEMM",
    "ModelOptFp8LinearMethod": "its scaled FP8 GEMM",
    "CompressedTensorsW8A8Fp8": "its scaled FP8 GEMM",
    "UnquantizedLinearMethod": "torch",
}


def build(command, environment=()):
    _import_once()
    return _build(command, environment)


@functools.cache
def _import_once():
    from sglang.srt.plugins import load_plugins

    load_plugins()
    import sglang.srt.model_loader.loader  # noqa: F401


@in_a_fork
def _build(command):
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.model_loader.utils import get_model_architecture, set_default_torch_dtype
    from sglang.srt.server_args import prepare_server_args

    assert command[:2] == ["sglang", "serve"]
    arguments = prepare_server_args(command[2:])
    arguments.resolve_once()
    resolved = arguments.resolved_dict()
    _publish(arguments)
    config = ModelConfig.from_server_args(arguments)
    draft = None
    if resolved["speculative_algorithm"]:
        draft = ModelConfig.from_server_args(arguments, is_draft_model=True)
        get_model_architecture(draft)
    get_model_architecture(config)  # Some models make real tensors as they are imported.
    if "--engram-config" in command:  # Its tables would be pinned in the host's memory.
        from sglang.srt.layers.engram import EngramEmbedding

        def without_tables(self, *_):
            self.weight, self.scale = (torch.nn.Parameter(torch.empty(0)) for _ in range(2))

        EngramEmbedding._init_host_table = without_tables
    with rank_0_on_meta(resolved["tp_size"]), skipping_the_self_check():
        with torch.device("cpu"):
            _join_groups(arguments, resolved, config)
        with set_default_torch_dtype(config.dtype):
            model = _initialize(config, LoadConfig())
            kernels, drafts = _all_kernels(model), frozenset()
            if draft:
                with _as_the_draft():
                    drafts = _all_kernels(_initialize(draft, LoadConfig()))
    wanted = {name: resolved[name] for name in _SETTINGS}
    return Built(kernels, weight_bytes(model), wanted, draft_kernels=drafts)


@contextlib.contextmanager
def _as_the_draft():
    from sglang.srt.layers.moe import utils

    if hasattr(utils, "draft_model_build_scope"):
        with utils.speculative_moe_backend_context(), utils.draft_model_build_scope():
            yield
    else:
        from sglang.srt.configs.model_execution import draft_model_scope

        with draft_model_scope():
            yield


def _all_kernels(model):
    return frozenset(filter(None, map(_kernel, model.modules())))


def _publish(arguments):
    from sglang.srt import runtime_context
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.layers.quantization import fp4_utils, fp8_utils

    runtime_context.publish(
        arguments, role="scheduler", ranks=runtime_context.SpawnRanks(0, None, 0)
    )
    initialize_moe_config()
    fp8_utils.initialize_fp8_gemm_config()
    fp4_utils.initialize_fp4_gemm_config()


def _join_groups(arguments, resolved, config):
    from sglang.srt.distributed import parallel_state
    from sglang.srt.distributed.device_communicators import custom_all_reduce_utils
    from sglang.srt.layers.dp_attention import initialize_dp_attention

    custom_all_reduce_utils.is_one_nvlink_clique = lambda *_: False  # It asks the driver.
    construct = parallel_state.GroupCoordinator.__init__

    def without_communicators(self, *args, **kwargs):
        construct(
            self, *args, **kwargs | {name: False for name in kwargs if name.startswith("use_")}
        )

    parallel_state.GroupCoordinator.__init__ = without_communicators
    parallel_state.init_distributed_environment(resolved["tp_size"], 0, "env://", 0, "fake")
    parallel_state.initialize_model_parallel()
    takes = len(inspect.signature(initialize_dp_attention).parameters)
    initialize_dp_attention(*(arguments, config)[:takes])


def _initialize(config, load_config):
    from sglang.srt.model_loader import loader
    from sglang.srt.runtime_context import get_model

    if not hasattr(loader, "resolve_model_shared_experts"):
        quantization = loader._get_quantization_config(config, load_config)
        return loader._initialize_model(config, load_config, quantization)
    shared = loader.resolve_model_shared_experts(config, load_config)
    with get_model().override(shared_experts=shared):
        quantization = loader.model_build_quant_config(config, load_config)
        return loader._initialize_model(config, load_config, quantization)


def _method(module):
    return getattr(module, "scheme", None) or getattr(module, "quant_method", None)


def _is_taken(module):
    """The plugin takes an NVFP4 layer only as its weights are processed."""
    from sm12x_plugin.engines.sglang import nvfp4_linear, nvfp4_moe

    method = _method(module)
    if not settings.is_on(settings.PLUGIN):
        return False
    if hasattr(module, "moe_runner_config"):
        return nvfp4_moe.choose(method, module) is not None

    def as_sglang_would(_, layer):
        rows, groups = layer.weight_scale.shape
        layer.weight_scale_interleaved = layer.weight_scale.new_empty(
            -(-rows // 128) * 128, -(-groups // 4) * 4
        )
        layer.alpha = layer.input_scale_inv = None

    with running_no_dense_kernel():
        nvfp4_linear.process(as_sglang_would, method, module)
    return method.sm12x is not None


def kernel_name(module):
    """In doctor's words."""
    from sglang.srt.layers.quantization.fp4_utils import get_fp4_gemm_runner_backend

    from sm12x_plugin.engines.sglang.mxfp8_linear import in_place_of_triton

    method = _method(module)
    kind = type(method).__name__
    if hasattr(module, "moe_runner_config"):
        runner = getattr(method, "runner", None)
        if kind in nvfp4_selection.METHODS and _is_taken(module):
            return "sm12x"
        return runner.runner_backend.value if runner else _METHODS.get(kind, kind)
    if getattr(method, "use_mxfp8", False):
        is_ours = getattr(method.w8a8_mxfp8_linear, "__name__", "").startswith("sm12x")
        return "sm12x" if is_ours else "its MXFP8 GEMM"
    if getattr(method, "weight_block_size", None):
        function = method.w8a8_block_fp8_linear
        if settings.is_on(settings.PLUGIN):  # As once scales of one have loaded.
            function = in_place_of_triton(
                function, method.weight_block_size, torch.ones(1, device="cpu")
            )
        return getattr(function, "func", function).__name__.partition("_")[0]
    if kind in ("ModelOptFp4LinearMethod", "ModelOptNvFp4A16LinearMethod") and _is_taken(module):
        return "sm12x"
    if kind in ("ModelOptFp4LinearMethod", "CompressedTensorsW4A4Fp4"):
        return get_fp4_gemm_runner_backend().value
    return _METHODS.get(kind, kind)


def _kernel(module):
    method = _method(module)
    if method is None or "Unquantized" in type(method).__name__:
        return None
    if hasattr(module, "moe_runner_config"):
        return _experts(module, method)
    return _dense(module, method) if hasattr(module, "input_size") else None


def _experts(module, method):
    config, runner = module.moe_runner_config, kernel_name(module)
    sizes = config.hidden_size, config.intermediate_size_per_partition
    is_fp8 = module.w2_weight.dtype == torch.float8_e4m3fn and not getattr(method, "use_mxfp8", 0)
    # FP8 layers on the Triton runner reach the plugin at each call.
    is_ours = runner == "triton" and (is_fp8 or getattr(method, "on_sm12x_kernels", False))
    if is_ours or runner == "sm12x":
        return Kernel("moe", "sm12x", sizes, experts_rejection(module))
    side = _EXPERT_SIDES.get(runner)
    pads = hasattr(method, "_padded_intermediate")  # GPT-OSS's method.
    fits = pads or (side and runner != "triton" and all(size % side == 0 for size in sizes))
    return Kernel("moe", runner, sizes, None if fits else f"{runner} does not take them")


def _dense(module, method):
    """SGLang's own kernels pad, or fall back on Triton, which masks."""
    sizes = module.weight.shape[0], getattr(module, "input_size_per_partition", module.input_size)
    name = kernel_name(module)
    block = name == "sm12x" and getattr(method, "weight_block_size", None)
    rejection = block and dense_rejection(module, tuple(block))
    return Kernel("dense", name, sizes, rejection or None)
