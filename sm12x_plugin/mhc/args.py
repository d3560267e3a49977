"""A call's arguments. The residual is four streams, which each sublayer reads and writes mixed."""

from typing import Any, NamedTuple

import torch

from sm12x_plugin.core.layers import MHC_STREAMS, MhcSpec
from sm12x_plugin.runtime.arguments import expect, expect_contiguous

# A token's weights for the next sublayer's input and output, and between streams.
LOGITS = MHC_STREAMS * (2 + MHC_STREAMS)


class Constants(NamedTuple):
    rms_eps: float = 1e-6
    pre_eps: float = 1e-6
    sinkhorn_eps: float = 1e-6
    post_gain: float = 2.0
    iterations: int = 20
    norm_eps: float = 1e-6


class MhcWeights(NamedTuple):
    # [LOGITS, streams * H], with a scale for each of the three kinds of logit and a bias for each.
    projection: torch.Tensor
    scale: torch.Tensor
    bias: torch.Tensor
    # Of the RMS norm before the next sublayer.
    norm: torch.Tensor
    constants: Constants


class Streams(NamedTuple):
    """Both a batch, where x is a sublayer's output, and a result, where it is the next's input."""

    x: torch.Tensor
    # [T, streams, H]
    residual: torch.Tensor
    # What each stream gets of the sublayer's output, and of each stream: [T, from, to].
    post: torch.Tensor
    comb: torch.Tensor
    # V4.1 mixes a sublayer's input by the weights that were computed one sublayer earlier.
    pre: Any = None

    @property
    def spec(self) -> MhcSpec:
        return MhcSpec(self.x.shape[1], self.pre is not None)


Layouts = dict[str, tuple[torch.dtype, tuple[int, ...]]]


def weight_layouts(spec: MhcSpec) -> Layouts:
    return dict(
        projection=(torch.float32, (LOGITS, MHC_STREAMS * spec.hidden)),
        scale=(torch.float32, (3,)),
        bias=(torch.float32, (LOGITS,)),
        norm=(torch.bfloat16, (spec.hidden,)),
    )


def batch_layouts(spec: MhcSpec, tokens: int) -> Layouts:
    streams = tokens, MHC_STREAMS
    return dict(
        x=(torch.bfloat16, (tokens, spec.hidden)),
        residual=(torch.bfloat16, (*streams, spec.hidden)),
        post=(torch.float32, (*streams, 1)),
        comb=(torch.float32, (*streams, MHC_STREAMS)),
        **(dict(pre=(torch.float32, streams)) if spec.delayed else {}),
    )


def validate(weights: MhcWeights, batch: Streams) -> None:
    expect("x", batch.x, (torch.bfloat16,), None, ("T", "H"))
    tensors = weights._asdict() | batch._asdict()
    layouts = weight_layouts(batch.spec) | batch_layouts(batch.spec, len(batch.x))
    for name, (dtype, shape) in layouts.items():
        expect(name, tensors[name], (dtype,), batch.x.device, shape)
        expect_contiguous(name, tensors[name])
