"""Reads and writes `sglang serve` commands, for doctor."""

import re
from collections.abc import Iterator, Sequence

from sm12x_plugin.checkpoint.family import family_of
from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.checkpoint.matrices import draft_count, dspark_tokens
from sm12x_plugin.core.capability import is_spark
from sm12x_plugin.engines import command, source
from sm12x_plugin.engines.command import Asked, Extra, Load
from sm12x_plugin.engines.sglang import compat
from sm12x_plugin.engines.sglang.memory import halfway
from sm12x_plugin.policy import memory
from sm12x_plugin.policy.deployment import Deployment, Launch

PROGRAM = re.compile(r"sglang serve|python[\d.]* -m sglang\.launch_server")
# The words before the model: as a user has them, and after `python -m`.
SERVE, SERVER = ("sglang", "serve", "--model-path"), ("sglang.launch_server", "--model-path")
# Flags that doctor does not follow, and that change the kernels, or the memory too.
OTHER_KERNELS = re.compile(r"--(.*(runner|gemm|attention|prefill|decode|a2a)-backend|dtype)")
OTHER_MEMORY = re.compile(
    r"--(quantization|config|json-model-override-args|max-total-tokens|.*offload.*"
    r"|dp|.*(dp|cp|(data|context)-parallel)-size|enable-dp-attention|ep-num-redundant-experts)"
)
SPECULATES = re.compile(r"--speculative-algo.*")
NEEDS_WHOLE_CONTEXT = False

_VALUED = {
    "model": "--model-path --model",
    "ranks": "--tp-size --tensor-parallel-size --tp",
    "stages": "--pp-size --pipeline-parallel-size",
    "expert_groups": "--ep-size --expert-parallel-size --ep",
    "nodes": "--nnodes",
    "node": "--node-rank",
    "head": "--dist-init-addr --nccl-init-addr",
    "context": "--context-length",
    "fraction": "--mem-fraction-static",
    "cache_dtype": "--kv-cache-dtype",
}
_SWITCHES = {"trusts_code": "--trust-remote-code"}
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
_DRAFTING_TYPES = re.compile(r"deepseek_v(3|32|4)|glm_moe_dsa|glm4_moe|qwen3_5.*")
# One chain of drafts: DeepSeek-V4 takes no tree.
_MTP = (
    "--speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-eagle-topk 1 "
    "--speculative-num-draft-tokens 3"
)
# What SGLang's own default keeps out of the fraction on a large card.
_LARGEST_RESERVE = 10 * memory.GIB


def read(words: Sequence[str]) -> Asked:
    """`words` follow the program's. Raises ValueError."""
    found = command.take(words, _VALUED, _SWITCHES)
    return command.asked(found)


def write(deployment: Deployment, node: int = 0) -> list[str]:
    checkpoint, launch = deployment.checkpoint, deployment.launch
    words = ["sglang", "serve", "--model-path", checkpoint.name, "--plugin", "sm12x"]
    words += ["--tp-size", str(launch.ranks)]
    words += ["--revision", checkpoint.revision] if checkpoint.revision else []
    fields = "stages", "context", "fraction", "cache_dtype", "expert_groups"
    words += command.spell(launch, _VALUED, *fields)
    words += ["--trust-remote-code"] * launch.trusts_code
    if launch.nodes > 1:
        words += ["--nnodes", str(launch.nodes), "--node-rank", str(node)]
        words += ["--dist-init-addr", launch.head or f"{command.HEAD}:20000"]
    return [*words, *launch.rest]


def client(url: str, model: str, served: str, flags: Sequence[str], load: Load) -> list[str]:
    """For a server with these flags. The name of a file for its results is to follow."""
    found = command.take([model, *flags], {"model": "--model", "tokenizer": "--tokenizer-path"}, {})
    module = "server_traffic" if compat.ENGINE.is_among(">=1") else "serving"
    return [
        *(f"sglang.benchmark.{module}", "--backend", "sglang", "--base-url", url),
        *("--model", model, "--tokenizer", found.get("tokenizer", model)),
        *("--dataset-name", "random-ids", "--tokenize-prompt", "--random-range-ratio=1"),
        *(
            *load.flags(),
            "--warmup-requests=0",
            "--disable-tqdm",
            "--output-details",
            "--output-file",
        ),
    ]


def expert_parallel_flags(launch: Launch) -> tuple[str, ...]:
    return "--ep-size", str(launch.ranks)


def extras(checkpoint: Checkpoint) -> Iterator[Extra]:
    """Yield the model's parsers, and a place for tables that vLLM keeps on the host by default."""
    has_tables = checkpoint.model.config.get("engram_layer_ids")
    if has_tables and _lists("engram_config", "srt/arg_groups/field_order.py"):
        yield Extra("Engram's tables in host memory", ("--engram-config", '{"placement":"cpu"}'))
    tools, reasoning = _PARSERS.get(family_of(checkpoint) or "", (None, None))
    if tools and _lists(tools, "srt/function_call/*parser*.py"):
        yield Extra("tool calls", ("--tool-call-parser", tools))
    if reasoning and _lists(reasoning, "srt/parser/reasoning_parser*.py"):
        yield Extra("reasoning apart from the answer", ("--reasoning-parser", reasoning))


def speculation(deployment: Deployment) -> tuple[str, ...]:
    model = deployment.model
    if dspark_tokens(model):
        return "--speculative-algorithm", "DSPARK"
    drafts = draft_count(model) and _DRAFTING_TYPES.fullmatch(model.outer_type)
    return tuple(_MTP.split()) if drafts else ()


def fraction(deployment: Deployment, weights: int, wanted_cache: float) -> float | None:
    """Always one, as SGLang's default moves with a dozen flags and ignores the weights."""
    usable = _usable(deployment)
    found = max(halfway(weights, usable), 1 - _LARGEST_RESERVE / usable)
    if is_spark(deployment.capability):
        found = min(found, memory.UNIFIED_SHARE - memory.SMALLEST_RESERVE / usable)
    return round(found, 3)


def cache_bytes(deployment: Deployment, weights: int, fraction: float | None) -> int:
    """SGLang's fraction is of what is free at the start, and covers the weights and the cache."""
    return int((fraction or 0) * _usable(deployment)) - weights


def _usable(deployment: Deployment) -> int:
    return deployment.card.memory_bytes - memory.context_bytes(deployment.launch.cards)


def _lists(name: str, files: str) -> bool:
    """An engine that is not installed counts as the newest."""
    return not source.package_folder("sglang") or source.has_text("sglang", f'"{name}"', files)
