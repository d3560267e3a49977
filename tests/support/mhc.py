"""Calls of the hyper-connections op."""

import torch

from sm12x_plugin.ops.base import tensors_in
from sm12x_plugin.ops.mhc.op import Constants, MhcOp
from tests.layers import DEVICE

# No two alike, and each large enough to show.
CONSTANTS = Constants(0.5, 0.02, 0.01, 1.5, 5, 0.25)


def case(spec, tokens, constants=CONSTANTS):
    op, generator = MhcOp.of(spec), torch.Generator(DEVICE).manual_seed(tokens)
    weights = op.weights(generator)._replace(constants=constants)
    return weights, next(op.batches(tokens, "uniform", generator))


def in_vllms_terms(weights, batch):
    *constants, norm_eps = weights.constants
    options = dict(norm_weight=weights.norm, norm_eps=norm_eps)
    options |= {} if batch.pre is None else dict(pre_mix=batch.pre)
    return (*batch[:4], *weights[:3], *constants), options


def assert_results_match(actual, expected, mixes=1e-3):
    """A bfloat16 may round the other way, and a stream's then moves the mixes a little."""
    for ours, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        assert (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype)
        limit = mixes if wanted.dtype == torch.float32 else 2**-7
        errors = (ours.double() - wanted).flatten(1).norm(dim=1)
        assert (errors <= limit * wanted.double().flatten(1).norm(dim=1)).all()
