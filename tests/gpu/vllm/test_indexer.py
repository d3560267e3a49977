"""The indexer's split on two ranks, beside the whole indexer, at every call of a running engine."""

import pytest

from tests.gpu import v4
from tests.gpu.vllm import few_layers
from tests.support.gathers import compare_splits, make_small_prompts_pay


def serve(folder, name, variables):
    calls = []

    def watch():
        make_small_prompts_pay(setattr)
        compare_splits(setattr, calls)

    llm = few_layers.start(folder, name, "dspark", variables, watch)
    from vllm import SamplingParams

    # The first is long enough to drop keys. The second run's begins with a prefix hit.
    sampling = SamplingParams(max_tokens=8, ignore_eos=True, detokenize=False, seed=0)
    for lengths in ([6125, 1010, 240, 3], [7500]):
        llm.generate([{"prompt_token_ids": t} for t in v4.texts(lengths)], sampling, use_tqdm=False)
    return calls


@pytest.mark.parametrize("name", ["v4-flash", "v4.1-flash"])
def test_two_ranks_pick_the_keys_that_one_does(name, tmp_path):
    few_layers.write_model(tmp_path, name, "dspark", 2)
    for calls in few_layers.on_ranks(2, serve, tmp_path, name):
        assert any(call.drops_keys for call in calls)
        # A tie for a row's last place may go either way.
        assert max(call.most_swapped for call in calls) <= 1
