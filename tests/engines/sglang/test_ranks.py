"""Two of SGLang's ranks at their first start, whose first forward pass is FlashInfer's tuning."""

import contextlib

import pytest

from sm12x_plugin.engines.sglang import compat, enable, server, standalone
from tests.engines import first_start
from tests.engines.sglang.test_nvfp4 import load, theirs  # noqa: F401


class Sglang:
    baseline = compat.ENGINE.baseline("moe", "nvfp4", "flashinfer_cutlass")
    shares = 2
    forward = staticmethod(standalone.forward)

    def use_kernel(self, patch, kernel):
        from sglang.srt.layers.moe.moe_runner import flashinfer_cutlass as runner

        _, activations = runner._flashinfer_cutlass_fused_moe()
        patch.setattr(runner, "_flashinfer_cutlass_fused_moe", lambda: (kernel, activations))

    def join(self, patch, rank, warnings):
        from sglang.srt.distributed import parallel_state

        first_start.keeping_warnings("sglang.sm12x_plugin", warnings)
        patch.setattr(parallel_state, "is_cuda_alike", lambda: False)
        group = parallel_state.init_world_group([0, 1], rank, "gloo")
        self.rank, self.context = rank, contextlib.ExitStack()
        self.context.enter_context(standalone.as_rank(rank, 2))
        self.context.enter_context(compat.get_parallel().override(tp_group=group))
        for name in ("_TP", "_PP"):
            patch.setattr(parallel_state, name, group)
        serving = server.SERVER.serving()._replace(largest=first_start.SIZES[-1])
        patch.setitem(vars(server.SERVER), "serving", lambda: serving)
        return group.cpu_group

    def load(self, whole):
        return load(whole, "modelopt-nvfp4", rank=self.rank, ranks=2)

    def warm_up(self, run, autotune):
        (hook,) = enable.AUTOTUNING.hooks
        return hook.around(autotune)


@pytest.mark.parametrize("case", first_start.CASES)
def test_they_act_as_one_whatever_differs_on_the_second(case, tmp_path):
    first_start.assert_the_ranks_act_as_one(Sglang(), case, tmp_path)
