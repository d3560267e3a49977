"""Spells the flags that doctor gives to SGLang."""

import re

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.commands.base import HEAD, Cli, Words
from sm12x_plugin.engines.sglang import compat

# By family: the parsers of tool calls and of reasoning.
_PARSERS = {
    "deepseek-v4.1": ("deepseekv41", "deepseek-v41"),
    "deepseek-v4": ("deepseekv4", "deepseek-v4"),
    "deepseek-v3.2": ("deepseekv32", "deepseek-v3"),
    "deepseek-v3.1": ("deepseekv31", "deepseek-v3"),
    "deepseek-v3": ("deepseekv3", None),
    "deepseek-r1": ("deepseekv3", "deepseek-r1"),
    "glm-5": ("glm47", "glm45"),
    "qwen3.5": ("qwen3_coder", "qwen3"),
    "qwen3-coder": ("qwen3_coder", None),
    "qwen3-instruct": ("qwen", None),
    "qwen3": ("qwen", "qwen3"),
    "minimax-m3": ("minimax-m3", "minimax-m3"),
    "minimax-m2": ("minimax-m2", "minimax"),
}
# One chain of drafts: DeepSeek-V4 takes no tree.
_MTP = (
    "--speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-eagle-topk 1 "
    "--speculative-num-draft-tokens 3"
)


class SglangCli(Cli):
    engine = compat.ENGINE
    PROGRAM = re.compile(r"sglang serve|python[\d.]* -m sglang\.launch_server")
    SERVE, SERVER = ("sglang", "serve", "--model-path"), ("sglang.launch_server", "--model-path")
    ALLOW_LIST = "SGLANG_PLUGINS"
    TP_SIZE, FRACTION = "--tp-size", "--mem-fraction-static"
    # A Spark's safe share, less the activations, which SGLang's fraction does not cover.
    SPARK_FRACTION = 0.815
    # The plugin raises the default as far as it has to, and SGLang shortens the context.
    HIGHEST_FRACTION = None
    FEWER_REQUESTS = "--max-running-requests", "32"
    SPECULATION = tuple(
        f"--speculative-{name}"
        for name in ("algorithm", "num-steps", "eagle-topk", "num-draft-tokens")
    )

    def allows_plugin(self, allow_list: str) -> bool:
        return not allow_list or "sm12x" in map(str.strip, allow_list.split(","))

    def expert_parallelism(self, tp_size: int) -> Words:
        return "--ep-size", str(tp_size)

    def on_node(self, node: int, nodes: int) -> Words:
        return "--nnodes", str(nodes), "--node-rank", str(node), "--dist-init-addr", f"{HEAD}:20000"

    def parsers(self, family: str | None) -> tuple[Words, Words]:
        tools, reasoning = _PARSERS.get(family or "", (None, None))
        return (
            ("--tool-call-parser", tools) if tools else (),
            ("--reasoning-parser", reasoning) if reasoning else (),
        )

    def speculation(self, model: Model) -> Words:
        if model.dspark_tokens:
            return self.SPECULATION[0], "DSPARK"
        return tuple(_MTP.split()) if model.has_mtp else ()

    def offloading(self, model: Model) -> Words:
        return ("--engram-config", '{"placement":"cpu"}') * bool(
            model.config.get("engram_layer_ids")
        )


CLI = SglangCli()
