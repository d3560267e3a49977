"""Looks for a command that passes the engine's dry run: a user's own, or one for a bare model."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sm12x_plugin.checkpoint import files
from sm12x_plugin.checkpoint.family import family_of
from sm12x_plugin.checkpoint.files import Checkpoint
from sm12x_plugin.commands.base import LOOPBACK, flag_of
from sm12x_plugin.commands.serve import Command
from sm12x_plugin.core.capability import is_spark
from sm12x_plugin.doctor import refusals
from sm12x_plugin.doctor.asker import Asker
from sm12x_plugin.doctor.dry_run.outcome import Outcome, Settings, Step
from sm12x_plugin.doctor.machine import MOST_CARDS, Cards
from sm12x_plugin.doctor.trap import Severity, Trap

PLUGIN = "--plugin", "sm12x"
# With room for less, a model does not count as fitting, nor is a drafter worth its memory.
_SHORTEST_CONTEXT, _CONTEXT_WITH_DRAFTS = 4096, 32_768
# Above this, a Spark has too little left for its system.
_HIGHEST_SPARK_FRACTION = 0.9
_ABOUT_SHARDS = re.compile(r"(?i)(divisible|multiples?) (by|of)|partition|ep.size|moe|expert")


@dataclass
class Plan:
    """A command and its outcome. The traps say how it came to be, or why it does not start."""

    command: Command
    outcome: Outcome
    traps: list[Trap] = field(default_factory=list)
    # The outcome without the plugin.
    stock: Outcome | None = None

    @property
    def passes(self) -> bool:
        return self.outcome.failure is None

    def holds(self, tokens: int) -> bool:
        memory = self.outcome.memory
        return self.passes and memory is not None and (memory.cache_tokens or 0) >= tokens


class Change(NamedTuple):
    """A change to a command that may get it past a refusal."""

    trap: str
    remedy: str
    command: Command


class Planner:
    """Plans for one engine. A user's command names the checkpoint once the engine has parsed it."""

    def __init__(self, asker: Asker, cards: Cards, checkpoint: Checkpoint | None) -> None:
        self._asker, self._cards, self.checkpoint = asker, cards, checkpoint
        self._is_spark = is_spark(asker.machine.card.capability)

    def for_a_command(self, given: Command) -> Plan:
        """Change the user's command only as far as it takes to start. Raises CheckpointError."""
        has_flag = PLUGIN[0] in map(flag_of, given.arguments)
        command = given if has_flag else given.plus(*PLUGIN)
        outcome, stock = self._asker.ask("your command", command, with_stock=True)
        if (read := outcome.settings) is None:
            return self._judged(Plan(command, outcome))
        self.checkpoint = self.checkpoint or files.load(read.model, read.revision)
        plan = self._judged(self._mended(*self._suited_to_the_machine(command, read)))
        if plan.stock and not has_flag:
            # A variable or a YAML file may turn the plugin on.
            is_on = bool(stock.settings and stock.settings.has_plugin)
            is_needed = plan.stock.failure is not None and not is_on
            if not is_needed:
                plan.command = plan.command.without(PLUGIN[0])
            problem = "The command does not turn the plugin on. This report is of one that does."
            severity = Severity.CHANGE if is_needed else Severity.ADVICE
            trap = Trap("plugin-not-enabled", problem, "Add --plugin sm12x", severity)
            plan.traps += [trap] * (not is_on)
        if plan.stock:
            plan.traps += self._missing_flags(plan.command, read)
        return plan

    def for_a_model(self, start: Command, tp_size: int | None) -> Plan:
        """Write a command from `start`, which has the model. By default, on the fewest cards."""
        plan = self._at_size(start, tp_size) if tp_size else self._on_the_fewest_cards(start)
        # These are doctor's own changes, to a command that the user has yet to see.
        plan.traps = [
            trap if trap.name == "too-few-cards" else trap._replace(severity=Severity.ADVICE)
            for trap in plan.traps
        ]
        return self._judged(plan)

    def _on_the_fewest_cards(self, start: Command) -> Plan:
        assert self.checkpoint is not None
        heads = self.checkpoint.model.config.count("num_attention_heads") or 0
        most = MOST_CARDS if self._cards.are_unlimited else len(self._cards.each)
        sizes = [size for size in range(1, most + 1) if heads % size == 0]
        plan = self._at_size(start, sizes.pop(0))
        needed = refusals.cards_needed(plan.outcome, self._asker.machine)
        # No number of ranks gets past what stops one, unless that is memory.
        if plan.outcome.failure is None or plan.outcome.failure.step is Step.MEMORY:
            for size in [size for size in sizes if size >= needed] or sizes[-1:]:
                if plan.holds(_SHORTEST_CONTEXT):
                    break
                plan = self._at_size(start, size)
        return plan

    def _at_size(self, start: Command, size: int) -> Plan:
        """Try the fullest command first, and then do without what is refused."""
        assert self.checkpoint is not None
        cli, model = start.cli, self.checkpoint.model
        bare = start.plus(*PLUGIN, cli.TP_SIZE, str(size), "--host", LOOPBACK)
        bare = bare.plus(*(cli.FRACTION, str(cli.SPARK_FRACTION)) * self._is_spark)
        bare, traps = self._on_enough_nodes(bare.plus(*cli.offloading(model)), size)
        traps *= self._cards.are_here and not self._is_spark
        tools, reasoning = cli.parsers(family_of(self.checkpoint))
        drafts, why = cli.speculation(model), f"{size} card{'s' * (size > 1)}"
        plan = self._mended(bare.plus(*drafts, *tools, *reasoning), traps, why)
        failure = plan.outcome.failure
        if failure and failure.step is Step.CONFIG and "parser" in failure.message:
            tools = reasoning = ()  # An older release may lack them.
            plan = self._mended(bare.plus(*drafts), traps, why)
        if plan.passes and not plan.holds(_CONTEXT_WITH_DRAFTS) and self._higher_fraction(plan):
            bare = bare.setting(cli.FRACTION, self._higher_fraction(plan))
            plan = self._mended(bare.plus(*drafts, *tools, *reasoning), traps, f"more of {why}")
        is_too_large = refusals.cards_needed(plan.outcome, self._asker.machine) > size
        failure, memory = plan.outcome.failure, plan.outcome.memory
        # An engine that has no drafter for a model may build all of the model again.
        is_whole = memory and memory.draft > 0.9 * memory.weight_bytes
        if not drafts or is_too_large or (plan.holds(_CONTEXT_WITH_DRAFTS) and not is_whole):
            return plan
        plain = self._mended(bare.plus(*tools, *reasoning), traps, f"{why}, without drafts")
        problem, remedy = "it leaves too little room for the KV cache.", "Use more cards."
        if is_whole or (failure and failure.step is not Step.MEMORY):
            problem = "the engine has none for it." if is_whole or not failure else failure.message
            remedy = "A later release of the engine may run it."
        trap = Trap("no-drafts", f"The checkpoint's drafter is left out: {problem}", remedy)
        plain.traps += [trap] * plain.passes
        return plain

    def _suited_to_the_machine(
        self, command: Command, read: Settings
    ) -> tuple[Command, list[Trap]]:
        """Make the changes that no engine would ask for."""
        traps: list[Trap] = []
        if read.nodes == 1 and not read.has_ray:
            command, traps = self._on_enough_nodes(command, read.world_size)
        if self._is_spark and (read.memory_fraction or 0) > _HIGHEST_SPARK_FRACTION:
            flag, safe = command.cli.FRACTION, command.cli.SPARK_FRACTION
            command = command.setting(flag, safe)
            problem = f"At {flag} {read.memory_fraction}, a Spark's system runs out of memory."
            traps.append(Trap("unified-memory", problem, f"Use {safe}.", Severity.CHANGE))
        return command, traps

    def _on_enough_nodes(self, command: Command, ranks: int) -> tuple[Command, list[Trap]]:
        a_node = self._asker.machine.cards
        if ranks <= a_node or not (self._is_spark or self._cards.are_here):
            return command, []
        nodes = -(-ranks // a_node)
        problem = f"It is to run on {ranks} cards, and a machine has {a_node}."
        remedy = f"Use {nodes} machines, each with its own command."
        trap = Trap("too-few-cards", problem, remedy, Severity.CHANGE)
        return command._replace(nodes=nodes), [trap]

    def _mended(self, command: Command, traps: list[Trap], why: str = "a changed command") -> Plan:
        """Return the command's plan, or that of the first change that gets it past a refusal."""
        (outcome,) = self._asker.ask(why, command)
        plan = Plan(command, outcome, list(traps))
        for change in self._changes(plan):
            (changed,) = self._asker.ask("a change to that", change.command)
            problem = self._refusal(plan).problem if outcome.failure else self._wrong_drafter(plan)
            trap = Trap(change.trap, problem or "", change.remedy, Severity.CHANGE)
            if (mended := Plan(change.command, changed, [*traps, trap])).holds(_SHORTEST_CONTEXT):
                return mended
        return plan

    def _changes(self, plan: Plan) -> Iterator[Change]:
        command, read, failure = plan.command, plan.outcome.settings, plan.outcome.failure
        if read is None or self.checkpoint is None or (failure and not failure.is_refusal):
            return
        cli, model = command.cli, self.checkpoint.model
        if self._wrong_drafter(plan):
            words = cli.speculation(model)
            own = command.without(*cli.SPECULATION).plus(*words)
            yield Change("wrong-drafter", f"Use {shlex.join(words)}", own)
        if failure is None:
            return
        words = cli.FEWER_REQUESTS
        if failure.step is not Step.CONFIG and words[0][2:] in failure.message.replace("_", "-"):
            yield Change("too-many-requests", f"Use {shlex.join(words)}", command.setting(*words))
        if failure.step is Step.MEMORY:
            yield from self._changes_for_memory(plan, read)
        elif model.experts and read.tp_size > 1 and not read.has_expert_parallelism:
            words = cli.expert_parallelism(read.tp_size)
            if _ABOUT_SHARDS.search(failure.message):
                yield Change("uneven-shards", f"Pass {shlex.join(words)}", command.plus(*words))

    def _changes_for_memory(self, plan: Plan, read: Settings) -> Iterator[Change]:
        assert self.checkpoint is not None
        command, cli = plan.command, plan.command.cli
        words = cli.offloading(self.checkpoint.model)
        if words and words[0] not in command.arguments:
            yield Change("tables-on-the-card", f"Pass {shlex.join(words)}", command.plus(*words))
        if refusals.cards_needed(plan.outcome, self._asker.machine) > read.tp_size * read.pp_size:
            return
        fitted = shlex.join(cli.FITTED_CONTEXT) if read.context_length else ""
        if fitted:
            command = command.setting(*cli.FITTED_CONTEXT)
            yield Change("context-too-long", f"Use {fitted}, or more cards.", command)
        if highest := self._higher_fraction(plan):
            remedy = f"Use {cli.FRACTION} {highest} {fitted}".strip()
            yield Change("low-memory-fraction", remedy, command.setting(cli.FRACTION, highest))
        elif read.memory_fraction and not (cli.HIGHEST_FRACTION or self._is_spark):
            remedy = f"Leave out {cli.FRACTION}, which the plugin then chooses."
            yield Change("low-memory-fraction", remedy, command.without(cli.FRACTION))

    def _higher_fraction(self, plan: Plan) -> float | None:
        """Return the highest memory fraction that is safe, if the plan's is lower."""
        cli, memory = plan.command.cli, plan.outcome.memory
        highest = cli.SPARK_FRACTION if self._is_spark else cli.HIGHEST_FRACTION
        is_lower = highest and memory and memory.fraction and round(memory.fraction, 3) < highest
        return highest if is_lower else None

    def _wrong_drafter(self, plan: Plan) -> str | None:
        """Return a trap for MTP on a DSpark checkpoint, which the engines would try to build."""
        read, model = plan.outcome.settings, self.checkpoint and self.checkpoint.model
        is_wrong = read and read.has_mtp and model and model.dspark_tokens
        if is_wrong and "dspark" not in plan.outcome.drafter.lower():
            return "The checkpoint's drafter is DSpark, and not MTP."
        return None

    def _missing_flags(self, command: Command, read: Settings) -> Iterator[Trap]:
        assert self.checkpoint is not None
        tools, reasoning = command.cli.parsers(family_of(self.checkpoint))
        for purpose, has, words in (
            (
                "speculative decoding",
                read.has_drafts,
                command.cli.speculation(self.checkpoint.model),
            ),
            ("tool calls", read.has_tool_parser, tools),
            ("reasoning apart from the answer", read.has_reasoning_parser, reasoning),
        ):
            if words and not has:
                problem = f"The command does without {purpose}."
                yield Trap("missing-flag", problem, f"Add {shlex.join(words)}, and ask again.")

    def _refusal(self, plan: Plan) -> Trap:
        title = plan.command.cli.engine.title
        return refusals.trap_of(title, plan.outcome, self._asker.machine, self.checkpoint)

    def _judged(self, plan: Plan) -> Plan:
        """Add what stops the plan, or else what the engine would do without the plugin."""
        title, cards, read = plan.command.cli.engine.title, self._cards, plan.outcome.settings
        if (
            read
            and read.world_size > len(cards.each)
            and not (cards.are_unlimited or cards.are_here)
        ):
            problem = f"It is to run on {read.world_size} cards, and has {len(cards.each)}."
            plan.traps = [Trap("too-few-cards", problem, "Use fewer ranks.", Severity.FATAL)]
        elif misread := refusals.misread_format(title, plan.outcome, self.checkpoint):
            plan.traps = [misread]
        elif not plan.passes:
            plan.traps = [self._refusal(plan)]
        elif wrong := self._wrong_drafter(plan):
            remedy = "Use DSpark on more cards, or no drafter."
            plan.traps = [Trap("wrong-drafter", wrong, remedy, Severity.FATAL)]
        else:
            _, plan.stock = self._asker.ask(
                "the same without the plugin", plan.command, with_stock=True
            )
        return plan
