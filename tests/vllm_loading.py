"""One rank's share of a MoE layer, through real vLLM's quantization method and weight loader."""

import tempfile
from pathlib import Path

from sm12x_plugin.engines.vllm import standalone
from tests.formats import write_format


def load(whole, name, top_k=2, rank=0, ranks=1, expert_parallel=False, backend="auto"):
    """`name` is one of `tests.formats.CHANGES`."""
    with tempfile.TemporaryDirectory() as root:
        folder = write_format(Path(root), name)
        config = standalone.config_of(folder, enable_expert_parallel=expert_parallel)
    config.kernel_config.moe_backend = backend
    with standalone.as_worker(config, rank, ranks):
        return standalone.load_experts(config, whole, top_k)
