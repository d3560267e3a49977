"""What a dry run is asked, and what it finds."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from sm12x_plugin.core.capability import Card

# The ops whose layers are modules of an engine's model. It calls the others as functions.
MODULE_OPS = "moe", "moe_block", "linear"
UNQUANTIZED = "unquantized"


class Machine(NamedTuple):
    """One node of the cards that are faked."""

    card: Card
    cards: int


class Request(NamedTuple):
    # The words after `vllm serve` or `sglang serve`.
    arguments: tuple[str, ...]
    # Ignore --plugin and SM12X_PLUGIN, to see what the engine does alone.
    is_stock: bool = False
    pipeline_stage: int = 0


class Step(enum.StrEnum):
    """The steps of a start, in their order. Each completes "while it ..."."""

    IMPORT = "was imported"
    CONFIG = "checked the command and the config"
    BUILD = "built the model"
    LOAD = "loaded the tensors"
    MEMORY = "planned its memory"
    ATTENTION = "set up attention"


class Failure(NamedTuple):
    step: Step
    message: str
    # The engine would stop a real start too. Otherwise it was the dry run that broke.
    is_refusal: bool


class Settings(NamedTuple):
    """The command as the engine's parser read it."""

    model: str
    revision: str | None
    tp_size: int
    pp_size: int
    # The GPUs of all replicas.
    world_size: int
    nodes: int
    has_plugin: bool
    has_expert_parallelism: bool
    # Ray finds the other nodes itself.
    has_ray: bool
    has_drafts: bool
    # The drafts come from the checkpoint's own layers for multi-token prediction.
    has_mtp: bool
    has_tool_parser: bool
    has_reasoning_parser: bool
    # The rest is None where the command leaves it to the engine.
    memory_fraction: float | None
    context_length: int | None


class Layer(NamedTuple):
    name: str
    # "dense", or else its op.
    kind: str
    format: str
    kernel: str
    weight_bytes: int = 0
    # The plugin's reason for taking the layer or leaving it.
    why: str = ""


@dataclass
class Memory:
    """The bytes that one rank holds, and the tokens that its KV cache has room for."""

    # By part and format.
    weights: dict[tuple[str, str], int] = field(default_factory=dict)
    draft: int = 0
    host: int = 0
    # The rest is None until the engine has planned its cache.
    fraction: float | None = None
    cache: int | None = None
    cache_tokens: int | None = None
    context_length: int | None = None

    @property
    def weight_bytes(self) -> int:
        return sum(self.weights.values())


@dataclass
class Outcome:
    """All that is known of a start, as far as it came."""

    failure: Failure | None = None
    settings: Settings | None = None
    layers: list[Layer] = field(default_factory=list)
    # The name of the draft model's class.
    drafter: str = ""
    memory: Memory | None = None
    # The checkpoint's tensor names went through the engine's loader.
    has_checked_tensors: bool = False
    # The variables that the engine and the plugin set, and the plugin's lines in the log.
    variables: dict[str, str] = field(default_factory=dict)
    log: list[str] = field(default_factory=list)
