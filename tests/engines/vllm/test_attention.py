"""V4's and V4.1's attention beside sm_120's own class of layer, on vLLM's own metadata."""

import pytest

from sm12x_plugin.engines.vllm.hooks import ATTENTION
from sm12x_plugin.ops.attention.op import AttentionOp
from tests.engines.vllm.conftest import on_card
from tests.support.attention import FAULTS, KINDS, SLIGHT, small
from tests.support.tiers import tiered

pytestmark = [
    pytest.mark.newest,
    pytest.mark.skipif(not ATTENTION.hooks[0].still_needed(), reason="this vLLM is too old for it"),
]
TAKEN = "runs on the plugin's kernels at 1 to 32 tokens"


# The interpreter takes about 20 s for each comparison, so only these are made by default.
USUAL = "v4-4", "v41-2", "the latest key is left out"
PLANTED = sorted(FAULTS.keys() - {SLIGHT})


def _observe(cases):
    from tests.engines.vllm.attention_on_cpu import observe

    faults = [case for case in cases if case in FAULTS]
    return observe({FAULTS[case][0] if case in FAULTS else case for case in cases}, faults)


@pytest.fixture(scope="module")
def seen(request):
    """What the tests that are to run ask about, from one process, which takes a while to start."""
    items = (item for item in request.session.items if item.module is request.module)
    given = [getattr(item, "callspec", None) for item in items]
    cases = {each.params.get(name) for each in given if each for name in ("kind", "fault")}
    # With no device visible, vLLM leaves its Triton kernels on, and the interpreter runs them.
    return on_card("12.0", _observe, {*USUAL, *cases} - {None}, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("kind", tiered(KINDS, always=USUAL))
def test_decode_with_drafts_gives_vllms_output_and_leaves_its_caches(seen, kind):
    found = seen[kind]
    assert found["kind"] == small(kind)
    assert found["class"] == "DeepseekV4FlashInferSM120Attention"
    assert TAKEN in found["log"] and found["ran ours"]
    ours, vllms = found["errors, ours and vLLM's"]
    assert 0 < ours <= vllms < AttentionOp.agreement / 2
    assert 0 < found["error in all that they write"] < AttentionOp.agreement
    assert found["the check left the caches"]


@pytest.mark.parametrize(
    "batch",
    [
        "with a prefill",
        "in a piecewise graph",
        "padded",
        "large",
        "not in SM12X_OPS",
        "longer than a ring",
    ],
)
def test_other_batches_stay_with_vllm(seen, batch):
    assert seen[batch] == "vLLM's"


@pytest.mark.parametrize("fault", tiered(PLANTED, always=USUAL))
def test_the_comparison_with_vllm_catches_a_fault_that_the_self_check_missed(seen, fault):
    assert "results differ" in seen[fault]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("LoRA", "does not support LoRA"),
        ("MXFP4 keys", "keys in MXFP4"),
        ("another cache", "the window cache"),
        ("a builder that fails", "built no metadata"),
    ],
)
def test_a_layer_that_the_op_cannot_take_is_declined(seen, change, reason):
    assert reason in seen[change] and TAKEN not in seen[change]


def _compiled_ahead():
    from tests.engines.vllm.attention_on_cpu import compiled_ahead

    return compiled_ahead()


@pytest.mark.exhaustive
def test_a_first_start_compiles_ahead_the_kernels_that_its_layers_need():
    differences = on_card("12.0", _compiled_ahead, CUDA_VISIBLE_DEVICES="")
    # The grouped output projection is known as such only at its first call.
    found = {key: odd for key, odd in differences.items() if "groups" not in key}
    assert len(found) >= 3 and not any(found.values()), found


def test_a_later_start_prefetches_what_the_race_chose(seen):
    assert "/prefetch-16" in seen["with a stored budget"]
