"""Small attention layers, and faults to plant in each of their kernels."""

import dataclasses
from unittest import mock

import torch

from sm12x_plugin.ops.attention import op as attention
from sm12x_plugin.ops.attention.spec import AttentionSpec
from sm12x_plugin.runtime import replay
from sm12x_plugin.runtime.device import device_of


def small(ratio, **changes):
    spec = AttentionSpec(128, 128, 8, 1, ratio, window=16, context=1024, index_heads=32, top_k=16)
    return dataclasses.replace(spec, **changes)


def _unturned(rotations):
    return rotations[:1].expand_as(rotations).contiguous()


# Only the self-check is to catch this. The comparison with an engine allows for its rounding.
SLIGHT = "the sink is a little large"
# By kernel, an argument and how it goes wrong.
FAULTS = {
    "scores get another place's bias": ("project_input", "positions", lambda p: p + 1),
    "the query's norm is left out": ("project_input", "query_norm", torch.ones_like),
    "keys and queries are not turned": ("project_query", "rotations", _unturned),
    "the key goes to the next slot": ("project_query", "window_slot", lambda s: s + (s >= 0)),
    "another page is ranked": ("index_logits", "index_table", lambda table: table.flip(1)),
    "picks are another request's": ("index_top_k", "requests", lambda r: r ^ 1),
    "the latest key is left out": ("attend", "window_count", lambda count: count - 1),
    SLIGHT: ("merge", "sink", lambda sink: sink + 1),
    "the sink takes most of the weight": ("merge", "sink", lambda sink: sink + 4),
    "RoPE is not undone": ("merge", "rotations", _unturned),
}


def planted(fault):
    kernel, name, change = FAULTS[fault]
    sound = replay.run

    def run(build, where, *arguments):
        if build is not attention._launches:
            return sound(build, where, *arguments)
        for launch in build(device_of(where), *arguments):
            if launch.kernel.__name__ == f"{kernel}_kernel":
                launch.arguments[name] = change(launch.arguments[name])
            launch.run()

    return mock.patch.object(replay, "run", run)
