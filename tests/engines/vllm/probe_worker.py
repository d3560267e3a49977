"""A vLLM worker that reports its all-reduce and its experts' class, and then stops the server."""

import os
import time
from pathlib import Path

from sm12x_plugin.core import settings
from sm12x_plugin.engines.vllm.enable import current_options
from tests.support.vllm_layers import chosen


class ProbeWorker:
    def __init__(self, vllm_config, rank, **_):
        for name in settings.VARIABLES:  # The config alone has to be enough.
            os.environ.pop(name, None)
        folder = Path(os.environ["PROBE_FOLDER"])
        words = *current_options().all_reduce, chosen(device=f"cuda:{rank}")
        (folder / f"rank-{rank}").write_text(" ".join(words))
        # The first worker to stop takes the others with it.
        deadline = time.monotonic() + 120
        ranks = vllm_config.parallel_config.world_size
        while len(list(folder.glob("rank-*"))) < ranks and time.monotonic() < deadline:
            time.sleep(0.2)
        raise RuntimeError("the probe has reported")
