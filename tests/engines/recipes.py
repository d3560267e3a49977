"""The serving commands that the README and the examples give."""

import json
import os
import re
import shlex
import subprocess
import sys

from sm12x_plugin.cli import main
from tests.engines.processes import ROOT
from tests.support import real_sizes
from tests.support.checkpoints import write_tokenizer

_RECORDER = f"""#!{sys.executable}
import json, os, sys
settings = {{name: value for name, value in os.environ.items() if name == "SM12X_PREFER"}}
print(json.dumps([[os.path.basename(sys.argv[0]), *sys.argv[1:]], settings]))
"""
_STAND_INS = {"deepseek-ai/DeepSeek-V3": "v3", "deepseek-ai/DeepSeek-V4-Flash": "v4-flash"}
RECIPES = {
    "vllm": ["README.md", "examples/serve_deepseek.sh", "examples/serve_v4_flash.sh vllm"],
    "sglang": ["README.md", "examples/serve_sglang.sh", "examples/serve_v4_flash.sh sglang"],
}


def command_of(recipe, engine, root):
    """Its one command for this engine, and the settings. Those for doctor are run on the way."""
    folders = {
        hub: str(write_tokenizer(real_sizes.write_model(root, name), "<think>", "</think>"))
        for hub, name in _STAND_INS.items()
    }
    commands = [
        ([folders.get(word, word) for word in words], settings)
        for words, settings in _commands(recipe, root)
    ]
    for words, _ in commands:
        if words[:2] == ["sm12x", "doctor"]:
            assert main([*words[1:], "--gpu", "12.0"]) == 0
    (command,) = [command for command in commands if command[0][0] == engine]
    return command


def _commands(recipe, root):
    if recipe.endswith(".md"):
        lines = re.findall(r"(?m)^(?:sm12x|vllm|sglang) .*", (ROOT / recipe).read_text())
        return [(shlex.split(line), {}) for line in lines]
    for program in ("sm12x", "vllm", "sglang"):
        (root / program).write_text(_RECORDER)
        (root / program).chmod(0o755)
    environment = {"PATH": f"{root}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(recipe.split(), cwd=ROOT, env=environment, text=True)
    return list(map(json.loads, output.splitlines()))
