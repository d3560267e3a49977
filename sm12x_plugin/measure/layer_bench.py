"""One layer's op and weights on the card, and inputs that find them in memory and not in L2."""

import functools
import itertools
import operator
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.linear.op import LinearOp
from sm12x_plugin.measure import card
from sm12x_plugin.mhc.op import MhcOp
from sm12x_plugin.moe.op import MoeOp
from sm12x_plugin.runtime.launch import ceil_div
from sm12x_plugin.runtime.op import Op, Work
from sm12x_plugin.verify.selfcheck import worst_row_error

_OPS: dict[str, Callable[..., Op]] = {"moe": MoeOp.of, "linear": LinearOp.of, "mhc": MhcOp.of}


@functools.cache
def op_for(layer: LayerSpec, *dtypes: torch.dtype) -> Op:
    """`dtypes` are those of the activations and of the scales."""
    return _OPS[layer.op](layer, *dtypes)


# A kernel, as a function of a batch for each copy of the weights.
Kernel = Sequence[Callable[[Any], torch.Tensor]]

_MOST_CALLS = 256
# A row's relative error. Keeping 16-bit activations gives up to 0.09 and requantizing the weights
# up to 0.15. A misread scale or layout gives about 1.
ERROR_LIMIT = 0.2
# Four-bit activations give about 0.17, and two kernels may round them differently.
_FP4_ERROR_LIMIT = 0.4


class LayerBench:
    def __init__(
        self,
        op: Op,
        device: torch.device,
        weights: Any = None,
        cold: bool = True,
        spread: float = 1,
    ) -> None:
        """Without weights, it makes some up. `spread` is the inputs' standard deviation."""
        self.op, self.device, self._spread = op, device, spread
        self.error_limit = _FP4_ERROR_LIMIT if op.spec.format.global_scale else ERROR_LIMIT
        # This much is read between two reads of a weight.
        self._cold_bytes = 2 * card.describe(device).l2_bytes if cold else 1
        generator = torch.Generator(device).manual_seed(0)
        count = min(_MOST_CALLS, ceil_div(self._cold_bytes, op.weight_bytes))
        if weights is None:
            self.copies = [op.weights(generator) for _ in range(count)]
        else:
            self.copies = [weights, *(op.copy(weights) for _ in range(count - 1))]
        self._batches: dict[tuple[int, str], list[Any]] = {}
        self._expected: dict[tuple[int, str], torch.Tensor] = {}

    def batches(self, tokens: int, routing: str) -> list[Any]:
        """The same for every kernel."""
        if (tokens, routing) not in self._batches:
            generator = torch.Generator(self.device).manual_seed(tokens)
            source = self.op.batches(tokens, routing, generator)
            if self._spread != 1:
                scaled = functools.cache(lambda x: x * self._spread)  # The batches share one.
                source = (batch._replace(x=scaled(batch.x)) for batch in source)
            batches: list[Any] = []
            # Enough short calls that the graph's own launch is lost among them.
            fewest, read = 32 if tokens <= 16 else 4, 0.0
            while len(batches) < fewest or (read < self._cold_bytes and len(batches) < _MOST_CALLS):
                batches.append(next(source))
                read += self.op.work(batches[-1]).weight_bytes
            self._batches[tokens, routing] = batches
        return self._batches[tokens, routing]

    def ours(self, plan: Any) -> Kernel:
        def on(weights: Any) -> Callable[[Any], torch.Tensor]:
            return lambda batch: self.op.run(weights, batch, plan)

        return [on(weights) for weights in self.copies]

    def error(self, kernel: Kernel, tokens: int, routing: str) -> float:
        batch = self.batches(tokens, routing)[0]
        if (tokens, routing) not in self._expected:
            self._expected[tokens, routing] = self.op.reference(self.copies[0], batch)
        expected = self._expected[tokens, routing]
        return worst_row_error(kernel[0](batch).reshape(expected.shape), expected)

    def forget_batches(self) -> None:
        self._batches.clear()

    def calls(self, kernel: Kernel, tokens: int, routing: str) -> list[card.Call]:
        """For a graph. The first copy of the weights has run, or is about to."""
        pairs = zip(itertools.cycle(kernel), self.batches(tokens, routing), strict=False)
        calls: list[card.Call] = [functools.partial(run, batch) for run, batch in pairs]
        # An engine's layer may set itself up at its first call, which a graph cannot hold.
        for call in calls[1 : len(kernel)]:
            call()
        return calls

    def microseconds(self, kernel: Kernel, tokens: int, routing: str, rest: float = 0) -> float:
        return card.microseconds(operator.call, self.calls(kernel, tokens, routing), rest)

    def work(self, tokens: int, routing: str) -> Work:
        each = [self.op.work(batch) for batch in self.batches(tokens, routing)]
        return Work(*map(statistics.fmean, zip(*each, strict=True)))


_current: dict[LayerSpec, LayerBench] = {}


def bench_for(layer: LayerSpec) -> LayerBench:
    """Kept between a worker's calls. The card may have room for only one."""
    if layer not in _current:
        _current.clear()
        _current[layer] = LayerBench(op_for(layer), card.torch_device())
    return _current[layer]
