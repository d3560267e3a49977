"""Follows one rank's start: feeds its models the checkpoint's names, and notes what they become."""

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

from sm12x_plugin import ops
from sm12x_plugin.autotune import bind
from sm12x_plugin.checkpoint import headers
from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core import settings
from sm12x_plugin.core.settings import NAME
from sm12x_plugin.core.spec import Spec, format_of
from sm12x_plugin.doctor.dry_run import card, errors, tensors
from sm12x_plugin.doctor.dry_run.outcome import (
    MODULE_OPS,
    UNQUANTIZED,
    Failure,
    Layer,
    Machine,
    Memory,
    Outcome,
    Request,
    Step,
)
from sm12x_plugin.engines.base import Engine
from sm12x_plugin.engines.hooks import features_of
from sm12x_plugin.policy import decide
from sm12x_plugin.policy.decide import Decision
from sm12x_plugin.policy.memory import GIB

# The other experts' tensors are like the first one's, and would take the loader a minute.
_LATER_EXPERT = re.compile(r"experts\.[1-9]\d*\.")
# For each kind of layer: its op, and the words by which the log names it.
_IN_THE_LOG = {
    "dense": ("linear", "linear"),
    "moe": ("moe", "MoE(?! block)|experts"),
    "moe_block": ("moe_block", "MoE block|router and shared expert"),
}
_PARTS = {
    "embeddings": re.compile(r"embed|lm_head|^head"),
    "attention": re.compile(r"attn|attention"),
    "MLP": re.compile(r"mlp|ffn|shared_expert|feed_forward"),
}


class FinishedError(BaseException):
    """Ends a start where it would first run the model. The engines do not catch it."""


class Driver(NamedTuple):
    """The part of a dry run that is particular to one engine."""

    engine: Engine
    # The packages whose modules one command may import for the next.
    reusable: tuple[str, ...]
    # Imports the engine, once for all commands.
    prepare: Callable[[Machine], None]
    # Starts it. Raises FinishedError, or whatever stops the start.
    run: Callable[["Start", Request], None]
    # Returns a layer's kind and the name of its kernel, or None for any other module.
    describe: Callable[[Any], tuple[str, str] | None]


class Start:
    """The state of a dry run, which each engine's hooks report to."""

    def __init__(self, machine: Machine, driver: Driver) -> None:
        self.machine, self.outcome, self.step = machine, Outcome(), Step.CONFIG
        self.mode, self.engine, self.describe = tensors.OnMeta(), driver.engine, driver.describe
        # The target, and then its drafts.
        self.models: list[Any] = []
        self._has_shapes = True
        self._lines_before_drafts: int | None = None
        # By op and whether it took the layer, the plugin's reason for its latest choice.
        self._reasons: dict[tuple[str, bool], str] = {}
        # By module, its format as it was built.
        self._formats: dict[Any, str] = {}
        self._processed: dict[Hashable, Any] = {}
        self._skip_the_self_check()

    def tensors_of(self, source: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the tensors of a source of the engine's loader, without their values."""
        from safetensors.torch import _TYPES

        for name, header in headers.read(source.model_or_path, source.revision).tensors.items():
            if not _LATER_EXPERT.search(name):
                self._has_shapes = header is not None
                stored, shape = header or ("BF16", (128, 128))
                dtype = (_TYPES | {"F8_E8M0": torch.float8_e8m0fnu})[stored]
                yield source.prefix + name, torch.empty(shape, dtype=dtype, device=tensors.CARD)

    def adopt(self, model: Any) -> Any:
        """Prepare a model that the engine has just built for the rest of its loading."""
        self.outcome.drafter = type(model).__name__ if self.models else ""
        if len(self.models) == 1:
            self._lines_before_drafts = len(self.outcome.log)
        self.models.append(model)
        self._formats |= {module: _format_of(module) for module in model.modules()}
        model.load_weights = functools.partial(self._load, model, model.load_weights)
        if hasattr(model, "validate_loaded_weights"):  # It would miss the later experts.
            model.validate_loaded_weights = lambda: None
        methods: Any = (getattr(module, "quant_method", None) for module in model.modules())
        for owner in {id(each): each for each in (*methods, *model.modules())}.values():
            if process := getattr(owner, "process_weights_after_loading", None):
                owner.process_weights_after_loading = functools.partial(self._process, process)
        return model

    def finish_loading(self, model: Model | None, tp_size: int) -> Memory:
        """Note the layers and the memory of the loaded models. Ends a start that is out of it."""
        target, *drafts = self.models
        self.step, seen = Step.MEMORY, set[int]()
        self.outcome.layers, weights = self._survey(target, seen)
        for spec, role in ops.layers_of(model, tp_size, but=MODULE_OPS) if model else ():
            kernel, why = self._decide_function(spec)
            self.outcome.layers.append(Layer(role, spec.op, UNQUANTIZED, kernel, why=why))
        memory = self.outcome.memory = Memory(weights, host=tensors.bytes_in(tensors.HOST))
        for draft in drafts:
            memory.draft += sum(self._survey(draft, seen)[1].values())
        if (free := card.free_bytes(self.machine)) < 0:
            short = f"Out of memory: a card is {-free / GIB:.1f} GiB short of holding the weights."
            self.outcome.failure = Failure(self.step, short, is_refusal=True)
            raise FinishedError
        return memory

    @contextlib.contextmanager
    def as_far_as_possible(self) -> Iterator[None]:
        """Run a part of a start that may need real values or kernels. Only a refusal counts."""
        inventions = self.mode.inventions
        try:
            yield
        except Exception as error:
            if inventions == self.mode.inventions and errors.is_refusal(error, self.step):
                raise

    def _load(self, model: Any, load: Callable[..., Any], weights: Any, *args: Any) -> Any:
        weights = iter(weights)
        if (first := next(weights, None)) is None:
            return None
        self.step, inventions = Step.LOAD, self.mode.inventions
        if not self._has_shapes:
            # The engines' own classes of parameters keep the loader behind a property.
            loaders = dict.fromkeys(("weight_loader", "_weight_loader"), lambda *_, **__: True)
            for parameter in model.parameters():
                vars(parameter).update(loaders)

        def each_tensor() -> Iterator[Any]:
            nonlocal inventions
            for weight in itertools.chain([first], weights):
                inventions = self.mode.inventions
                yield weight
            self.outcome.has_checked_tensors = True

        self.outcome.has_checked_tensors, loaded = False, None
        try:
            loaded = load(each_tensor(), *args)
        except Exception as error:
            if self._is_mismatch(error, has_invented=inventions != self.mode.inventions):
                raise
        self.step = Step.BUILD
        # vLLM goes on to look for parameters that no tensor was loaded into.
        later = {name for name, _ in model.named_parameters() if _LATER_EXPERT.search(name)}
        return {*loaded, *later} if loaded and self._has_shapes else None

    def _is_mismatch(self, error: Exception, has_invented: bool) -> bool:
        """Return whether the loader would raise this error on the real files too."""
        if not errors.is_refusal(error, self.step):
            return False
        if isinstance(error, KeyError) or "no module or parameter" in str(error):
            return True
        misses_later_experts = self.outcome.has_checked_tensors and "expert" in str(error).lower()
        return self._has_shapes and not (has_invented or misses_later_experts)

    def _process(self, process: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Run an engine's step after loading. It loops over experts, so like layers run it once."""
        layer = args[0] if args and isinstance(args[0], torch.nn.Module) else None
        kind = _likeness(layer) if layer is not None and hasattr(layer, "w2_weight") else None
        if kind is None:
            with self.as_far_as_possible():
                process(*args, **kwargs)
            return
        if kind in self._processed:
            twin, size = self._processed[kind]
            _imitate(twin, layer)
            _fill_up(layer, size)
            return
        before, everything = _own_bytes(layer), tensors.bytes_in(tensors.CARD)
        with self.as_far_as_possible():
            process(*args, **kwargs)
        # A backend may keep the weights in an object of its own, or hand them to compiled code.
        is_moved = _own_bytes(layer) < before // 8
        self._processed[kind] = layer, before if is_moved else _own_bytes(layer)
        if is_moved:
            _fill_up(layer, everything - tensors.bytes_in(tensors.CARD))

    def _survey(self, model: Any, seen: set[int]) -> tuple[list[Layer], dict[tuple[str, str], int]]:
        layers, weights = [], collections.Counter[tuple[str, str]]()
        for name, module in model.named_modules():
            held = tensors.storages([*module.parameters(False), *module.buffers(False)])
            size = sum(held[key] for key in held.keys() - seen)
            seen |= held.keys()
            format, described = self._formats.get(module, UNQUANTIZED), self.describe(module)
            part = next((part for part, words in _PARTS.items() if words.search(name)), "other")
            if described:
                kind, kernel = described
                layers.append(Layer(name, kind, format, kernel, size, self._why(kind, kernel)))
                part = "experts" if kind == "moe" else part
            weights[part, format] += size
        return layers, {key: size for key, size in weights.most_common() if size}

    def _decide_function(self, spec: Spec) -> tuple[str, str]:
        """Return the kernel for an op that the engine calls as a function, and the reason."""
        engine, server = self.engine, self.engine.server
        features = [
            feature
            for feature in features_of(engine)
            if feature.op == spec.op and any(hook.still_needed() for hook in feature.hooks)
        ]
        theirs, baseline = f"{engine.title}'s own", None
        backends = engine.defaults_for(spec)
        # An op whose baseline is a whole layer of the engine's has no row in its table.
        if not features or (engine.backends_for(spec) and not backends):
            return theirs, f"the plugin has no hook for it in this {engine.title}"
        if backends:
            baseline = engine.baseline(spec.op, format_of(spec).family, backends[0])
            theirs = str(baseline.name)
        if not settings.is_on(settings.PLUGIN):
            return theirs, "the plugin is not enabled"
        decision = server.decide(spec, baseline)
        why_not = server.why_unsupported() or features[0].why_off()
        return NAME if decision.takes and not why_not else theirs, why_not or decision.why

    def _why(self, kind: str, kernel: str) -> str:
        op, word = _IN_THE_LOG[kind]
        left = re.compile(rf"(?:runs .*(?:{word}).*?: |(?=leaving .*(?:{word})))(.*)")
        lines = self.outcome.log[: self._lines_before_drafts]
        logged = [found[1] for line in lines if (found := left.search(line))]
        if kernel != NAME and logged:
            return logged[-1]
        return self._reasons.get((op, kernel == NAME), "it was not offered to the plugin")

    def _skip_the_self_check(self) -> None:
        """Let the plugin validate and choose each layer, and take its kernels to be right."""
        real = decide.decide

        def note(spec: Spec, *args: Any) -> Decision:
            decision = real(spec, *args)
            self._reasons[spec.op, decision.takes] = decision.why
            return decision

        mock.patch.object(decide, "decide", note).start()
        mock.patch.object(bind._Binding, "_check", lambda _, plans: {p: p for p in plans}).start()
        mock.patch.object(bind._Binding, "_why_baseline_disagrees", lambda _: None).start()


def _format_of(module: Any) -> str:
    """Name a layer's format by the parameters that the engine has made for it."""
    method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
    if method is None or "Unquantized" in type(method).__name__:
        return UNQUANTIZED
    by_size = sorted(module.parameters(False), key=torch.Tensor.numel, reverse=True)
    scales = (p for name, p in module.named_parameters(recurse=False) if "weight_scale" in name)
    if not by_size or by_size[0].dtype in (torch.bfloat16, torch.float16, torch.float32):
        return UNQUANTIZED if "Online" not in type(method).__name__ else "FP8"
    if by_size[0].dtype == torch.float8_e4m3fn:
        return "FP8"
    if by_size[0].itemsize == 1 and (dtypes := {scale.dtype for scale in scales}):
        return "NVFP4" if torch.float8_e4m3fn in dtypes else "MX"
    return "integer"


def _own_bytes(module: Any) -> int:
    return sum(tensors.storages([*module.parameters(False), *module.buffers(False)]).values())


def _fill_up(layer: Any, size: int) -> None:
    """Have a layer hold this many bytes, if its parameters have fewer."""
    missing = max(0, size - _own_bytes(layer))
    layer.register_buffer("elsewhere", torch.empty(missing, dtype=torch.uint8, device=tensors.CARD))


def _likeness(layer: Any) -> tuple[Any, ...]:
    shapes = tuple((name, p.shape, p.dtype) for name, p in layer.named_parameters())
    return type(layer.quant_method), shapes


def _imitate(twin: Any, layer: Any) -> None:
    """Give a layer its processed twin's method, and parameters of the same sizes."""
    for parameter in layer.parameters(False):  # The loader may still refer to it.
        parameter.data = parameter.new_empty(0)
    copies: dict[int, Any] = {}
    layer._parameters.clear()
    for name, like in twin.named_parameters(recurse=False):
        storage = like.untyped_storage()._cdata
        copies.setdefault(storage, torch.nn.Parameter(torch.empty_like(like), requires_grad=False))
        layer._parameters[name] = copies[storage]
    for name in ("quant_method", "scheme"):
        if hasattr(twin, name):
            setattr(layer, name, getattr(twin, name))
