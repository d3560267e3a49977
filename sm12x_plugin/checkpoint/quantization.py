"""The formats of a checkpoint's layers, from each producer's way of stating them."""

import collections
import enum
import re
import reprlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sm12x_plugin.checkpoint.fields import CheckpointError, Fields


class Format(enum.StrEnum):
    UNQUANTIZED = "unquantized"
    FP8_BLOCK = "FP8 block"
    FP8_CHANNEL = "FP8 per channel"
    FP8_TENSOR = "FP8 per tensor, dynamic"
    FP8_STATIC = "FP8 per tensor, static"
    MXFP8 = "MXFP8"
    MXFP4 = "MXFP4"
    NVFP4 = "NVFP4"
    OTHER = "other"


FP8_FORMATS = (Format.FP8_BLOCK, Format.FP8_CHANNEL, Format.FP8_TENSOR, Format.FP8_STATIC)
MX_FORMATS = (Format.MXFP4, Format.MXFP8)


class Scheme(NamedTuple):
    format: Format
    block: tuple[int, int] | None = None
    # Block scales are powers of two.
    ue8m0: bool = False
    weight_only: bool = False
    # What the config calls a format that is none of the above.
    label: str | None = None

    def __str__(self) -> str:
        text = self.label or str(self.format)
        if self.block:
            scales = "UE8M0" if self.ue8m0 else "float32"
            text += f" {self.block[0]}x{self.block[1]}, {scales} scales"
        return f"{text}, weight-only" if self.weight_only else text


class Schemes(NamedTuple):
    # Who wrote the config: engines load each producer's checkpoints with other code.
    producer: str
    dense: Scheme
    experts: Scheme
    # Of the dense layers that are not in the commonest format.
    other_dense: tuple[Scheme, ...] = ()


_UNQUANTIZED = Scheme(Format.UNQUANTIZED)
# Layers as checkpoints name them, to try a config's patterns on.
_EXPERT_LAYERS = tuple(
    f"model.layers.3.{block}.experts.0.{matrix}"
    for block in ("mlp", "ffn", "block_sparse_moe")
    for matrix in ("down_proj", "w2")
)
_DENSE_LAYERS = tuple(
    f"model.layers.3.{name}"
    for name in ("mlp.down_proj", "mlp.shared_experts.down_proj", "ffn.shared_experts.down_proj")
)
_MODELOPT = {
    "FP8": Scheme(Format.FP8_STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Format.FP8_CHANNEL),
    "FP8_PB_WO": Scheme(Format.FP8_BLOCK, (128, 128)),
    "FP8_BLOCK_SCALES": Scheme(Format.FP8_BLOCK, (128, 128)),
    "MXFP8": Scheme(Format.MXFP8),
    "NVFP4": Scheme(Format.NVFP4),
    "W4A16_NVFP4": Scheme(Format.NVFP4, weight_only=True),
}


def schemes_of(model: Fields, quantization: Fields) -> Schemes:
    """Lists of layers left unquantized are not applied: these are the formats of the rest."""
    method = (quantization.text("quant_method") or "").lower()
    if method in ("fp8", "deepseek_v4_fp8", "mxfp8"):
        return _native(model, quantization, method)
    if method == "compressed-tensors":
        return _compressed_tensors(quantization)
    modelopt = quantization.section("quantization") + quantization
    if method.startswith("modelopt") or (not method and modelopt.text("quant_algo")):
        return _modelopt(modelopt)
    if method == "mxfp4":
        return Schemes(method, _UNQUANTIZED, Scheme(Format.MXFP4))
    if not quantization:
        return Schemes("none", _UNQUANTIZED, _UNQUANTIZED)
    other = Scheme(Format.OTHER, label=method or "an unnamed quantization")
    return Schemes(method, other, other)


def _native(model: Fields, quantization: Fields, method: str) -> Schemes:
    is_v4 = (model.text("model_type") or "").startswith("deepseek_v4")
    # V4 says "fp8" for its dense layers alone, and its experts are FP4 unless it says otherwise.
    stated = (model + quantization).text(
        "expert_dtype", "routed_experts_quant_method", "store_dtype"
    )
    fp4_experts = (stated or ("fp4" if is_v4 else "")).lower() in ("fp4", "mxfp4")
    block = quantization.pair("weight_block_size")
    if method == "mxfp8":
        dense = Scheme(Format.MXFP8)
    elif block:
        ue8m0 = quantization.text("scale_fmt") == "ue8m0" or (is_v4 and fp4_experts)
        dense = Scheme(Format.FP8_BLOCK, block, ue8m0)
    else:
        static = quantization.text("activation_scheme") == "static"
        dense = Scheme(Format.FP8_STATIC if static else Format.FP8_TENSOR)
    if (quantization.text("moe_quant_algo") or "").upper() == "NVFP4":
        return Schemes("native", dense, Scheme(Format.NVFP4))
    return Schemes("native", dense, Scheme(Format.MXFP4) if fp4_experts else dense)


def _modelopt(quantization: Fields) -> Schemes:
    def named(fields: Fields) -> Scheme:
        algorithm = (fields.text("quant_algo") or "").upper()
        return _MODELOPT.get(algorithm, Scheme(Format.OTHER, label=f"ModelOpt {algorithm}".strip()))

    layers = quantization.section("quantized_layers")
    if not layers:
        return Schemes("modelopt", named(quantization), named(quantization))
    by_name = {name: named(fields) for name, fields in layers.sections()}
    return _by_count(
        "modelopt",
        [scheme for name, scheme in by_name.items() if not _names_experts(name)],
        [scheme for name, scheme in by_name.items() if _names_experts(name)],
    )


def _compressed_tensors(quantization: Fields) -> Schemes:
    """A group that names the experts takes them from a group for every Linear."""
    general, experts, dense = [], [], []
    for target, scheme in _targets(quantization):
        if target == "Linear":
            general.append(scheme)
            continue
        is_for_experts = _names_experts(target) or _matches(target, _EXPERT_LAYERS)
        if is_for_experts:
            experts.append(scheme)
        if not is_for_experts or _matches(target, _DENSE_LAYERS):
            dense.append(scheme)
    return _by_count("compressed-tensors", dense or general, experts or general)


def targets_layer(quantization: Fields, name: str) -> bool:
    """Whether a compressed-tensors config may quantize the layer. Only patterns can rule it out."""
    targets = [target for target, _ in _targets(quantization)]
    return any(not target.startswith("re:") or _matches(target, [name]) for target in targets)


def _targets(quantization: Fields) -> Iterator[tuple[str, Scheme]]:
    for _, group in quantization.section("config_groups").sections():
        scheme = _compressed_scheme(group.section("weights"), group.section("input_activations"))
        yield from ((target, scheme) for target in group.texts("targets"))


def _matches(target: str, names: Iterable[str]) -> bool:
    try:
        return target.startswith("re:") and any(re.match(target[3:], name) for name in names)
    except (re.error, OverflowError, RecursionError) as error:
        raise CheckpointError(
            f"the target {reprlib.repr(target)} is not a pattern: {error}"
        ) from error


def _compressed_scheme(weights: Fields, inputs: Fields) -> Scheme:
    if not weights:
        return _UNQUANTIZED
    kind, bits, strategy = weights.text("type"), weights.count("num_bits"), weights.text("strategy")
    found: Scheme | None = None
    if kind == "float" and strategy in ("group", "tensor_group"):
        grouped = {(4, 16): Format.NVFP4, (4, 32): Format.MXFP4, (8, 32): Format.MXFP8}
        name = grouped.get((bits or 0, weights.count("group_size") or 0))
        found = Scheme(name) if name else None
    elif kind == "float" and bits == 8:
        static = bool(inputs) and not inputs.get("dynamic")
        found = {
            "block": Scheme(Format.FP8_BLOCK, weights.pair("block_structure") or (128, 128)),
            "channel": Scheme(Format.FP8_CHANNEL),
            "tensor": Scheme(Format.FP8_STATIC if static else Format.FP8_TENSOR),
        }.get(strategy or "")
    found = found or Scheme(Format.OTHER, label=f"{bits}-bit {kind} by {strategy}")
    return found._replace(weight_only=not inputs)


def _names_experts(name: str) -> bool:
    return any(word in name.replace("shared_expert", "") for word in ("expert", "MoE"))


def _by_count(producer: str, dense: Iterable[Scheme], experts: Iterable[Scheme]) -> Schemes:
    def commonest_first(schemes: Iterable[Scheme]) -> list[Scheme]:
        return [scheme for scheme, _ in collections.Counter(schemes).most_common()] or [
            _UNQUANTIZED
        ]

    first, *others = commonest_first(dense)
    return Schemes(producer, first, commonest_first(experts)[0], tuple(others))
