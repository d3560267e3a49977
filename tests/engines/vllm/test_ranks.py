"""Two of vLLM's ranks at their first start."""

import pytest
from vllm.config import ParallelConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.experts import flashinfer_cutlass_moe

from sm12x_plugin.doctor.dry_run.card import without_communicators
from sm12x_plugin.engines.vllm import compat, enable, standalone
from tests.engines import first_start
from tests.engines.vllm.test_nvfp4 import theirs  # noqa: F401
from tests.formats import write_format
from tests.support.vllm_layers import config_of_at_most, load


class Vllm:
    baseline = compat.ENGINE.baseline("moe", "nvfp4", "flashinfer_cutlass")
    shares = 1
    forward = staticmethod(standalone.forward)

    def __init__(self, folder):
        self.config = config_of_at_most(first_start.SIZES[-1])
        self.config.model_config = standalone.config_of(folder).model_config
        self.config.kernel_config.enable_flashinfer_autotune = True

    def use_kernel(self, patch, kernel):
        patch.setattr(flashinfer_cutlass_moe, "flashinfer_cutlass_fused_moe", kernel)

    def join(self, patch, rank, warnings):
        first_start.keeping_warnings("vllm.sm12x_plugin", warnings)
        parallel_state._node_count = lambda group: 1
        without_communicators(parallel_state.GroupCoordinator)
        self.config.parallel_config = ParallelConfig(tensor_parallel_size=2)
        self.config.compilation_config.cudagraph_capture_sizes = []
        with set_current_vllm_config(self.config):
            parallel_state.init_distributed_environment(2, rank, "env://", rank, "gloo")
            parallel_state.initialize_model_parallel(2)
        return parallel_state.get_world_group().cpu_group

    def load(self, whole):
        layer = load(whole, "modelopt-nvfp4")
        with set_current_vllm_config(self.config):
            enable.current_options()
        return layer

    def warm_up(self, run, autotune):
        """vLLM's profile run comes first."""
        run(first_start.SIZES[-1])
        (hook,) = enable.AUTOTUNING.hooks
        return hook.around(autotune)


@pytest.mark.parametrize("case", first_start.CASES)
def test_they_act_as_one_whatever_differs_on_the_second(case, worker, tmp_path):
    engine = Vllm(write_format(tmp_path, "modelopt-nvfp4"))
    first_start.assert_the_ranks_act_as_one(engine, case, tmp_path)
