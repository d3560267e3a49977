"""The attention op against its reference: in its output, its picks and all of its caches."""

import dataclasses

import pytest
import torch

from sm12x_plugin.autotune.selfcheck import Probe
from sm12x_plugin.checkpoint.model import describe
from sm12x_plugin.ops.attention.args import ByCache
from sm12x_plugin.ops.attention.op import AttentionOp
from sm12x_plugin.ops.attention.spec import AttentionSpec
from sm12x_plugin.ops.attention.validate import validate
from sm12x_plugin.runtime.arguments import UnsupportedError
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.schedules import plan_at, plans_in
from tests.conftest import ON_GPU
from tests.layers import DEVICE
from tests.support.attention import FAULTS, KINDS, full_size, planted, small
from tests.support.real_sizes import CONFIGS
from tests.support.tiers import tiered

LAYERS = {
    **{kind: small(kind) for kind in KINDS},
    "lanes": small("v4-4", hidden=512, rank=512, heads=2, index_heads=16),
    "lanes-v41": small("v41-2", hidden=512, rank=512, heads=2, index_heads=16),
    "odd-sizes": small("v4-128", hidden=384, rank=384, heads=18, groups=3, window=70),
    "odd-sizes-v41": small("v41-1", hidden=384, rank=384, heads=6, groups=3, candidates=0,
                           names_candidates=False),
    "short": small("v4-4", context=8),
}  # fmt: skip
if ON_GPU:
    LAYERS |= {f"flash-{kind}": full_size(kind) for kind in KINDS}
    LAYERS["v4-pro"] = AttentionSpec(7168, 1536, 16, 2, 4, top_k=1024)
# Between them, these have every part of a layer.
MOST_KINDS = "v4-4", "v4-128", "v41-2", "v41-1"


def case(spec, **options):
    op, generator = AttentionOp.of(spec, **options), torch.Generator(DEVICE).manual_seed(0)
    plan, layer = op.schedule(device_of(DEVICE))[0][1], op.exact_weights(generator)
    return op, layer, op.exact_batch(layer, plan, generator), plan


def outcomes(op, layer, batch, plan):
    calls = lambda: op.run(layer, batch, plan), lambda: op.reference(layer, batch)
    return [op.outcome(call, layer, batch) for call in calls]


@pytest.mark.parametrize("name", tiered(LAYERS, always=[*MOST_KINDS, "lanes"]))
def test_every_plan_matches_the_reference(name):
    op = AttentionOp.of(LAYERS[name])
    probe = Probe(op, DEVICE, op.spec.max_tokens if ON_GPU else 3)
    for plan in plans_in(op.schedule(probe.card)):
        assert (result := probe.check(plan)).passed, result


@pytest.mark.parametrize("kind", ["v4-4", "v41-2"])
def test_so_do_scales_that_are_laid_out_plainly(kind):
    op, *call = case(small(kind), scale_dtype=torch.float32)
    assert op.error(*outcomes(op, *call)) <= op.tolerance


@pytest.mark.parametrize("kind", MOST_KINDS)
def test_drafts_attend_to_the_keys_that_their_own_batch_writes(kind):
    op, generator = AttentionOp.of(small(kind)), torch.Generator(DEVICE).manual_seed(0)
    layer, batch = op.weights(generator), op.batch(12, True, generator)
    assert batch.requests.tolist() == [0] * 4 + [1] * 4 + [2] * 4
    plan = plan_at(op.schedule(device_of(DEVICE)), 12)
    assert op.error(*outcomes(op, layer, batch, plan)) <= op.tolerance


@pytest.mark.parametrize("kind", MOST_KINDS)
def test_padding_gives_zeros_and_writes_nothing(kind):
    op, layer, batch, plan = case(small(kind))
    batch.x.fill_(torch.nan)
    for slots in batch.slots.present().values():
        slots.fill_(-1)
    for found in op.outcome(lambda: op.run(layer, batch, plan), layer, batch):
        assert (found == (0 if found.is_floating_point() else -1)).all()


def test_shared_picks_that_are_no_keys_are_left_out():
    op, layer, batch, plan = case(small("v41-shared-picks"))
    batch.picks[:, ::3], batch.picks[:, 1::3] = 2**30, -7
    assert op.error(*outcomes(op, layer, batch, plan)) <= op.tolerance


def test_a_token_without_keys_or_a_sink_gives_zeros():
    op, layer, batch, plan = case(small("v4-0"))
    batch.window.fill_(-1)
    layer.sink.fill_(-torch.inf)
    assert not op.run(layer, batch, plan).any()


@pytest.mark.parametrize("kind", ["v4-0", "v41-0"])
def test_a_small_query_keeps_its_norms_epsilon(kind):
    op, layer, batch, plan = case(small(kind, eps=1.0))
    batch.x.div_(4)
    assert op.error(*outcomes(op, layer, batch, plan)) <= op.tolerance


@pytest.mark.skipif(not ON_GPU, reason="the caches take 5 GB")
def test_pages_may_lie_past_32_bit_offsets():
    op, layer, batch, plan = case(small("v4-4"))
    expected = op.outcome(lambda: op.run(layer, batch, plan), layer, batch)
    memory, offset = torch.zeros(5 * 2**30, dtype=torch.uint8, device=DEVICE), 0

    def spread(cache):
        nonlocal offset
        stride = len(memory) // len(layer.caches.window) // 64 * 64 // cache.itemsize
        view = (
            memory[offset:].view(cache.dtype).as_strided(cache.shape, (stride, *cache.stride()[1:]))
        )
        offset += 2**16
        return view.copy_(cache)

    layer = layer._replace(caches=ByCache._make(map(spread, layer.caches)))
    assert op.error(op.outcome(lambda: op.run(layer, batch, plan), layer, batch), expected) == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_the_self_check_catches_a_fault_in_each_kernel(fault):
    op = AttentionOp.of(small(FAULTS[fault][0], heads=2))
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
        (dict(candidates=4096), "picks 4096 blocks"),
        (dict(candidates=8, top_k=64), "no more keys than it picks"),
    ],
)
def test_a_layer_past_a_limit_is_declined(changes, reason):
    assert reason in small("v4-4", **changes).why_unsupported()


def test_tensors_that_the_kernels_would_misread_are_declined():
    _, layer, batch, _ = case(small("v4-4"))
    validate(layer, batch)
    narrow = layer.caches._replace(window=layer.caches.window[:, :, :528])
    for call, reason in (
        ((layer._replace(caches=narrow), batch), "window cache"),
        ((layer._replace(rotations=layer.rotations.bfloat16()), batch), "RoPE's table"),
        ((layer, batch._replace(positions=batch.positions.int())), "positions"),
        ((layer, batch._replace(picks=None)), "picks"),
        ((layer._replace(wo_a=layer.wo_a._replace(is_mx=True)), batch), "wo_a's scales"),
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
        assert found == [AttentionSpec(4096, 1024, 32, 4, ratio) for ratio in (0, 4, 128)]


def test_v41_has_six_kinds_of_layer():
    found = [spec for spec, _ in AttentionSpec.from_model(describe(CONFIGS["v4.1-flash-whole"]), 4)]
    kinds = [full_size(kind) for kind in KINDS if kind.startswith("v41")]
    assert set(found) == {*kinds, dataclasses.replace(full_size("v41-shared-picks"), ratio=1)}
