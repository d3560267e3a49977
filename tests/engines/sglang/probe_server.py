"""Runs one of SGLang's commands, with a server that only spawns a child as it does a scheduler."""

import json
import logging
import multiprocessing
import os
import runpy
import sys
from types import ModuleType
from unittest import mock


def child(server_args):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl
    from sglang.srt.runtime_context import publish

    from sm12x_plugin.ops.moe.reference import reference_moe
    from sm12x_plugin.ops.moe.spec import MoeSpec

    with mock.patch.dict(os.environ):  # The tests' own set-up clears the plugin's variables.
        from tests.layers import assert_rows_match, exact_case

    publish(server_args, role="test")
    layer, batch = exact_case(MoeSpec(4, 2, 128, 32), "tensor", 1)
    expected = reference_moe(layer, batch)
    scales = dict(w1_scale=layer.w13_scale, w2_scale=layer.w2_scale)
    # SGLang's own kernel would need a card.
    fused_experts_impl(
        batch.x, layer.w13, layer.w2, *batch[1:], inplace=True, use_fp8_w8a8=True, **scales
    )
    assert_rows_match(batch.x, expected)
    print(json.dumps({"child": "ran the plugin's kernels"}), flush=True)


def launch_server(server_args, *args, **kwargs):
    server_args.resolve_once()
    process = multiprocessing.get_context("spawn").Process(target=child, args=(server_args,))
    process.start()
    process.join()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    server = sys.modules["sglang.srt.entrypoints.http_server"] = ModuleType("http_server")
    server.launch_server = launch_server
    if sys.argv[1] == "serve":
        from sglang.cli.main import main

        main()
    else:
        del sys.argv[1]
        runpy.run_module("sglang.launch_server", run_name="__main__")
