"""A vLLM worker that reports which experts class it would use, and then stops the server."""

import os
import time
from pathlib import Path

from tests.support.vllm_layers import chosen


class ProbeWorker:
    def __init__(self, vllm_config, rank, **_):
        del os.environ["SM12X_PLUGIN"]  # The config alone has to be enough.
        folder = Path(os.environ["PROBE_FOLDER"])
        (folder / f"rank-{rank}").write_text(chosen(device=f"cuda:{rank}"))
        # The first worker to stop takes the others with it.
        deadline = time.monotonic() + 120
        ranks = vllm_config.parallel_config.world_size
        while len(list(folder.glob("rank-*"))) < ranks and time.monotonic() < deadline:
            time.sleep(0.2)
        raise RuntimeError("the probe has reported")
