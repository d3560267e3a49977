"""The indexer's choice among logits that are exact, so that it has one right answer."""

import pytest
import torch

from sm12x_plugin.ops.attention.args import new_output
from sm12x_plugin.ops.attention.caches import _parts
from sm12x_plugin.ops.attention.op import AttentionOp
from sm12x_plugin.ops.attention.pipeline import launches, scratch_for
from sm12x_plugin.ops.attention.synthetic import Requests
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.dtypes import FP8
from tests.conftest import ON_GPU
from tests.layers import DEVICE
from tests.support.attention import small

TOP_K = 512 if ON_GPU else 8
# Up to the most that one, two and three rounds take, and just past those.
COUNTS = [TOP_K + 1, 8 * TOP_K, 8 * TOP_K + 1, 64 * TOP_K, 64 * TOP_K + 1, 512 * TOP_K]


def picked(logits):
    """The positions that the kernels pick, when each key's logit is its scale."""
    spec, count = small(4, top_k=TOP_K, context=2048 * TOP_K, heads=1), len(logits)
    op, card, requests = AttentionOp.of(spec), device_of(DEVICE), Requests(spec, [3])
    op.requests, generator = requests, torch.Generator(DEVICE).manual_seed(0)
    layer, plan = op.weights(generator), op.schedule(card)[count % 2][1]
    batch = op.batch(1, True, generator)
    batch.positions.fill_(4 * count - 1)

    table = torch.arange(-(-count // 64), dtype=torch.int32, device=DEVICE)[None]
    keys = torch.zeros(table.shape[1], 64, 132, dtype=torch.uint8, device=DEVICE)
    values, scales = _parts(keys)
    values[..., 0] = torch.ones((), dtype=FP8).view(torch.uint8)
    padded = torch.nn.functional.pad(logits.to(DEVICE), (0, -count % 64), value=torch.inf)
    scales.copy_(padded.view(torch.uint8).view(scales.shape))
    main, index = (each._replace(key_table=table) for each in layer.compressors)
    layer = layer.with_compressors([main, index._replace(keys=keys)])

    out, scratch = new_output(layer, batch.x), scratch_for(layer, batch.x, plan, card)
    scratch.index_queries.fill_(1)
    scratch.gains.fill_(1 / spec.index_heads)
    for launch in launches(layer, batch, out, scratch, plan, card)[2:4]:
        launch.arguments["launch_pdl"] = False
        launch.run()
    return out.picks[0].tolist()


def expected(logits):
    keys = (~logits.isnan()).nonzero()[:, 0]
    best = keys[logits[keys].argsort(descending=True, stable=True)[:TOP_K]].sort().values.tolist()
    return best + [-1] * (TOP_K - len(best))


@pytest.mark.parametrize("count", COUNTS)
def test_it_picks_the_largest_at_any_length(count):
    logits = torch.randn(count, generator=torch.Generator().manual_seed(count))
    logits[-1] = 9
    assert picked(logits) == expected(logits)


@pytest.mark.parametrize("count", COUNTS[::2])
@pytest.mark.parametrize("kinds", [1, 3, 200])
def test_ties_go_to_the_earlier_key(count, kinds):
    logits = -torch.randint(kinds, (count,), generator=torch.Generator().manual_seed(0)).float()
    logits[1::2] += 0.0  # The others' zeros are negative.
    assert picked(logits) == expected(logits)


@pytest.mark.parametrize("count", COUNTS[1::2])
@pytest.mark.parametrize("numbers", [0, 3, 3 * TOP_K])
def test_nan_is_never_picked(count, numbers):
    generator, logits = torch.Generator().manual_seed(0), torch.full((count,), torch.nan)
    logits[::2] *= -1
    values = torch.randn(numbers, generator=generator)
    values[:2] = torch.tensor([torch.inf, -torch.inf])[:numbers]
    logits[torch.randperm(count, generator=generator)[:numbers]] = values
    assert picked(logits) == expected(logits)
