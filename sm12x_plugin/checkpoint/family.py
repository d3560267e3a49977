"""Which chat format a checkpoint speaks, which decides its tool-call and reasoning parsers."""

import re

from sm12x_plugin.checkpoint.files import Checkpoint

# A model type, what the checkpoint's name must hold, and the family. The first that fits counts.
# Models of one type differ in their chat format, and only their names tell them apart.
_FAMILIES = (
    ("deepseek_v41.*", "", "deepseek-v4.1"),
    ("deepseek_v4", "", "deepseek-v4"),
    ("deepseek_v32", r"v3[._]2.exp", "deepseek-v3.1"),
    ("deepseek_v32", "", "deepseek-v3.2"),
    ("deepseek_v3", r"deepseek.?r1", "deepseek-r1"),
    ("deepseek_v3", r"deepseek.?v3[._]1", "deepseek-v3.1"),
    ("deepseek_v3", r"deepseek.?v3", "deepseek-v3"),
    ("glm_moe_dsa", "", "glm-5"),
    ("qwen3_5.*", "", "qwen3.5"),
    ("qwen3(_moe)?", "coder", "qwen3-coder"),
    ("qwen3(_moe)?", "instruct", "qwen3-instruct"),
    ("qwen3(_moe)?", "", "qwen3"),
    ("minimax_m3.*", "", "minimax-m3"),
    ("minimax_m2", "", "minimax-m2"),
)


def family_of(checkpoint: Checkpoint) -> str | None:
    kind, name = checkpoint.model.outer_type, checkpoint.name.lower()
    found = (f for k, n, f in _FAMILIES if re.fullmatch(k, kind) and re.search(n, name))
    return next(found, None)
