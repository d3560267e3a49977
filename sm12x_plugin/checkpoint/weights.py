"""The bytes of one rank's weights, by part and format."""

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator

from sm12x_plugin.checkpoint import matrices
from sm12x_plugin.checkpoint.fields import CheckpointError, Fields
from sm12x_plugin.checkpoint.matrices import Matrix
from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.checkpoint.patterns import Patterns, owners
from sm12x_plugin.checkpoint.quantization import modelopt_layers, targets_of
from sm12x_plugin.core.formats import UNQUANTIZED, WeightFormat

Weights = dict[tuple[str, WeightFormat], int]

# Each producer's keys for the layers that it left alone. The first that is there counts.
_IGNORE_LISTS = {
    "modelopt": ("exclude_modules", "ignore"),
    "compressed-tensors": ("ignore",),
}
_DSPARK_LAYERS = 3
_USUAL_IGNORE_LISTS = ("ignored_layers", "modules_to_not_convert")


def weights_of(model: Model, ranks: int, attention_ranks: int | None = None) -> Weights | None:
    """None for a format or layout that is not known. Raises CheckpointError."""
    if (count := matrices.layer_count(model)) is None:
        return None
    layers = (matrices.of_layer(model, n, ranks, attention_ranks or ranks) for n in range(count))
    return _add_up(model, matrices.outside_layers(model, ranks), *layers)


def draft_bytes(model: Model, ranks: int, attention_ranks: int | None = None) -> int:
    """Return what speculative decoding adds: the drafter's layers, and their input's mix."""
    count = matrices.layer_count(model)
    if count is None or not matrices.draft_count(model):
        return 0
    layer = matrices.of_layer(model, count, ranks, attention_ranks or ranks)
    mix = Matrix(matrices.OTHER, 2 * (model.hidden or 0) ** 2)
    layers = list(layer) * (_DSPARK_LAYERS if matrices.dspark_tokens(model) else 1)
    return sum((_add_up(model, layers, [mix]) or {}).values())


def unquantized_matrices(model: Model, ranks: int) -> dict[str, int]:
    """The count of a rank's weights in each that no layer has quantized, by its name in a layer."""
    found, quantized = collections.Counter[str](), set()
    for index in range(matrices.layer_count(model) or 0):
        for part, size, names in matrices.of_layer(model, index, ranks, ranks):
            if names and size:
                name = names[0].removeprefix(f"model.layers.{index}.")
                found[name] += int(size)
                if _formats_in(model).of(part, names) != UNQUANTIZED:
                    quantized.add(name)
    return {name: size for name, size in found.items() if name not in quantized}


def with_dense_as_stored(model: Model) -> Model:
    """The dense formats that the ignore list leaves to some layer, the largest in bytes first."""
    if not (weights := weights_of(model, 1) or _roughly(model)):
        return model
    stored = collections.Counter[WeightFormat]()
    for (part, format), size in weights.items():
        if part != matrices.EXPERTS and format in (model.dense, *model.other_dense):
            stored[format] += size
    first, *others = [format for format, _ in stored.most_common()] or [UNQUANTIZED]
    return model._replace(dense=first, other_dense=tuple(others))


def _roughly(model: Model) -> Weights | None:
    """Count the first layers as if their layout were a known one, which tells their formats."""
    with contextlib.suppress(CheckpointError):
        return _add_up(model, _as_if_known(model, 8))
    return None


def has_16_bit_shared_expert(model: Model) -> bool:
    """Return whether any layer keeps its shared expert in 16 bits. Raises CheckpointError."""
    found = _as_if_known(model, matrices.MOST_LAYERS)
    shared = [m for m in found if m.names and "shared_expert" in m.names[0]]
    return any(_formats_in(model).of(m.part, m.names) == UNQUANTIZED for m in shared)


def _as_if_known(model: Model, most_layers: int) -> Iterator[Matrix]:
    for index in range(min(model.config.count("num_hidden_layers") or 0, most_layers)):
        yield from matrices.of_layer(model, index, 1, 1)


def _add_up(model: Model, *groups: Iterable[Matrix]) -> Weights | None:
    formats, found = _formats_in(model), collections.Counter[tuple[str, WeightFormat]]()
    for matrix in (matrix for group in groups for matrix in group if matrix.size):
        format = formats.of(matrix.part, matrix.names)
        if not (each := format.bytes_per_weight or formats.bytes_per_integer):
            return None
        found[matrix.part, format] += int(matrix.size * each)
    return dict(found.most_common())


def _bytes_per_integer(quantization: Fields) -> float | None:
    """For AWQ, GPTQ and their like, with a 16-bit scale a group. None unless all have one size."""
    groups = [g.section("weights") for _, g in quantization.section("config_groups").sections()]
    sizes = [
        (each.get("bits") or each.get("num_bits"), each.get("group_size"))
        for each in groups or [quantization]
    ]
    bits, group = sizes[0]
    if sizes.count(sizes[0]) < len(sizes) or not (isinstance(bits, int) and 0 < bits <= 8):
        return None
    return bits / 8 + (2 / group if isinstance(group, int) and group > 0 else 0)


class _Formats:
    """Applies a config's ignore list, and its targets or its list of quantized layers."""

    def __init__(self, model: Model) -> None:
        self._model, stated = model, model.quantization.section("quantization") + model.quantization
        lists = map(stated.texts, _IGNORE_LISTS.get(model.producer, _USUAL_IGNORE_LISTS))
        self._ignored = Patterns(next(filter(None, lists), []))
        self._listed = modelopt_layers(stated) if model.producer == "modelopt" else {}
        targets = collections.defaultdict(list)
        for target, format in targets_of(stated) if model.producer == "compressed-tensors" else ():
            targets[format].append(target)
        self._targets = {format: Patterns(names) for format, names in targets.items()}
        self._of_any_linear = next((f for f, names in targets.items() if "Linear" in names), None)
        self.bytes_per_integer = _bytes_per_integer(stated)
        self.of = functools.cache(self._of)

    def _of(self, part: str, names: tuple[str, ...]) -> WeightFormat:
        if not names or self._ignored.match(names):
            return UNQUANTIZED
        listed = (self._listed.get(owner) for name in names for owner in owners(name))
        if format := next(filter(None, listed), None):
            return format
        if part == matrices.EMBEDDINGS:
            return UNQUANTIZED
        if part == matrices.EXPERTS and self._model.experts:
            return self._model.experts.format
        if not (self._listed or self._targets):
            return self._model.dense
        targeted = (format for format, targets in self._targets.items() if targets.match(names))
        return next(targeted, self._of_any_linear or UNQUANTIZED)


_formats_in = functools.lru_cache(maxsize=4)(_Formats)
