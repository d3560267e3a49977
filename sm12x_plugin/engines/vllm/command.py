"""Reads and writes `vllm serve` commands, for doctor."""

import re
from collections.abc import Iterator, Sequence

from sm12x_plugin.checkpoint.family import family_of
from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.checkpoint.matrices import draft_count, dspark_tokens
from sm12x_plugin.core.capability import is_sm12x, is_spark
from sm12x_plugin.engines import command, source
from sm12x_plugin.engines.command import Asked, Extra, Load
from sm12x_plugin.policy import memory
from sm12x_plugin.policy.deployment import Deployment, Launch

PROGRAM = re.compile(r"vllm serve|python[\d.]* -m vllm\.entrypoints\.openai\.api_server")
# The words before the model: as a user has them, and after `python -m`.
SERVE, SERVER = ("vllm", "serve"), ("vllm.entrypoints.cli.main", "serve")
# Flags that doctor does not follow, and that change the kernels, or the memory too.
OTHER_KERNELS = re.compile(r"--((moe|linear|attention)-backend|dtype|kernel-config|enable-lora)")
OTHER_MEMORY = re.compile(
    r"-(q|dp|dcp|pcp)|--(quantization.*|config|hf-overrides|hf-config-path|kv-cache-memory.*"
    r"|.*offload.*|(data|.*context)-parallel-size|enable-eplb)"
)
SPECULATES = re.compile(r"-sc|--spec.*")
# It stops if the cache cannot hold one request of the longest context.
NEEDS_WHOLE_CONTEXT = True

_VALUED = {
    "model": "--model",
    "ranks": "--tensor-parallel-size -tp",
    "stages": "--pipeline-parallel-size -pp",
    "nodes": "--nnodes -n",
    "node": "--node-rank -r",
    "head": "--master-addr",
    "context": "--max-model-len",
    "fraction": "--gpu-memory-utilization",
    "cache_dtype": "--kv-cache-dtype",
}
_SWITCHES = {
    "expert_parallel": "--enable-expert-parallel -ep",
    "trusts_code": "--trust-remote-code",
    "headless": "--headless",
}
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
_DRAFTING_TYPES = re.compile(r"deepseek_v(3|32|4)|glm_moe_dsa|glm4_moe|qwen3_5.*|minimax_m3.*")
# Where vLLM does not size the cache by what is free, and as far as that can safely be raised.
_DEFAULT_FRACTION, _HIGHEST_FRACTION = 0.92, 0.96


def read(words: Sequence[str]) -> Asked:
    """`words` follow the program's. Raises ValueError."""
    found = command.take(words, _VALUED, _SWITCHES)
    if "expert_parallel" in found:
        found["expert_groups"] = found.get("ranks", 1)
    return command.asked(found)


def write(deployment: Deployment, node: int = 0) -> list[str]:
    checkpoint, launch = deployment.checkpoint, deployment.launch
    words = ["vllm", "serve", checkpoint.name, "--plugin", "sm12x"]
    words += ["--tensor-parallel-size", str(launch.ranks)]
    words += ["--revision", checkpoint.revision] if checkpoint.revision else []
    words += command.spell(launch, _VALUED, "stages", "context", "fraction", "cache_dtype")
    if launch.context is None and not is_sm12x(deployment.capability):
        words += ["--max-model-len", "auto"]  # On sm_12x, the plugin makes that the default.
    words += expert_parallel_flags(launch) if launch.expert_groups > 1 else ()
    words += ["--trust-remote-code"] * launch.trusts_code
    if launch.nodes > 1:
        words += ["--nnodes", str(launch.nodes), "--node-rank", str(node)]
        words += ["--master-addr", launch.head or command.HEAD, *["--headless"] * bool(node)]
    return [*words, *launch.rest]


def client(url: str, model: str, served: str, flags: Sequence[str], load: Load) -> list[str]:
    """For a server with these flags. The name of a file for its results is to follow."""
    valued = {"model": "--model", "tokenizer": "--tokenizer", "mode": "--tokenizer-mode"}
    found = command.take([model, *flags], valued, _SWITCHES)
    return [
        *(SERVER[0], "bench", "serve", "--base-url", url, "--model", served),
        *(
            "--tokenizer",
            found.get("tokenizer", model),
            "--tokenizer-mode",
            found.get("mode", "auto"),
        ),
        *["--trust-remote-code"] * ("trusts_code" in found),
        *("--dataset-name", "random", *load.flags(), "--ignore-eos", "--disable-tqdm"),
        *("--save-result", "--save-detailed", "--result-filename"),
    ]


def expert_parallel_flags(launch: Launch) -> tuple[str, ...]:
    return ("--enable-expert-parallel",)


def extras(checkpoint: Checkpoint) -> Iterator[Extra]:
    tools, reasoning = _PARSERS.get(family_of(checkpoint) or "", (None, None))
    if tools and _lists(tools, "tool_parsers/__init__.py"):
        yield Extra("tool calls", ("--tool-call-parser", tools, "--enable-auto-tool-choice"))
    if reasoning and _lists(reasoning, "reasoning/__init__.py"):
        yield Extra("reasoning apart from the answer", ("--reasoning-parser", reasoning))


def speculation(deployment: Deployment) -> tuple[str, ...]:
    model = deployment.model
    if tokens := dspark_tokens(model):
        return "--speculative-config", f'{{"method":"dspark","num_speculative_tokens":{tokens}}}'
    if draft_count(model) and _DRAFTING_TYPES.fullmatch(model.outer_type):
        return "--speculative-config", '{"method":"mtp","num_speculative_tokens":2}'
    return ()


def fraction(deployment: Deployment, weights: int, wanted_cache: float) -> float | None:
    """None where vLLM's default will do."""
    if is_spark(deployment.capability):
        return memory.UNIFIED_SHARE
    is_enough = cache_bytes(deployment, weights, None) >= wanted_cache
    return None if is_enough or _measures_memory() else _HIGHEST_FRACTION


def cache_bytes(deployment: Deployment, weights: int, fraction: float | None) -> int:
    """vLLM's fraction is of the whole card, and covers all that the worker holds."""
    fraction = fraction or (1 if _measures_memory() else _DEFAULT_FRACTION)
    others = memory.context_bytes(deployment.launch.cards) + memory.SMALLEST_RESERVE
    return int(fraction * deployment.card.memory_bytes) - others - weights


def _measures_memory() -> bool:
    return _lists("extensible KV cache", "config/cache.py", quote="")


def _lists(name: str, file: str, quote: str = '"') -> bool:
    """An engine that is not installed counts as the newest."""
    return not source.package_folder("vllm") or source.has_text("vllm", quote + name + quote, file)
