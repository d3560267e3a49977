"""Runs attention under a plan, and describes the op to the checks and the benchmarks."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sm12x_plugin.ops.attention import pipeline, synthetic
from sm12x_plugin.ops.attention.args import (
    Attended,
    Layer,
    Matrix,
    Tokens,
    leaves,
    new_output,
)
from sm12x_plugin.ops.attention.caches import read_keys
from sm12x_plugin.ops.attention.plan import Plan, planned
from sm12x_plugin.ops.attention.reference import reference_attention
from sm12x_plugin.ops.attention.spec import BLOCK, HEAD, ROPE, AttentionSpec
from sm12x_plugin.ops.attention.synthetic import Requests
from sm12x_plugin.ops.base import Op, Work, for_each, worst_row_error
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.device import Device, device_of
from sm12x_plugin.runtime.dtypes import scale_values
from sm12x_plugin.runtime.launch import Launch
from sm12x_plugin.runtime.schedules import Schedule, plans_in, with_tuning


def execute(layer: Layer, batch: Tokens, plan: Plan, out: Attended | None = None) -> Attended:
    """Run a batch that is not empty, under any plan."""
    x, out = batch.x, out or new_output(layer, batch.x)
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
    mutates = ("window", "compressor", "indexer")
    # Results are rounded to FP8, where the least difference tips some values by a tenth.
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
        return pipeline.launches(layer, batch, new_output(layer, x), scratch, plan, device)

    def run(self, weights: Layer, batch: Tokens, plan: Plan, out: Any = None) -> Attended:
        return execute(weights, batch, plan, out)

    def reference(self, weights: Layer, batch: Tokens, plan: Plan | None = None) -> Attended:
        """Return the result in plain torch. Rows with one slot are one token, computed once."""
        slots, rows = batch.window_slot.unique(return_inverse=True)
        distinct = torch.empty_like(slots).scatter_(0, rows, torch.arange(len(rows)).to(rows))
        found = reference_attention(weights, for_each(batch, lambda field: field[distinct]))
        out = new_output(weights, batch.x)
        for whole, part in zip(out, found, strict=True):
            if whole is not None and part is not None:
                whole.copy_(part[rows])
        return out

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
        for slots in (batch.window_slot, *itertools.chain(*batch.slots)):
            slots[-1] = -1
        return batch

    def copy(self, weights: Layer) -> Layer:
        """Copy the large weights. The copies share their caches."""

        def matrix(given: Matrix) -> Matrix:
            return given._replace(values=given.values.clone())

        indexer = weights.indexer and weights.indexer._replace(query=matrix(weights.indexer.query))
        layer = weights._replace(
            qkv=matrix(weights.qkv), query=matrix(weights.query), indexer=indexer
        )
        compressors = [each._replace(weight=each.weight.clone()) for each in layer.compressors]
        return layer.with_compressors(compressors)

    def work(self, batch: Tokens) -> Work:
        """Count the projections, and the keys that attention reads."""
        spec, tokens = self.spec, len(batch.x)
        keys = tokens * (spec.window + min(self.requests.end // spec.ratio, spec.most_compressed))
        weights = sum(tensor.numel() for tensor in _large_weights(self.pattern))
        moved = batch.x.nbytes + keys * self.pattern.window.shape[2] + tokens * spec.heads * HEAD
        return Work(self.weight_bytes, moved, 2 * tokens * weights + 4 * keys * spec.heads * HEAD)

    def outcome(self, call: Callable[[], Attended], weights: Layer, batch: Tokens) -> list[Tensor]:
        """Make a call, and put the caches back as they were.

        Returns its output in float32, how often each token picked each slot, and by how much the
        call changed each row of each cache.
        """
        caches = weights.caches
        before = [cache.clone() for cache in caches]
        values, scales, picks = call()
        changes = [_rows(new) - _rows(old) for new, old in zip(caches, before, strict=True)]
        for cache, old in zip(caches, before, strict=True):
            cache.copy_(old)
        output = values.float().unflatten(2, (-1, BLOCK)) * scale_values(scales)[..., None]
        picked = output.new_zeros(len(output), 1 + (0 if picks is None else len(changes[2])))
        if picks is not None:
            slots = (picks.long() + 1).clamp(0, picked.shape[1] - 1)
            picked.scatter_add_(1, slots, torch.ones_like(slots, dtype=picked.dtype))
        return [output.flatten(1), picked, *changes]

    def error(
        self, actual: Sequence[Tensor], expected: Sequence[Tensor], by_row: bool = True
    ) -> float:
        """Return the worst row's error. A token with other picks is judged by their share.

        Rounding swaps a few keys at the edge of the top-k, and made-up keys have nothing in common.
        """
        (output, picked, *changes), (wanted, picks, *others) = actual, expected
        swapped = (picked - picks).abs().sum(dim=1) / (2 * self.spec.top_k)
        output = output.where((swapped[:, None] == 0) | output.isnan(), wanted)
        # The columns that RoPE turns are judged apart too, as they are only an eighth of a row.
        turned, due = (t.unflatten(1, (-1, HEAD))[..., -ROPE:].flatten(1) for t in (output, wanted))
        pairs = zip([output, turned, *changes], [wanted, due, *others], strict=True)
        return max(swapped.max().item(), *itertools.starmap(worst_row_error, pairs))

    def _inputs(self, tokens: int, generator: torch.Generator) -> Tensor:
        size, device = (tokens, self.spec.hidden), generator.device
        return torch.randn(size, generator=generator, device=device, dtype=torch.bfloat16)


def _large_weights(layer: Layer) -> list[Tensor]:
    index = [layer.indexer.query.values, layer.indexer.head_weights] if layer.indexer else []
    return [layer.qkv.values, layer.query.values, *index, *(c.weight for c in layer.compressors)]


def _rows(cache: Tensor) -> Tensor:
    return cache.flatten(0, 1) if cache.is_floating_point() else read_keys(cache)
