"""The formats of a checkpoint's layers, from each producer's way of stating them."""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sm12x_plugin.checkpoint.fields import Fields
from sm12x_plugin.checkpoint.patterns import Patterns, matches_regex, owners
from sm12x_plugin.core import formats
from sm12x_plugin.core.formats import WeightFormat, fp8_blocks, other_format


class LayerFormats(NamedTuple):
    # Who wrote the config: engines load each producer's checkpoints with other code.
    producer: str
    dense: WeightFormat
    experts: WeightFormat
    # Of the dense layers that are not in the commonest format.
    other_dense: tuple[WeightFormat, ...] = ()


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
# Each producer's keys for the layers that it left alone. The first that is there counts.
_IGNORE_LISTS = "exclude_modules", "ignore", "ignored_layers", "modules_to_not_convert"
_MODELOPT = {
    "FP8": formats.FP8_STATIC,
    "FP8_PER_CHANNEL_PER_TOKEN": formats.FP8_CHANNEL,
    "FP8_PB_WO": formats.FP8_BLOCK,
    "FP8_BLOCK_SCALES": formats.FP8_BLOCK,
    "MXFP8": formats.MXFP8,
    "NVFP4": formats.NVFP4,
    "W4A16_NVFP4": formats.NVFP4._replace(weight_only=True),
}


def formats_of(model: Fields, quantization: Fields) -> LayerFormats:
    """Return the producer and the formats of the layers that a config does not leave in 16 bits."""
    method = (quantization.text("quant_method") or "").lower()
    if method in ("fp8", "deepseek_v4_fp8", "mxfp8"):
        return _native(model, quantization, method)
    if method == "compressed-tensors":
        return _compressed_tensors(quantization)
    modelopt = quantization.section("quantization") + quantization
    if method.startswith("modelopt") or (not method and modelopt.text("quant_algo")):
        return _modelopt(modelopt)
    if method == "mxfp4":
        return LayerFormats(method, formats.UNQUANTIZED, formats.MXFP4)
    if not quantization:
        return LayerFormats("none", formats.UNQUANTIZED, formats.UNQUANTIZED)
    other = other_format(method or "an unnamed quantization")
    return LayerFormats(method, other, other)


def _native(model: Fields, quantization: Fields, method: str) -> LayerFormats:
    is_v4 = (model.text("model_type") or "").startswith("deepseek_v4")
    # V4 says "fp8" for its dense layers alone, and its experts are FP4 unless it says otherwise.
    stated = (model + quantization).text(
        "expert_dtype", "routed_experts_quant_method", "store_dtype"
    )
    fp4_experts = (stated or ("fp4" if is_v4 else "")).lower() in ("fp4", "mxfp4")
    block = quantization.pair("weight_block_size")
    if method == "mxfp8":
        dense = formats.MXFP8
    elif block:
        ue8m0 = quantization.text("scale_fmt") == "ue8m0" or (is_v4 and fp4_experts)
        dense = fp8_blocks(block, ue8m0)
    else:
        static = quantization.text("activation_scheme") == "static"
        dense = formats.FP8_STATIC if static else formats.FP8_TENSOR
    if (quantization.text("moe_quant_algo") or "").upper() == "NVFP4":
        return LayerFormats("native", dense, formats.NVFP4)
    return LayerFormats("native", dense, formats.MXFP4 if fp4_experts else dense)


def modelopt_layers(quantization: Fields) -> dict[str, WeightFormat]:
    """Return the layers that a checkpoint in mixed precision names as quantized."""
    layers = (quantization.section("quantization") + quantization).section("quantized_layers")
    return {name: _modelopt_format(fields.text("quant_algo")) for name, fields in layers.sections()}


def _modelopt_format(algorithm: str | None) -> WeightFormat:
    algorithm = (algorithm or "").upper()
    return _MODELOPT.get(algorithm) or other_format(f"ModelOpt {algorithm}".strip())


def _modelopt(quantization: Fields) -> LayerFormats:
    if not (by_name := modelopt_layers(quantization)):
        format = _modelopt_format(quantization.text("quant_algo"))
        return LayerFormats("modelopt", format, format)
    return _by_count(
        "modelopt",
        [format for name, format in by_name.items() if not _names_experts(name)],
        [format for name, format in by_name.items() if _names_experts(name)],
    )


def _compressed_tensors(quantization: Fields) -> LayerFormats:
    """Read the formats. A group that names the experts takes them from one for every Linear."""
    general, experts, dense = [], [], []
    for target, format in targets_of(quantization):
        if target == "Linear":
            general.append(format)
            continue
        is_for_experts = _names_experts(target) or matches_regex(target, _EXPERT_LAYERS)
        if is_for_experts:
            experts.append(format)
        if not is_for_experts or matches_regex(target, _DENSE_LAYERS):
            dense.append(format)
    return _by_count("compressed-tensors", dense or general, experts or general)


def ignored_layers(quantization: Fields) -> Patterns:
    """Return the config's list of layers that stay in 16 bits."""
    stated = quantization.section("quantization") + quantization
    return Patterns(next(filter(None, map(stated.texts, _IGNORE_LISTS)), []))


def leaves_any(quantization: Fields, layers: Iterable[tuple[str, ...]]) -> bool:
    """Return whether any layer, each given by the spellings of its name, stays in 16 bits."""
    ignored, listed = ignored_layers(quantization), modelopt_layers(quantization)
    targets = [target for target, _ in targets_of(quantization)]
    targeted = Patterns(targets) if targets and "Linear" not in targets else None

    def is_left(names: tuple[str, ...]) -> bool:
        is_unlisted = listed and not any(each in listed for name in names for each in owners(name))
        return bool(ignored.match(names) or is_unlisted or (targeted and not targeted.match(names)))

    return any(map(is_left, layers))


def targets_of(quantization: Fields) -> Iterator[tuple[str, WeightFormat]]:
    for _, group in quantization.section("config_groups").sections():
        format = _compressed_format(group.section("weights"), group.section("input_activations"))
        yield from ((target, format) for target in group.texts("targets"))


def _compressed_format(weights: Fields, inputs: Fields) -> WeightFormat:
    if not weights:
        return formats.UNQUANTIZED
    kind, bits, strategy = weights.text("type"), weights.count("num_bits"), weights.text("strategy")
    found: WeightFormat | None = None
    if kind == "float" and strategy in ("group", "tensor_group"):
        # Its six-bit weights are e2m3.
        known = formats.NVFP4, formats.MXFP4, formats.MXFP6_E2M3, formats.MXFP8
        grouped = {(format.bits, format.group): format for format in known}
        found = grouped.get((bits or 0, weights.count("group_size")))
    elif kind == "float" and bits == 8:
        static = bool(inputs) and not inputs.get("dynamic")
        found = {
            "block": fp8_blocks(weights.pair("block_structure") or (128, 128)),
            "channel": formats.FP8_CHANNEL,
            "tensor": formats.FP8_STATIC if static else formats.FP8_TENSOR,
        }.get(strategy or "")
    found = found or other_format(f"{bits}-bit {kind} by {strategy}")
    return found._replace(weight_only=not inputs)


def _names_experts(name: str) -> bool:
    return any(word in name.replace("shared_expert", "") for word in ("expert", "MoE"))


def _by_count(
    producer: str, dense: Iterable[WeightFormat], experts: Iterable[WeightFormat]
) -> LayerFormats:
    def commonest_first(found: Iterable[WeightFormat]) -> list[WeightFormat]:
        return [format for format, _ in collections.Counter(found).most_common()] or [
            formats.UNQUANTIZED
        ]

    first, *others = commonest_first(dense)
    return LayerFormats(producer, first, commonest_first(experts)[0], tuple(others))
