"""The attention op against its reference: in its output, its picks and all of its caches."""

import pytest
import torch

from sm12x_plugin.autotune.selfcheck import Probe
from sm12x_plugin.checkpoint.model import describe
from sm12x_plugin.ops.attention.args import validate
from sm12x_plugin.ops.attention.op import AttentionOp
from sm12x_plugin.ops.attention.spec import RATIOS, AttentionSpec
from sm12x_plugin.runtime.arguments import UnsupportedError
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.schedules import plan_at, plans_in
from tests.conftest import ON_GPU
from tests.layers import DEVICE
from tests.support.attention import FAULTS, planted, small
from tests.support.real_sizes import CONFIGS
from tests.support.tiers import tiered

LAYERS = {
    **{f"ratio-{ratio}": small(ratio) for ratio in RATIOS},
    "lanes": small(4, hidden=512, rank=512, heads=2, index_heads=16),
    "odd-sizes": small(128, hidden=384, rank=384, heads=18, groups=3, window=70),
    "short": small(4, context=8),
}
if ON_GPU:
    LAYERS |= {f"v4-flash-{ratio}": AttentionSpec(4096, 1024, 32, 4, ratio) for ratio in RATIOS}
    LAYERS["v4-pro"] = AttentionSpec(7168, 1536, 16, 2, 4, top_k=1024)


def case(spec, **options):
    op, generator = AttentionOp.of(spec, **options), torch.Generator(DEVICE).manual_seed(0)
    plan, layer = op.schedule(device_of(DEVICE))[0][1], op.exact_weights(generator)
    return op, layer, op.exact_batch(layer, plan, generator), plan


def outcomes(op, layer, batch, plan):
    calls = lambda: op.run(layer, batch, plan), lambda: op.reference(layer, batch)
    return [op.outcome(call, layer, batch) for call in calls]


@pytest.mark.parametrize("name", tiered(LAYERS, always=LAYERS.keys() - {"odd-sizes", "short"}))
def test_every_plan_matches_the_reference(name):
    op = AttentionOp.of(LAYERS[name])
    probe = Probe(op, DEVICE, op.spec.max_tokens if ON_GPU else 3)
    for plan in plans_in(op.schedule(probe.card)):
        assert (result := probe.check(plan)).passed, result


def test_so_do_float_scales():
    op, *call = case(small(4), scale_dtype=torch.float32)
    assert op.error(*outcomes(op, *call)) <= op.tolerance


@pytest.mark.parametrize("ratio", RATIOS)
def test_drafts_attend_to_the_keys_that_their_own_batch_writes(ratio):
    op, generator = AttentionOp.of(small(ratio)), torch.Generator(DEVICE).manual_seed(0)
    layer, batch = op.weights(generator), op.batch(12, True, generator)
    assert batch.requests.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    plan = plan_at(op.schedule(device_of(DEVICE)), 12)
    assert op.error(*outcomes(op, layer, batch, plan)) <= op.tolerance


@pytest.mark.parametrize("ratio", RATIOS)
def test_padding_gives_zeros_and_writes_nothing(ratio):
    op, layer, batch, plan = case(small(ratio))
    batch.x.fill_(torch.nan)
    for slots in (batch.window_slot, *(each for pair in batch.slots for each in pair)):
        slots.fill_(-1)
    output, _, *changes = op.outcome(lambda: op.run(layer, batch, plan), layer, batch)
    assert not any(each.any() for each in (output, *changes))


def test_a_token_without_keys_or_a_sink_gives_zeros():
    op, layer, batch, plan = case(small(1))
    batch.window.fill_(-1)
    layer.sink.fill_(-torch.inf)
    assert not op.run(layer, batch, plan).values.float().any()


def test_a_small_query_keeps_its_norms_epsilon():
    op, layer, batch, plan = case(small(1, eps=1.0))
    batch.x.div_(4)
    assert op.error(*outcomes(op, layer, batch, plan)) <= op.tolerance


@pytest.mark.skipif(not ON_GPU, reason="the caches take 5 GB")
def test_pages_may_lie_past_32_bit_offsets():
    op, layer, batch, plan = case(small(4))
    expected = op.outcome(lambda: op.run(layer, batch, plan), layer, batch)
    memory, offset = torch.zeros(5 * 2**30, dtype=torch.uint8, device=DEVICE), 0

    def spread(cache):
        nonlocal offset
        stride = len(memory) // len(layer.window) // 64 * 64 // cache.itemsize
        view = (
            memory[offset:].view(cache.dtype).as_strided(cache.shape, (stride, *cache.stride()[1:]))
        )
        offset += 2**16
        return view.copy_(cache)

    parts = [c._replace(states=spread(c.states), keys=spread(c.keys)) for c in layer.compressors]
    layer = layer.with_compressors(parts)._replace(window=spread(layer.window))
    assert op.error(op.outcome(lambda: op.run(layer, batch, plan), layer, batch), expected) == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_check_catches_a_fault_in_each_kernel(fault):
    op = AttentionOp.of(small(4, heads=2))
    with planted(fault):
        result = Probe(op, DEVICE).check(op.schedule(device_of(DEVICE))[0][1])
    assert result.failure is None and not result.passed


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (dict(ratio=2), "compression ratio of 2"),
        (dict(hidden=192), "hidden size is 192"),
        (dict(index_heads=8), "8 heads"),
        (dict(top_k=1152), "picks 1152 keys"),
        (dict(context=2**15 + 1), "over top-k's limit of 32768"),
    ],
)
def test_a_layer_past_a_limit_is_declined(changes, reason):
    assert reason in small(**{"ratio": 4} | changes).why_unsupported()


def test_tensors_that_the_kernels_would_misread_are_declined():
    _, layer, batch, _ = case(small(128))
    validate(layer, batch)
    for call, reason in (
        ((layer._replace(window=layer.window[:, :, :528]), batch), "window's cache"),
        ((layer._replace(rotations=layer.rotations.bfloat16()), batch), "RoPE's table"),
        ((layer, batch._replace(positions=batch.positions.int())), "positions"),
        ((layer, batch._replace(compressed_count=None)), "count of keys"),
    ):
        with pytest.raises(UnsupportedError, match=reason):
            validate(*call)


def test_a_config_has_the_same_layers_as_published_and_as_transformers_saves_it():
    published = CONFIGS["v4-flash"]
    saved = published | dict(
        compress_ratios=None,
        layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed"],
        compress_rates={"compressed_sparse_attention": 4, "heavily_compressed": 128},
    )
    for config in (published, saved):
        found = [spec for spec, _ in AttentionSpec.from_model(describe(config), 2)]
        assert found == [AttentionSpec(4096, 1024, 32, 4, ratio) for ratio in RATIOS]
