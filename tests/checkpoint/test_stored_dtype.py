"""The dtype of a stored tensor is found in whichever shard holds it."""

import json

from sm12x_plugin.checkpoint import files


def test_a_damaged_shard_does_not_hide_the_dtype_in_another(tmp_path):
    header = json.dumps({"layers.0.attn.wo_a.weight": {"dtype": "BF16", "shape": [2, 2]}}).encode()
    (tmp_path / "1.safetensors").write_bytes(b"cut short")
    (tmp_path / "2.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert files.stored_dtype(tmp_path, ".wo_a.weight") == "BF16"
    assert files.stored_dtype(tmp_path, ".wo_b.weight") is None
