"""From what a user asked for to a command that starts, or to the reasons that none does."""

import functools
import shlex
from collections.abc import Iterator, Sequence
from types import ModuleType

from sm12x_plugin.core import settings
from sm12x_plugin.core.capability import is_spark
from sm12x_plugin.doctor import shards, traps
from sm12x_plugin.doctor.budget import SHORTEST_CONTEXT, Budget, budget_of
from sm12x_plugin.doctor.machine import Cards
from sm12x_plugin.engines.command import Extra
from sm12x_plugin.policy.deployment import NONE, OURS, Deployment, Severity, Trap
from sm12x_plugin.policy.memory import GIB, UNIFIED_SHARE

UNCHECKED_MEMORY = "unchecked-memory"
# The sizes that are tried, where the user gives none.
_SIZES = range(1, 17)
# Speculative decoding is not worth a context shorter than this.
_CONTEXT_WITH_DRAFTS = 32_768
# How far off the rule of thumb for activations and CUDA may well be.
_MARGIN = 2 * GIB


def smallest_size(engines: Sequence[ModuleType], deployment: Deployment, cards: Cards) -> int:
    """The fewest ranks that suit the most engines. Without any that fit, the most that divide."""
    sizes = _SIZES if cards.are_unlimited else range(1, len(cards.each) + 1)
    suited, dividing = {}, [1]
    for size in sizes:
        tried = [_attempt(engine, deployment.launched(ranks=size)) for engine in engines]
        budgets = [budget for divides, budget in tried if divides]
        dividing += [size] * bool(budgets)
        known = [budget for budget in budgets if budget and budget.context is not None]
        suited[size] = sum(budget.holds(SHORTEST_CONTEXT) for budget in known)
        if suited[size] == len(engines) or (cards.are_unlimited and budgets and not known):
            return size
    best = max(suited, key=suited.__getitem__)
    return best if suited[best] else dividing[-1]


def _attempt(engine: ModuleType, deployment: Deployment) -> tuple[bool, Budget | None]:
    severities = {trap.severity for trap in shards.check(engine, deployment)}
    if Severity.FATAL in severities:
        return False, None
    if Severity.CHANGE in severities:
        deployment = deployment.launched(expert_groups=deployment.ranks)
    return True, budget_of(engine, deployment)


class Plan:
    """One engine's. `deployments` has one for each kind of card, and all get the same launch.

    A user's own command is changed only as far as it takes to start. Doctor's own gets the extras.
    """

    def __init__(
        self, engine: ModuleType, deployments: Sequence[Deployment], cards: Cards, is_users: bool
    ) -> None:
        self._engine, self._is_users, self.deployments = engine, is_users, list(deployments)
        self._asked = self._smallest
        self.traps = [*self._spread(cards), *self._divide(), *self._check_model()]
        if all(trap.name != "uneven-heads" for trap in self.traps):
            self.traps += self._fit()
        if all(trap.severity != Severity.FATAL for trap in self.traps):
            self.traps += [*self._add_extras(), *traps.of_links(self._smallest, cards)]
        self.budget = budget_of(engine, self._smallest)
        if self.budget:
            self._change(fraction=self.budget.fraction)
        for deployment in self.deployments:
            self.traps += [*traps.of_deployment(engine, deployment), *engine.traps(deployment)]
        if not (self._asked.launch.has_plugin or settings.is_on(settings.PLUGIN)):
            problem = "The command does not turn the plugin on. This report is of one that does."
            severity = Severity.CHANGE if self._needs_plugin() else Severity.ADVICE
            self.traps.append(Trap("plugin-not-enabled", problem, "Add --plugin sm12x", severity))

    def commands(self) -> list[list[str]]:
        """One for each node."""
        first = self.deployments[0]
        return [self._engine.COMMAND.write(first, node) for node in range(first.launch.nodes)]

    @property
    def _smallest(self) -> Deployment:
        return smallest_of(self.deployments)

    def _change(self, **changes: object) -> None:
        self.deployments = [deployment.launched(**changes) for deployment in self.deployments]

    @functools.cached_property
    def _other_size(self) -> str:
        plain = self._asked.launched(stages=1, expert_groups=1, fraction=None)
        for size in _SIZES:
            divides, budget = _attempt(self._engine, plain.launched(ranks=size))
            if divides and (budget is None or budget.context is None):
                return f"It divides over {size} of these cards, with --tp {size}, if they hold it."
            if divides and budget and budget.holds(SHORTEST_CONTEXT):
                return f"It starts on {size} of these cards, with --tp {size}."
        return f"Nor does it start on up to {_SIZES[-1]} of these cards, without pipeline stages."

    def _needs_plugin(self) -> bool:
        """To start at all: for a kernel, a gate, a compiler, or a default that leaves room."""
        launch, command = self._asked.launch, self._engine.COMMAND
        limit = launch.context if command.NEEDS_WHOLE_CONTEXT else launch.fraction
        if self.budget and not (limit or self.budget.is_whole_context):
            return True
        removed = {trap.name for trap in self.traps if trap.severity == Severity.REMOVED}
        return bool(removed & {"indexer-needs-nvcc", "no-attention-backend"}) or any(
            pick.without_plugin == NONE or pick.with_plugin not in (pick.without_plugin, OURS)
            for pick in self._engine.picks(self._asked)
        )

    def _spread(self, cards: Cards) -> Iterator[Trap]:
        launch, count = self._asked.launch, len(cards.each)
        a_node = (
            1 if is_spark(self._asked.capability) else count if cards.are_here else launch.cards
        )
        nodes = max(launch.nodes, -(-launch.cards // a_node))
        problem = f"It is to run on {launch.cards} cards, and has {count}"
        is_short = launch.cards > count and not (cards.are_unlimited or cards.are_here)
        if is_short or launch.cards % nodes:
            yield Trap("too-few-cards", f"{problem}.", "Use fewer ranks.", Severity.FATAL)
        elif nodes > launch.nodes:
            self._change(nodes=nodes)
            if cards.are_here or self._is_users:
                problem = f"{problem} here." if cards.are_here else "A DGX Spark has one GPU."
                remedy = f"Use {nodes} machines, each with its own command."
                yield Trap("too-few-cards", problem, remedy, Severity.CHANGE)

    def _divide(self) -> Iterator[Trap]:
        found = [trap for each in self.deployments for trap in shards.check(self._engine, each)]
        if any(trap.severity == Severity.CHANGE for trap in found):
            self._change(expert_groups=self._asked.ranks)
        return (trap._replace(remedy=trap.remedy or self._other_size) for trap in found)

    def _check_model(self) -> Iterator[Trap]:
        for trap in traps.of_architecture(self._engine, self._asked):
            if trap.name == traps.REMOTE_CODE:
                self._change(trusts_code=True)
            yield trap

    def _fit(self) -> Iterator[Trap]:
        launch, card = self._smallest.launch, self._smallest.card
        if is_spark(card.capability):
            is_risky = self._is_users and (launch.fraction or 1) > UNIFIED_SHARE
            yield Trap(
                "unified-memory",
                "A DGX Spark's GPU shares its memory with the system, which hangs if it runs out.",
                f"Keep the memory fraction at {UNIFIED_SHARE} or less, and close other programs.",
                Severity.CHANGE if is_risky else Severity.ADVICE,
            )
            self._change(fraction=None if is_risky else launch.fraction)
        if (budget := budget_of(self._engine, self._smallest)) is None or not card.memory_bytes:
            problem = "Doctor has no estimate of memory for this card, layout, format or command."
            remedy = "Compare the size of the weights' files with the cards' memory."
            yield Trap(UNCHECKED_MEMORY, problem, remedy)
            return
        wanted = self._smallest.launch.context or SHORTEST_CONTEXT
        own = budget_of(self._engine, self._smallest.launched(fraction=None)) or budget
        held = f"{(budget.weight_bytes + budget.draft) / GIB:.1f} GiB"
        if not own.holds(min(wanted, SHORTEST_CONTEXT)):
            problem = (
                f"Its weights take {held} a card, which leaves no room for a KV cache and "
                f"activations in {card.memory_bytes / GIB:.1f} GiB."
            )
            remedy = "Leave out speculative decoding." if budget.draft else self._other_size
            yield Trap("does-not-fit", problem, remedy, Severity.FATAL)
        elif not budget.holds(min(wanted, SHORTEST_CONTEXT)):
            self._change(fraction=None)
            problem = f"A memory fraction of {budget.fraction} is too low for {held} of weights."
            remedy = f"Use {own.fraction or 'the default'}."
            yield Trap("low-memory-fraction", problem, remedy, Severity.CHANGE)
            yield from self._fit_context(own)
        else:
            yield from self._fit_context(budget)

    def _fit_context(self, budget: Budget) -> Iterator[Trap]:
        if budget.cache is not None and budget.cache < _MARGIN:
            yield Trap(
                "tight-fit",
                f"Only {budget.cache / GIB:.1f} GiB or so are left for the KV cache.",
                "If it runs out of memory, lower the largest batch, or add cards.",
            )
        if (wanted := self._asked.launch.context) and not budget.holds(wanted):
            shorter = (budget.context or 0) // 1024 * 1024
            problem = f"The KV cache has room for about {shorter:,} tokens, not {wanted:,}."
            remedy = f"Use a context of {shorter}, or more cards."
            if self._engine.COMMAND.NEEDS_WHOLE_CONTEXT:
                self._change(context=shorter)
            severity = (
                Severity.CHANGE if self._engine.COMMAND.NEEDS_WHOLE_CONTEXT else Severity.ADVICE
            )
            yield Trap("context-too-long", problem, remedy, severity)

    def _add_extras(self) -> Iterator[Trap]:
        command, given = self._engine.COMMAND, self._asked.launch.flags()
        extras = [e for e in command.extras(self._asked.checkpoint) if e.words[0] not in given]
        drafting = command.speculation(self._asked) if self._asked.launch.stages == 1 else ()
        if drafting and not any(map(command.SPECULATES.fullmatch, given)):
            tried = self._smallest.launched(rest=(*self._smallest.launch.rest, *drafting))
            budget = budget_of(self._engine, tried)
            if budget is None or budget.holds(tried.launch.context or _CONTEXT_WITH_DRAFTS):
                extras.insert(0, Extra("speculative decoding with the model's own layer", drafting))
            else:
                problem = f"Speculative decoding's {budget.draft / GIB:.1f} GiB do not fit."
                yield Trap("no-room-for-drafts", problem, "Use more cards.")
        for purpose, words in extras:
            if self._is_users:
                problem = f"The command does without {purpose}."
                yield Trap("missing-flag", problem, f"Add {shlex.join(words)}")
            else:
                self._change(rest=(*self._smallest.launch.rest, *words))


def smallest_of(deployments: Sequence[Deployment]) -> Deployment:
    """The card with the least memory sets the limit. One of unknown memory is passed over."""
    return min(deployments, key=lambda deployment: deployment.card.memory_bytes or float("inf"))
