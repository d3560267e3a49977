"""A finding of doctor's, and the verdict that a set of them makes."""

import enum
from collections.abc import Iterable
from typing import NamedTuple


class Severity(enum.StrEnum):
    # It cannot start.
    FATAL = "fatal"
    # Doctor cannot tell whether it starts.
    UNKNOWN = "unknown"
    # It starts once the remedy is applied. One that is a flag is in doctor's command.
    CHANGE = "change"
    ADVICE = "advice"
    # Only without the plugin.
    REMOVED = "removed"


class Trap(NamedTuple):
    name: str
    problem: str
    remedy: str
    severity: Severity = Severity.ADVICE


STARTS = "starts"
# The gravest first.
VERDICTS = {
    Severity.FATAL: "cannot start",
    Severity.UNKNOWN: "not known",
    Severity.CHANGE: "starts with changes",
}


def verdict_of(traps: Iterable[Trap]) -> str:
    severities = {trap.severity for trap in traps}
    return next((words for severity, words in VERDICTS.items() if severity in severities), STARTS)
