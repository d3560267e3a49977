"""Who runs a layer, from the baseline's properties and from measurements."""

import random

import pytest
from msgspec.structs import replace

from sm12x_plugin.autotune.timing import race_sizes
from sm12x_plugin.core.capability import Card
from sm12x_plugin.core.formats import FP8_BLOCK, MXFP4, MXFP6_E2M3, Layout
from sm12x_plugin.engines.vllm.compat import ENGINE
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.ops.moe_block.spec import MoeBlockSpec
from sm12x_plugin.policy.decide import ANY_SIZE, Baseline, Use, decide
from sm12x_plugin.policy.options import Options
from sm12x_plugin.runtime.schedules import plan_at
from tests.support.tunings import OPS, timing_of

DENSE, FP8, MX = LinearSpec(256, 512), MoeSpec(8, 2, 256, 64), MoeSpec(8, 2, 256, 64, MXFP4)
NATIVE = Baseline("a native one", requantizes=False, engine="e", backend="b", release="1")
SHARING = NATIVE._replace(layout=Layout.AS_LOADED)
WEIGHT_ONLY = NATIVE._replace(name="a slow one", native=False, weight_only=True)
GENERIC = SHARING._replace(native=False)
ALL, NONE = [(ANY_SIZE, Use.ALWAYS)], [(ANY_SIZE, Use.NEVER)]
HANDED_OVER = [(128, Use.IN_GRAPHS), (ANY_SIZE, Use.NEVER)]
SM120, OLD_SPARK = Card((12, 0), "3.8.0"), Card((12, 1), "3.7.1")


def sizes(layer, baseline, *timings, card=SM120, **options):
    return list(
        decide(layer, card, Options(False, **{"ops": OPS} | options), baseline, timings).sizes
    )


@pytest.mark.parametrize(
    ("layer", "baseline", "card", "expected"),
    [
        (DENSE, SHARING, SM120, HANDED_OVER),
        (DENSE, GENERIC, SM120, ALL),
        (FP8, NATIVE, SM120, ALL),
        (MX, NATIVE, SM120, NONE),
        (MX, SHARING, SM120, [(128, Use.ALWAYS), (ANY_SIZE, Use.NEVER)]),
        (MX, WEIGHT_ONLY, SM120, ALL),
        (MX, WEIGHT_ONLY, OLD_SPARK, NONE),
        (MX, None, OLD_SPARK, ALL),
    ],
)
def test_without_a_measurement(layer, baseline, card, expected):
    assert sizes(layer, baseline, card=card) == expected
    assert sizes(layer, baseline, card=card, prefer=(layer.op,)) == ALL


def test_padding_of_over_a_twentieth_loses_the_layer_whatever_the_times():
    layer, padding = MoeSpec(384, 6, 5120, 288, MXFP4), SHARING._replace(padding=384 / 288)
    faster = timing_of(layer, padding, (2, 2))
    choice = decide(layer, SM120, Options(False, OPS), padding, [faster])
    assert list(choice.sizes) == ALL and "by 33%, so the plugin saves 287 MiB a layer" in choice.why
    assert not decide(layer, SM120, Options(False, OPS), padding).needs_timing
    assert sizes(layer, padding._replace(padding=1.04), faster) == NONE


def test_nothing_wins_a_layer_that_the_kernels_cannot_run():
    layer = FP8._replace(format=MXFP6_E2M3)
    assert sizes(layer, NATIVE, timing_of(layer, NATIVE, (0.1, 0.1)), prefer=("moe",)) == NONE


def test_a_measurement_wins_or_loses_a_layer_that_cannot_be_shared():
    assert sizes(MX, NATIVE, timing_of(MX, NATIVE, (0.5, 1.1))) == ALL
    assert sizes(FP8, NATIVE, timing_of(FP8, NATIVE, (0.9, 2))) == NONE
    for layer in (MX, FP8):  # Ours has to win by 3%.
        assert sizes(layer, NATIVE, timing_of(layer, NATIVE, (0.98, 0.98))) == NONE
        assert sizes(layer, NATIVE, timing_of(layer, NATIVE, (0.96, 0.96))) == ALL


@pytest.mark.parametrize(
    ("baseline", "ratios", "expected"),
    [
        (SHARING, (0.5, 0.5, 0.5, 2), [(1024, Use.IN_GRAPHS), (ANY_SIZE, Use.NEVER)]),
        (SHARING, (0.5, 2, 2, 2), [(4, Use.IN_GRAPHS), (ANY_SIZE, Use.NEVER)]),
        (SHARING, (0.98, 1, 1, 1), NONE),
        (GENERIC, (2, 2, 0.5, 0.5), [(64, Use.NEVER), (ANY_SIZE, Use.ALWAYS)]),
        (
            GENERIC,
            (0.5, 1.1, 0.9, 1),
            [(4, Use.ALWAYS), (64, Use.NEVER), (1024, Use.ALWAYS), *NONE],
        ),
        # Times that are nearly level never add a handover.
        (GENERIC, (0.5, 1.02, 0.9, 0.9), ALL),
        (GENERIC, (0.5, 1.1, 0.965, 1.1), [(4, Use.ALWAYS), *NONE]),
    ],
)
def test_a_shared_layer_is_handed_over_in_either_direction(baseline, ratios, expected):
    assert (
        sizes(DENSE, baseline, timing_of(DENSE, baseline, ratios, (1, 16, 256, 4096))) == expected
    )


def test_a_moe_block_that_is_level_gets_the_short_batches_as_it_spares_the_host():
    block = next(iter(MoeBlockSpec.examples(full_size=True).values())).spec
    times = dict(plugin_microseconds=[30, 44, 60, 91, 148])
    times |= dict(engine_microseconds=[30, 41, 59, 90, 142])
    for layer, expected in ((block, [(11, Use.ALWAYS), (16, Use.NEVER), *NONE]), (MX, NONE)):
        timing = replace(timing_of(layer, SHARING), tokens=[1, 2, 4, 8, 16], **times)
        assert sizes(layer, SHARING, timing) == expected


def test_a_gain_that_outweighs_the_launch_counts_outside_graphs_too():
    timing = replace(
        timing_of(DENSE, SHARING), plugin_microseconds=[5, 800], engine_microseconds=[10, 1000]
    )
    choice = decide(DENSE, SM120, Options(False, OPS), SHARING, [timing])
    assert choice.when == " in CUDA graphs of 1 to 32 and at 33 or more tokens"


def test_preferring_an_op_overrules_a_measurement_and_allowing_it_does_not():
    loss = timing_of(MX, NATIVE)
    assert sizes(MX, NATIVE, loss, prefer=("moe",)) == ALL
    assert sizes(DENSE, SHARING, timing_of(DENSE, SHARING), prefer=("linear",)) == ALL
    assert sizes(MX, NATIVE, loss, ops=("moe",)) == NONE


def test_a_finding_outlives_a_release_and_is_then_due():
    old, new = (
        timing_of(FP8, NATIVE._replace(release=r), (n, n)) for r, n in (("0", 2), ("1", 0.9))
    )
    choice = decide(FP8, SM120, Options(False, OPS), NATIVE, [old])
    assert not choice.takes and "a new measurement is due" in choice.why
    assert sizes(FP8, NATIVE, new, old) == ALL


def test_a_finding_says_nothing_of_another_kernel_or_layer():
    assert sizes(MX, NATIVE, timing_of(MX, WEIGHT_ONLY, (0.1, 0.1))) == NONE
    assert (
        sizes(FP8, NATIVE, timing_of(MX, NATIVE), timing_of(FP8._replace(top_k=1), NATIVE)) == ALL
    )


@pytest.mark.parametrize("kernel", ["DeepGemmExperts", "ARenamedKernel"])
def test_float32_scales_are_never_left_to_a_kernel_that_may_round_them(kernel):
    theirs, ue8m0 = ENGINE.identify(kernel, "auto"), FP8_BLOCK._replace(scale="ue8m0")
    assert sizes(FP8, theirs, timing_of(FP8, theirs)) == ALL
    assert sizes(FP8._replace(format=ue8m0), theirs, timing_of(FP8, theirs)) == NONE


def test_a_race_is_due_until_this_release_and_build_have_been_timed(monkeypatch):
    def due(*timings, baseline=SHARING, **options):
        return decide(
            DENSE, SM120, Options(False, **{"ops": OPS} | options), baseline, timings
        ).needs_timing

    timed = timing_of(DENSE, SHARING)
    assert due() and not due(timed)
    assert due(replace(timed, release="0")) and due(replace(timed, plugin="0.1"))
    assert not due(disabled=("race",)) and not due(prefer=("linear",)) and not due(ops=("moe",))
    assert not due(baseline=SHARING._replace(requantizes=True))
    monkeypatch.setenv("SM12X_DISABLE", "dependent-launch")
    assert due(timed)


def test_a_default_that_turns_out_to_read_our_weights_gets_batches_and_not_the_layer():
    auto = GENERIC._replace(backend="auto")
    timing = timing_of(FP8, auto, (0.5, 4))
    assert sizes(FP8, auto._replace(name=None, layout=None), timing) == ALL
    assert sizes(FP8, GENERIC, timing) == [(32, Use.ALWAYS), (ANY_SIZE, Use.NEVER)]


def test_noise_cannot_change_the_kernel_of_a_size_at_which_they_are_over_5_percent_apart():
    generator, tokens = random.Random(0), race_sizes(8192)
    for _ in range(200):
        true = [generator.uniform(0.85, 1.15) for _ in tokens]
        measured = [ratio * generator.uniform(0.991, 1.009) for ratio in true]
        chosen = sizes(DENSE, GENERIC, timing_of(DENSE, GENERIC, measured, tokens))
        for size, ratio in zip(tokens, true, strict=True):
            if max(ratio, 1 / ratio) > 1.05:
                assert bool(plan_at(chosen, size)) == (ratio < 1)


def test_a_race_has_about_a_dozen_sizes():
    assert race_sizes(8192) == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 2048, 8192]
    assert race_sizes(6) == [1, 2, 4, 6] and len(race_sizes(2**20)) == 12
