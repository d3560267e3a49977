"""Small attention layers, and faults to plant in each of their kernels."""

from unittest import mock

import torch

from sm12x_plugin.ops.attention import op as attention
from sm12x_plugin.ops.attention.spec import AttentionSpec
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.device import device_of

# What sets each kind of layer apart.
KINDS = {f"v4-{ratio}": dict(ratio=ratio) for ratio in (0, 4, 128)} | {
    f"v41-{name}": fields | dict(is_v41=True)
    for name, fields in {
        "0": dict(ratio=0),
        "2": dict(ratio=2),
        "shared-picks": dict(ratio=2, shares="picks"),
        "1": dict(ratio=1, candidates=8, names_candidates=True),
        "shared-keys": dict(ratio=1, shares="keys", candidates=8),
    }.items()
}


def small(kind, **changes):
    sizes = dict(window=16, context=1024, index_heads=32, top_k=16, output_rank=128)
    sizes |= dict(hidden=128, rank=128, heads=8, groups=1)
    return AttentionSpec(**sizes | KINDS[kind] | changes)


def full_size(kind):
    """V4-Flash's layer at TP 2, or V4.1-Flash's at TP 4."""
    if not (fields := KINDS[kind]).get("is_v41"):
        return AttentionSpec(4096, 1024, 32, 4, **fields)
    fields = fields | dict(index_heads=32, candidates=2048 * ("candidates" in fields))
    return AttentionSpec(5120, 1280, 16, 2, **fields)


def _unturned(rotations):
    return rotations[:1].expand_as(rotations).contiguous()


def _without_a_quarter(x):
    return x * (torch.arange(x.shape[-1], device=x.device) >= x.shape[-1] // 4)


def _flip_norm(compressor):
    return compressor._replace(norm=compressor.norm.flip(0))


# Only the self-check is to catch this. The comparison with an engine allows for its rounding.
SLIGHT = "the sink is a little large"
# A kind of layer, one of its kernels, an argument, and how that goes wrong.
FAULTS = {
    "scores get another place's bias": ("v4-4", "project_input", "positions", lambda p: p + 1),
    "the query's norm is left out": ("v4-4", "project_input", "query_norm", torch.ones_like),
    "keys and queries are not turned": ("v4-4", "project_query", "rotations", _unturned),
    "other heads count": ("v4-4", "index_logits", "gains", lambda gains: gains.roll(1, 1)),
    "the later keys are not picked": ("v4-4", "index_top_k", "positions", lambda p: p // 2),
    "the latest key is left out": ("v4-4", "attend", "window_count", lambda count: count - 1),
    SLIGHT: ("v4-4", "merge", "sink", lambda sink: sink + 1),
    "the sink takes most of the weight": ("v4-4", "merge", "sink", lambda sink: sink + 4),
    "RoPE is not undone": ("v4-4", "merge", "rotations", _unturned),
    "a block of inputs is lost": ("v4-4", "project_output", "x", _without_a_quarter),
    "the index key has another norm": ("v41-2", "project_query", "index_compressor", _flip_norm),
    "other blocks are ranked": ("v41-shared-keys", "index_logits", "candidates", lambda c: c // 2),
    "shared picks are misread": ("v41-shared-picks", "attend", "picks", lambda picks: picks // 2),
    # This is last, as it damages the pages of a running engine.
    "a key is in the next slot": ("v4-4", "project_query", "window_slot", lambda s: s + (s >= 0)),
}


def planted(fault):
    _, kernel, name, change = FAULTS[fault]
    sound = replay.run

    def run(build, where, *arguments):
        if build is not attention._launches:
            return sound(build, where, *arguments)
        for launch in build(device_of(where), *arguments):
            if launch.kernel.__name__ == f"{kernel}_kernel" and launch.arguments[name] is not None:
                launch.arguments[name] = change(launch.arguments[name])
            launch.run()

    return mock.patch.object(replay, "run", run)
