"""Which of a test's cases CI runs when. pyproject.toml describes the markers."""

import pytest


def tiered(cases, always, newest=()):
    """Cases that are in neither list are exhaustive, and run only if asked for."""

    def marks(case):
        if case in always:
            return ()
        return pytest.mark.newest if case in newest else pytest.mark.exhaustive

    return [pytest.param(case, marks=marks(case)) for case in cases]
