"""The serve commands that the README and the compose file give."""

import re
import shlex

import yaml

from tests.engines.processes import ROOT
from tests.support import real_sizes

_MODEL, _STAND_IN = "deepseek-ai/DeepSeek-V4-Flash-0731", "v4-flash-0731"


def _in_the_readme():
    (line,) = re.findall(r"(?m)^vllm serve .*", (ROOT / "README.md").read_text())
    return line


def _in_the_compose_file():
    server = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["server"]
    assert server["ports"] == ["127.0.0.1:8000:8000"]
    # The Dockerfile sets the variable.
    return shlex.join(["SM12X_PLUGIN=1", *server["entrypoint"], *server["command"]])


# Each recipe's command, and the layers that it gives to the plugin.
RECIPES = {
    "vllm": {
        "README": (_in_the_readme, {"moe", "dense"}),
        "compose": (_in_the_compose_file, {"moe", "dense"}),
        "b12x": (lambda: f"vllm serve {_MODEL} --plugin sm12x -tp 4 --moe-backend b12x", {"dense"}),
    },
    "sglang": {
        "plain": (
            lambda: f"sglang serve --model-path {_MODEL} --plugin sm12x --tp-size 2",
            {"moe", "dense"},
        )
    },
}


def command_of(recipe, engine, root):
    """Return a recipe's command, with a stand-in for the model."""
    folder = str(real_sizes.write_model(root, _STAND_IN))
    return RECIPES[engine][recipe][0]().replace(_MODEL, shlex.quote(folder))
