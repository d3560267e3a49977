"""A published model in SGLang's default mode, against float32."""

import re

import pytest

from tests.gpu import real_model
from tests.gpu.sglang.server import Sglang

# SGLang loads compressed-tensors' MXFP4 experts by a path that the plugin does not take.
EXPERTS = {"block-fp8": "FP8 block", "weight-only-mxfp4": None, "nvfp4": "NVFP4"}


@pytest.mark.parametrize("format", real_model.FORMATS)
def test_it_is_as_close_to_float32_as_on_stock(format, tmp_path):
    log = real_model.assert_it_is_as_close_as_stock_and_answers(Sglang, format, tmp_path)
    assert re.findall(r"sm12x: (.*) MoE .* runs on", log) == [*filter(None, [EXPERTS[format]])]
    assert not re.search("SELF-CHECK FAILED|results differ|feature is off", log)
