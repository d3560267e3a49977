"""The indexer's choice among logits that are exact, so that it has one right answer."""

import pytest
import torch

from sm12x_plugin.ops.attention import pipeline
from sm12x_plugin.ops.attention.caches import _parts
from sm12x_plugin.ops.attention.op import AttentionOp
from sm12x_plugin.ops.attention.pipeline import launches, scratch_for
from sm12x_plugin.ops.attention.synthetic import Requests
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.dtypes import FP8
from tests.conftest import ON_GPU
from tests.layers import DEVICE
from tests.support.attention import small

TOP_K, BLOCKS = (512, 2048) if ON_GPU else (8, 16)
# Up to the most that one, two and three rounds take, and just past those.
COUNTS = [TOP_K + 1, *(8**rounds * TOP_K + past for rounds in (1, 2, 3) for past in (0, 1))]


def ranked(logits, kind, candidates=None):
    """The batch that the indexer's kernels leave, when each key's logit is its scale."""
    blocks, count = BLOCKS * (kind != "v4-4"), len(logits)
    spec = small(kind, top_k=TOP_K, context=4096 * TOP_K, heads=1, candidates=blocks)
    op, card, requests = AttentionOp.of(spec), device_of(DEVICE), Requests(spec, [3])
    op.requests, generator = requests, torch.Generator(DEVICE).manual_seed(0)
    layer, plan = op.weights(generator), op.schedule(card)[count % 2][1]
    batch = op.batch(1, True, generator)
    batch.positions.fill_(spec.ratio * count - 1)
    if candidates is not None:
        batch.candidates.copy_(candidates)

    table = torch.arange(-(-count // 64), dtype=torch.int32, device=DEVICE)[None]
    keys = torch.zeros(table.shape[1], 64, 132, dtype=torch.uint8, device=DEVICE)
    values, scales = _parts(keys)
    values[..., 0] = torch.ones((), dtype=FP8).view(torch.uint8)
    padded = torch.nn.functional.pad(logits.to(DEVICE), (0, -count % 64), value=torch.inf)
    scales.copy_(padded.view(torch.uint8).view(scales.shape))
    layer = layer._replace(caches=layer.caches._replace(index_keys=keys))
    layer = layer._replace(tables=layer.tables._replace(index_keys=table))

    scratch = scratch_for(layer, batch.x, plan, card)
    scratch.index_queries.fill_(1)
    scratch.gains.fill_(1 / spec.index_heads)
    for launch in launches(layer, batch, batch.x, scratch, plan, card)[2:-4]:
        launch.arguments["launch_pdl"] = False
        launch.run()
    return batch


def picked(logits):
    return ranked(logits, "v4-4").picks[0].tolist()


def expected(logits, count=TOP_K):
    keys = (~logits.isnan()).nonzero()[:, 0]
    best = keys[logits[keys].argsort(descending=True, stable=True)[:count]].sort().values.tolist()
    return best + [-1] * (count - len(best))


@pytest.mark.parametrize("count", COUNTS)
def test_it_picks_the_largest_at_any_length(count):
    logits = torch.randn(count, generator=torch.Generator().manual_seed(count))
    logits[-1] = 9
    assert picked(logits) == expected(logits)


@pytest.mark.parametrize("count", COUNTS[:-1:2])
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


@pytest.mark.parametrize(
    "count", [3, *(n * BLOCKS + past for n in (8, 16, 256) for past in (0, 1))]
)
@pytest.mark.parametrize("most_ranks", [2 * BLOCKS, 8 * BLOCKS][: 1 if ON_GPU else 2])
def test_candidates_are_the_blocks_with_the_best_keys_and_the_latest(
    count, most_ranks, monkeypatch
):
    monkeypatch.setattr(pipeline, "_MOST_RANKS", most_ranks)
    logits = torch.randn(count, generator=torch.Generator().manual_seed(count))
    logits[-8:] = -9
    batch = ranked(logits, "v41-1")
    best = torch.stack([block.max() for block in logits.split(8)])
    best[-1] = torch.inf
    assert batch.candidates[0].tolist() == expected(best, BLOCKS)
    assert batch.picks[0].tolist() == expected(logits)


@pytest.mark.parametrize("count", [8 * BLOCKS, 32 * BLOCKS - 3])
def test_a_later_indexer_picks_among_the_candidates_in_any_order(count):
    generator = torch.Generator().manual_seed(count)
    logits, blocks = torch.randn(count, generator=generator), -(-count // 8)
    listed = blocks - 1 - torch.randperm(BLOCKS, generator=generator) * (blocks // BLOCKS)
    logits[-1] = 9
    if blocks > BLOCKS:
        listed[listed.argmin()] = -1
    picks = ranked(logits, "v41-shared-keys", listed).picks[0].sort().values.tolist()
    is_listed = torch.isin(torch.arange(count) // 8, listed)
    assert picks == expected(logits.where(is_listed, torch.nan))
