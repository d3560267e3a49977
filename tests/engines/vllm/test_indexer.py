"""The indexer's rows split over 2, 4 and 8 processes, beside one process that scores them all."""

import pytest

from tests.engines.vllm.conftest import on_card

_SHAPES = "one prompt", "a later chunk", "ragged, with prefix hits", "beside decodes"
SPLIT = [
    *(("V4", batch, ranks) for batch in _SHAPES for ranks in (2, 4, 8)),
    *(("V3.2", batch, 2) for batch in _SHAPES[2:]),
    ("V4.1", "beside decodes", 2),
]
SHORT = "V4", "too short", 2


def _observe():
    from tests.engines.vllm.indexer_on_cpu import observe

    return observe([*SPLIT, SHORT])


@pytest.mark.newest
def test_every_rank_ends_with_stocks_picks_and_scores_only_its_share():
    # With no device visible, vLLM leaves its Triton kernels on, and the interpreter runs them.
    seen = on_card("12.0", _observe, CUDA_VISIBLE_DEVICES="")
    for case in SPLIT:
        (picks, keys), ranks = seen[case]
        assert len({tuple(row) for row in picks[0]}) > 30, case
        assert all(own == picks for own, _ in ranks), case
        shares = [own for _, own in ranks]
        assert sum(shares) == keys and max(shares) < 1.1 * keys / len(ranks), case
    stock, ranks = seen[SHORT]
    assert stock[1] > 0 and ranks == [stock] * 2
    assert seen["traces whole"]
