"""Spells the flags that doctor gives to vLLM."""

import re

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.commands.base import HEAD, Cli, Words
from sm12x_plugin.engines.vllm import compat
from sm12x_plugin.policy.memory import UNIFIED_SHARE

# By family: the parsers of tool calls and of reasoning.
_PARSERS = {
    "deepseek-v4.1": ("deepseek_v41", "deepseek_v41"),
    "deepseek-v4": ("deepseek_v4", "deepseek_v4"),
    "deepseek-v3.2": ("deepseek_v32", "deepseek_v3"),
    "deepseek-v3.1": ("deepseek_v31", "deepseek_v3"),
    "deepseek-v3": ("deepseek_v3", None),
    "deepseek-r1": ("deepseek_v3", "deepseek_r1"),
    "glm-5": ("glm47", "glm45"),
    "qwen3.5": ("qwen3_coder", "qwen3"),
    "qwen3-coder": ("qwen3_coder", None),
    "qwen3-instruct": ("hermes", None),
    "qwen3": ("hermes", "qwen3"),
    "minimax-m3": ("minimax_m3", "minimax_m3"),
    "minimax-m2": ("minimax_m2", "minimax_m2"),
}


class VllmCli(Cli):
    engine = compat.ENGINE
    PROGRAM = re.compile(r"vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server")
    SERVE, SERVER = ("vllm", "serve"), ("vllm.entrypoints.cli.main", "serve")
    ALLOW_LIST = "VLLM_PLUGINS"
    TP_SIZE, FRACTION = "--tensor-parallel-size", "--gpu-memory-utilization"
    SPARK_FRACTION = UNIFIED_SHARE
    # The default of releases that do not measure what is free is lower, and can be raised this far.
    HIGHEST_FRACTION = 0.96
    # vLLM stops unless the cache holds one request of the longest context.
    FITTED_CONTEXT = "--max-model-len", "auto"
    FEWER_REQUESTS = "--max-num-seqs", "32"
    SPECULATION = "--speculative-config", "-sc", "--spec-method", "--spec-model", "--spec-tokens"

    def allows_plugin(self, allow_list: str) -> bool:
        """Read the list as vLLM does, which neither strips spaces nor ignores an empty list."""
        return "sm12x" in allow_list.split(",")

    def expert_parallelism(self, tp_size: int) -> Words:
        return ("--enable-expert-parallel",)

    def on_node(self, node: int, nodes: int) -> Words:
        where = "--nnodes", str(nodes), "--node-rank", str(node), "--master-addr", HEAD
        return *where, *["--headless"] * bool(node)

    def parsers(self, family: str | None) -> tuple[Words, Words]:
        tools, reasoning = _PARSERS.get(family or "", (None, None))
        return (
            ("--tool-call-parser", tools, "--enable-auto-tool-choice") if tools else (),
            ("--reasoning-parser", reasoning) if reasoning else (),
        )

    def speculation(self, model: Model) -> Words:
        method, tokens = ("dspark", model.dspark_tokens) if model.dspark_tokens else ("mtp", 2)
        config = f'{{"method":"{method}","num_speculative_tokens":{tokens}}}'
        return (self.SPECULATION[0], config) if model.dspark_tokens or model.has_mtp else ()


CLI = VllmCli()
