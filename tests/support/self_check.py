"""For tests that build layers of real size, whose self-check would take the interpreter hours."""

from unittest import mock


def skipping_the_self_check():
    return mock.patch("sm12x_plugin.engines.trial.why_check_fails", return_value=None)
