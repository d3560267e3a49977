"""Runs attention under a plan, and describes the op to the checks and the benchmarks."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from sm12x_plugin.ops.attention import pipeline, synthetic
from sm12x_plugin.ops.attention.args import Layer, Matrix, Tokens, leaves
from sm12x_plugin.ops.attention.caches import read_keys
from sm12x_plugin.ops.attention.plan import Plan, planned
from sm12x_plugin.ops.attention.reference import reference_attention
from sm12x_plugin.ops.attention.spec import HEAD, AttentionSpec
from sm12x_plugin.ops.attention.synthetic import Requests
from sm12x_plugin.ops.base import Op, Work, for_each, worst_row_error
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.device import Device, device_of
from sm12x_plugin.runtime.launch import Launch
from sm12x_plugin.runtime.schedules import Schedule, plans_in, with_tuning


def execute(layer: Layer, batch: Tokens, plan: Plan, out: Tensor | None = None) -> Tensor:
    """Run a batch that is not empty, under any plan. The result is this rank's part of the sum."""
    x, out = batch.x, torch.empty_like(batch.x) if out is None else out
    call = layer, batch, out, pipeline.scratch_for(layer, x, plan, device_of(x.device))
    replay.run(_launches, x.device, plan, _kinds_of(call), *leaves(call))
    return out


def _kinds_of(nested: Any) -> Any:
    """Return the types of nested tuples, with which `_launches` puts their leaves together."""
    return type(nested), *(_kinds_of(f) if isinstance(f, tuple) else None for f in nested)


def _launches(device: Device, plan: Plan, kinds: Any, *fields: Any) -> list[Launch]:
    rest = iter(fields)

    def made(kind: Any, *parts: Any) -> Any:
        return tuple.__new__(kind, [made(*part) if part else next(rest) for part in parts])

    layer, batch, out, scratch = made(*kinds)
    return pipeline.launches(layer, batch, out, scratch, plan, device)


class AttentionOp(Op[Layer, Tokens, Plan]):
    """The attention op, for layers like `pattern`. Its made-up batches bring their own caches."""

    spec: AttentionSpec
    mutates = ("caches", "picks", "candidates")
    raced_knobs: ClassVar = {"prefetch": (0, 8, 16, 32, 64)}
    # Keys are rounded to FP8, where the least difference tips some values by a tenth.
    tolerance = 0.04
    # The most tokens that a made-up batch has of one request.
    longest = synthetic.LONGEST

    def __init__(self, pattern: Layer) -> None:
        self.spec, self.pattern = pattern.spec, pattern
        self.weight_bytes = sum(tensor.nbytes for tensor in _large_weights(pattern))
        self.requests = Requests.timed(self.spec)

    @classmethod
    def of(
        cls,
        spec: AttentionSpec,
        dtype: torch.dtype = torch.bfloat16,
        scale_dtype: torch.dtype = torch.int32,
    ) -> "AttentionOp":
        return cls(synthetic.meta_layer(spec, packs_scales=scale_dtype != torch.float32))

    def schedule(self, device: Device) -> Schedule[Plan]:
        def is_sound(plan: Plan, most_tokens: int) -> bool:
            return self.is_sound(plan, device, most_tokens)

        return with_tuning(planned(self.spec), self.spec, device, is_sound)

    def is_sound(self, plan: Plan, device: Device, most_tokens: int) -> bool:
        return plan in plans_in(planned(self.spec))

    def launches(self, plan: Plan, device: Device) -> list[Launch]:
        x = torch.empty(2, self.spec.hidden, dtype=torch.bfloat16, device="meta")
        layer = self.requests.with_tables(self.pattern, x.device)
        batch = self.requests.batch(layer, x, *self.requests.places(len(x), 1, at_edges=True))
        scratch = pipeline.scratch_for(layer, x, plan, device)
        return pipeline.launches(layer, batch, torch.empty_like(x), scratch, plan, device)

    def run(self, weights: Layer, batch: Tokens, plan: Plan, out: Any = None) -> Tensor:
        return execute(weights, batch, plan, out)

    def reference(self, weights: Layer, batch: Tokens, plan: Plan | None = None) -> Tensor:
        """Return the result in plain torch. Rows with one slot are one token, computed once."""
        slots, rows = batch.window_slot.unique(return_inverse=True)
        distinct = torch.empty_like(slots).scatter_(0, rows, torch.arange(len(rows)).to(rows))
        out = reference_attention(weights, own := for_each(batch, lambda field: field[distinct]))
        for whole, part in zip(self._lists(batch), self._lists(own), strict=True):
            whole.copy_(part[rows])
        return out[rows]

    def weights(self, generator: torch.Generator) -> Layer:
        return synthetic.normal_layer(self.pattern, self.requests, generator)

    def batches(self, tokens: int, routing: str, generator: torch.Generator) -> Iterator[Tokens]:
        """Make up a batch in which every cache gets a key, and then ordinary ones."""
        edges, ordinary = (self.batch(tokens, at_edges, generator) for at_edges in (True, False))
        return itertools.chain([edges], itertools.repeat(ordinary))

    def batch(self, tokens: int, at_edges: bool, generator: torch.Generator) -> Tokens:
        places = self.requests.places(tokens, self.length(tokens), at_edges)
        return self.requests.batch(self.pattern, self._inputs(tokens, generator), *places)

    def length(self, tokens: int) -> int:
        """Return the tokens of each request in a made-up batch. Drafts bring several."""
        fitting = range(self.longest, 0, -1) if tokens > synthetic.LONGEST else (1,)
        return next(length for length in fitting if tokens % length == 0)

    def exact_weights(self, generator: torch.Generator) -> Layer:
        return synthetic.normal_layer(self.pattern, Requests.at_edges(self.spec), generator)

    def exact_batch(self, weights: Layer, plan: Plan, generator: torch.Generator) -> Tokens:
        """Make up two tokens for each request at an edge, of which the last is padding."""
        requests = Requests.at_edges(self.spec)
        x = self._inputs(2 * len(requests.positions), generator)
        batch = requests.batch(weights, x, *requests.places(len(x), 2, at_edges=True))
        x[-1] = torch.nan
        for slots in batch.slots.present().values():
            slots[-1] = -1
        for written in self._lists(batch):
            written.fill_(0)
        return batch

    def copy(self, weights: Layer) -> Layer:
        """Copy the large weights. The copies share their caches."""
        large = {id(tensor) for tensor in _large_weights(weights)}

        def copied(field: Any) -> Any:
            if isinstance(field, tuple):
                return tuple.__new__(type(field), map(copied, field))
            return field.clone() if id(field) in large else field

        return copied(weights)

    def work(self, batch: Tokens) -> Work:
        """Count the projections, and the keys that attention reads."""
        spec, tokens = self.spec, len(batch.x)
        compressed = min(self.requests.end // (spec.ratio or 1), spec.most_compressed)
        keys = tokens * (spec.window + compressed)
        weights = sum(tensor.numel() for tensor in _large_weights(self.pattern))
        moved = 2 * batch.x.nbytes + keys * self.pattern.caches.window.shape[2]
        return Work(self.weight_bytes, moved, 2 * tokens * weights + 4 * keys * spec.heads * HEAD)

    def outcome(self, call: Callable[[], Tensor], weights: Layer, batch: Tokens) -> list[Tensor]:
        """Make a call, and put what it wrote to back as it was.

        Returns its output, by how much it changed each row of each cache, and the indexer's lists.
        """
        caches, lists = list(weights.caches.present().values()), self._lists(batch)
        before = [tensor.clone() for tensor in (*caches, *lists)]
        found = [call().float()]
        found += [_rows(new) - _rows(old) for new, old in zip(caches, before, strict=False)]
        found += [each.clone() for each in lists]
        for tensor, old in zip((*caches, *lists), before, strict=True):
            tensor.copy_(old)
        return found

    def error(
        self, actual: Sequence[Tensor], expected: Sequence[Tensor], by_row: bool = True
    ) -> float:
        """Return the worst row's error. A token with other picks is judged by their share.

        Rounding swaps a few keys at the edge of the top-k, and made-up keys have nothing in common.
        """
        (output, wanted), *rest = zip(actual, expected, strict=True)
        swapped = [share_swapped(*pair) for pair in rest if not pair[0].is_floating_point()]
        if swapped:
            output = output.where((swapped[0][:, None] == 0) | output.isnan(), wanted)
        pairs = [(output, wanted), *(pair for pair in rest if pair[0].is_floating_point())]
        return max([*itertools.starmap(worst_row_error, pairs), *(s.max().item() for s in swapped)])

    def _lists(self, batch: Tokens) -> list[Tensor]:
        """Return the batch's picks and candidates, where the layer writes them."""
        spec = self.spec
        return [batch.picks] * spec.has_indexer + [batch.candidates] * spec.names_candidates

    def _inputs(self, tokens: int, generator: torch.Generator) -> Tensor:
        size, device = (tokens, self.spec.hidden), generator.device
        return torch.randn(size, generator=generator, device=device, dtype=torch.bfloat16)


def share_swapped(actual: Tensor, expected: Tensor) -> Tensor:
    """Return the share of each row's numbers that the other list lacks, whatever their order."""
    beyond = int(expected.max()) + 1
    counts = expected.new_zeros(len(expected), beyond + 2)
    for numbers, sign in ((actual, 1), (expected, -1)):
        counts.scatter_add_(1, numbers.clamp(-1, beyond).long() + 1, torch.full_like(numbers, sign))
    return counts.abs().sum(dim=1) / (2 * expected.shape[1])


def _large_weights(layer: Layer) -> list[Tensor]:
    matrices, index = [field for field in layer if isinstance(field, Matrix)], layer.indexer
    plain = [each.weight for each in (layer.compressor, layer.index_compressor) if each]
    if index:
        matrices, plain = [*matrices, index.query], [*plain, index.head_weights]
    return [matrix.values for matrix in matrices] + plain


def _rows(cache: Tensor) -> Tensor:
    return cache.flatten(0, 1) if cache.is_floating_point() else read_keys(cache)
