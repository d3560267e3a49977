"""A worker that lets a real `vllm serve` run without a card.

Its model is one layer of hyper-connections, which the plugin's kernels run in the interpreter.
For every request it counts upwards, and all its drafts are right.
"""

import os
from unittest import mock

import torch
import torch.distributed as dist
from vllm.model_executor.model_loader import get_model_loader
from vllm.v1.outputs import DraftTokenIds, LogprobsTensors, ModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from sm12x_plugin.engines.vllm.compat import ENGINE

with mock.patch.dict(os.environ):  # The tests' own set-up clears the plugin's variables.
    from tests.support.mhc import case

TOKEN, DRAFTS = 5, 2


class CpuWorker(WorkerBase):
    def init_device(self):
        ranks = self.parallel_config.world_size
        meeting = f"file://{os.environ['PROBE_FOLDER']}/{os.getppid()}"
        dist.init_process_group("gloo", meeting, rank=self.rank, world_size=ranks)
        self.model_runner, self.prompts, self.running = mock.MagicMock(), {}, []

    def load_model(self, **_):
        if self.load_config.load_format == "dummy":
            get_model_loader(self.load_config).load_weights(torch.nn.Linear(8, 8), None)

    def compile_or_warm_up_model(self):
        return Worker.compile_or_warm_up_model(self)

    def _compile_or_warm_up_model(self):
        from sm12x_plugin.autotune.bind import try_run
        from sm12x_plugin.ops.mhc.op import reference_mhc
        from sm12x_plugin.ops.mhc.spec import MhcSpec

        baseline = ENGINE.baseline("mhc", "unquantized", "tilelang")
        for spec in (MhcSpec(64), MhcSpec(96)):  # The kernels do not take the second.
            try_run(ENGINE.server, spec, *case(spec, 1), baseline, reference_mhc)
        return CompilationTimes(0, 0)

    def execute_model(self, step):
        for request in step.scheduled_new_reqs:
            self.prompts[request.req_id] = request.prompt_token_ids, request.sampling_params
        self.running = ids = list(step.num_scheduled_tokens)
        drafts = step.scheduled_spec_decode_tokens
        self.output = ModelRunnerOutput(
            req_ids=ids,
            sampled_token_ids=[[TOKEN] * (1 + len(drafts.get(name, ()))) for name in ids],
        )
        for name in ids:
            prompt, sampling = self.prompts[name]
            if sampling.prompt_logprobs is not None:
                self.output.prompt_logprobs_dict[name] = _scores(prompt[1:])
                self.output.logprobs = _scores([TOKEN]).tolists()
        return self.output

    def sample_tokens(self, _):
        return self.output

    def take_draft_token_ids(self):
        return DraftTokenIds(self.running, [[TOKEN] * DRAFTS for _ in self.running])

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_tasks(self):
        return ("generate",)

    def _nothing(self, *_, **__):
        pass

    initialize_from_config = set_kv_cache_layout = reset_encoder_cache = _nothing


def _scores(tokens):
    ids = torch.tensor(tokens)[:, None].repeat(1, 2)
    return LogprobsTensors(ids, torch.full(ids.shape, -2.0), torch.ones(len(ids)).int())
