"""The serving commands that the README and the examples give."""

import json
import os
import re
import shlex
import subprocess
import sys

from tests.engines.processes import ROOT
from tests.support import real_sizes

_RECORDER = f"""#!{sys.executable}
import json, os, sys
settings = {{name: value for name, value in os.environ.items() if name.startswith("SM12X_")}}
print(json.dumps([[os.path.basename(sys.argv[0]), *sys.argv[1:]], settings]))
"""
_STAND_INS = {"deepseek-ai/DeepSeek-V4-Flash": "v4-flash"}
_V4 = "examples/serve_v4_flash.sh"
# With the layers that each gives to the plugin.
RECIPES = {
    "vllm": {
        "README.md": {"moe", "dense"},
        f"{_V4} vllm": {"moe", "dense"},
        f"{_V4} vllm -tp 4 --moe-backend b12x": {"dense"},
    },
    "sglang": {f"{_V4} sglang": {"moe", "dense"}},
}


def command_of(recipe, engine, root):
    """Return its one command for this engine, with a stand-in for the model."""
    folders = {hub: str(real_sizes.write_model(root, name)) for hub, name in _STAND_INS.items()}
    ((words, settings),) = [each for each in _commands(recipe, root) if each[0][0] == engine]
    variables = (f"{name}={value}" for name, value in settings.items())
    return shlex.join([*variables, *(folders.get(word, word) for word in words)])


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
