"""Holds a layer's weights on the card, with inputs that find them in memory and not in L2."""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sm12x_plugin.autotune import card
from sm12x_plugin.core.spec import MODEL_ROUTING, Plan, Spec
from sm12x_plugin.ops.base import Op, Rows, Work, op_for
from sm12x_plugin.runtime.launch import ceil_div

# A kernel, as one function of a batch for each copy of the weights.
Kernel = Sequence[Callable[[Rows], Rows]]
_MOST_CALLS = 256


class LayerBench:
    """Copies of one layer's weights, and batches that are the same for every kernel."""

    def __init__(
        self,
        op: Op,
        device: torch.device,
        weights: Any = None,
        cold: bool = True,
        spread: float = 1,
    ) -> None:
        """Make up weights unless they are given. `spread` is the inputs' standard deviation."""
        self.op, self.device, self._spread = op, device, spread
        # This much is read between two reads of a weight.
        self._cold_bytes = 2 * card.describe(device).l2_bytes if cold else 1
        generator = torch.Generator(device).manual_seed(0)
        count = min(_MOST_CALLS, ceil_div(self._cold_bytes, max(1, op.weight_bytes)))
        if weights is None:
            self.copies = [op.weights(generator) for _ in range(count)]
        else:  # A server's own tensors are only ever read.
            own = [] if op.mutates else [weights]
            self.copies = [*own, *(op.copy(weights) for _ in range(count - len(own)))]
        self._batches: dict[tuple[int, str], list[Rows]] = {}
        self._expected: dict[tuple[int, str], list[torch.Tensor]] = {}

    @functools.cached_property
    def clock(self) -> card.Clock:
        return card.Clock(self.device)

    def batches(self, tokens: int, routing: str) -> list[Rows]:
        """Return enough batches to leave the weights cold, and to hide a graph's own launch."""
        if (tokens, routing) not in self._batches:
            generator = torch.Generator(self.device).manual_seed(tokens)
            source = self.op.batches(tokens, routing, generator)
            if self._spread != 1:
                scaled = functools.cache(lambda x: x * self._spread)  # The batches share one.
                source = (batch._replace(x=scaled(batch.x)) for batch in source)
            batches: list[Rows] = []
            fewest, read = 32 if tokens <= 16 else 4, 0.0
            while len(batches) < fewest or (read < self._cold_bytes and len(batches) < _MOST_CALLS):
                batches.append(next(source))
                read += self.op.work(batches[-1]).weight_bytes
            self._batches[tokens, routing] = batches
        return self._batches[tokens, routing]

    def forget_batches(self) -> None:
        self._batches.clear()

    def kernel_of(self, run: Callable[[Any, Rows], Rows]) -> Kernel:
        """Turn a function of the weights and a batch into a kernel on this bench's copies."""
        return [functools.partial(run, weights) for weights in self.copies]

    def ours(self, plan: Plan) -> Kernel:
        return self.kernel_of(lambda weights, batch: self.op.run(weights, batch, plan))

    def outcome(
        self, kernel: Kernel, tokens: int, routing: str = MODEL_ROUTING
    ) -> list[torch.Tensor]:
        """Run a kernel on the first batch of a size, and return all that it wrote."""
        batch = self.batches(tokens, routing)[0]
        return self.op.outcome(functools.partial(kernel[0], batch), self.copies[0], batch)

    def error(self, kernel: Kernel, tokens: int, routing: str = MODEL_ROUTING) -> float:
        """Return a kernel's error against the op's reference, in its worst row."""
        # An op that writes to its inputs has changed them since.
        if (tokens, routing) not in self._expected or self.op.mutates:
            reference = self.kernel_of(self.op.reference)
            self._expected[tokens, routing] = self.outcome(reference, tokens, routing)
        return self.op.error(self.outcome(kernel, tokens, routing), self._expected[tokens, routing])

    def calls(self, kernel: Kernel, tokens: int, routing: str) -> list[card.Call]:
        """Return the calls for one graph, which go round the copies of the weights."""
        pairs = zip(itertools.cycle(kernel), self.batches(tokens, routing), strict=False)
        calls: list[card.Call] = [functools.partial(run, batch) for run, batch in pairs]
        # An engine's layer may set itself up at its first call. The clock makes the first copy's.
        for call in calls[1 : len(kernel)]:
            call()
        return calls

    def work(self, tokens: int, routing: str) -> Work:
        """Return the mean work of a call."""
        each = [self.op.work(batch) for batch in self.batches(tokens, routing)]
        return Work(*map(statistics.fmean, zip(*each, strict=True)))


_current: dict[Spec, LayerBench] = {}


def bench_for(spec: Spec) -> LayerBench:
    """Return a made-up layer, which is kept until a worker is asked about another."""
    if spec not in _current:
        _current.clear()
        _current[spec] = LayerBench(op_for(spec), card.torch_device())
    return _current[spec]
