"""Each kind of attention layer beside vLLM's own, by context length and batch size.

    python -m benchmarks.attention

The layers are V4-Flash's at TP 2 and V4.1-Flash's at TP 4. Both sides run from the layer's input to
its all-reduce, in CUDA graphs, as in the start's race. vLLM's layer has the plugin's dense kernels.
The made-up requests share pages, which mostly stay in L2.
"""

import os

import torch

from sm12x_plugin.autotune.layer_bench import LayerBench
from sm12x_plugin.autotune.timing import compare, time_kernels
from sm12x_plugin.ops.attention.spec import AttentionSpec
from sm12x_plugin.ops.attention.synthetic import Requests
from sm12x_plugin.runtime.device import device_of
from sm12x_plugin.runtime.schedules import plan_at

CONTEXTS, SIZES = (2**12, 2**17, 2**20), (1, 6, 24)


def load(spec):
    """Return the op beside vLLM's layer, which has random weights."""
    from tests.support.vllm_attention import config_for, load_attention

    os.environ.update(SM12X_PLUGIN="1", SM12X_FORCE="1", SM12X_DISABLE="race", SM12X_OPS="linear")
    os.environ.update(SM12X_PREFER="linear")
    from vllm.plugins import load_general_plugins

    from sm12x_plugin.engines.vllm import compat
    from sm12x_plugin.engines.vllm.ops.attention_baseline import OpBesideVllm
    from sm12x_plugin.engines.vllm.ops.attention_tensors import layer_of

    load_general_plugins()
    module = load_attention(spec, config := config_for(spec, drafts=True))
    compat.init_workspace_manager(module.attn_sink.device)
    return lambda: OpBesideVllm(module, layer_of(module, config), config)


def row(op, context):
    op.requests = Requests(op.spec, [context - 257] * op.spec.max_tokens)
    bench, cells = LayerBench(op, op.device, op.pattern), []
    for tokens in SIZES:
        ours = bench.ours(plan_at(op.schedule(device_of(op.device)), tokens))
        kernels = [bench.kernel_of(op.run_vllms), ours]
        compare(bench, ours, kernels[0], tokens)
        cells.append("{:.0f} / {:.0f}".format(*time_kernels(bench, kernels, tokens).microseconds))
    return f"| {op.spec} | {context} | {' | '.join(cells)} |"


@torch.inference_mode()
def main():
    print(f"| Layer | Context | µs, vLLM / plugin, at {' | '.join(map(str, SIZES))} tokens |")
    for case in AttentionSpec.examples(full_size=True).values():
        make, spec = load(case.spec), case.spec
        for context in CONTEXTS if spec.has_compressor or spec.has_indexer else CONTEXTS[:1]:
            print(row(make(), context), flush=True)


if __name__ == "__main__":
    main()
