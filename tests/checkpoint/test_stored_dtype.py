"""The dtype of a stored tensor is found in whichever shard holds it."""

import torch
from safetensors.torch import save_file

from sm12x_plugin.checkpoint import files


def test_a_damaged_shard_does_not_hide_the_dtype_in_another(tmp_path):
    (tmp_path / "1.safetensors").write_bytes(b"cut short")
    save_file({"layers.0.attn.wo_a.weight": torch.ones(2).bfloat16()}, tmp_path / "2.safetensors")
    assert files.stored_dtype(tmp_path, ".wo_a.weight") == "BF16"
    assert files.stored_dtype(tmp_path, ".wo_b.weight") is None
