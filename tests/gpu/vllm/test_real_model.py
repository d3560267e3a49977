"""A published model in vLLM's default mode, against float32."""

import re

import pytest

from tests.gpu import real_model
from tests.gpu.vllm.server import Vllm

EXPERTS = {"block-fp8": "FP8 block", "weight-only-mxfp4": "MXFP4", "nvfp4": "NVFP4"}


@pytest.mark.parametrize("format", real_model.FORMATS)
def test_it_is_as_close_to_float32_as_on_stock(format, tmp_path):
    flags = "--attention-backend", "TRITON_ATTN"
    log = real_model.assert_it_is_as_close_as_stock_and_answers(Vllm, format, tmp_path, *flags)
    for pattern in (
        "torch.compile took",
        "Graph capturing finished",
        f"{EXPERTS[format]} MoE .* runs on",
    ):
        assert re.search(pattern, log), pattern
    assert not re.search("SELF-CHECK FAILED|results differ|feature is off", log)
