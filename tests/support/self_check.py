"""For tests that build layers of real size, whose self-check would take the interpreter hours."""

import contextlib
from unittest import mock


def skipping_the_self_check():
    return mock.patch(
        "sm12x_plugin.engines.dispatch.CheckedPlans.why_check_fails", return_value=None
    )


@contextlib.contextmanager
def running_no_dense_kernel():
    """A layer on `meta` is still validated, and chosen."""
    proof = "sm12x_plugin.engines.proof.Proof"
    with (
        mock.patch(f"{proof}._check", lambda self, _: {plan: plan for _, plan in self.schedule}),
        mock.patch(f"{proof}._why_engine_disagrees", return_value=None),
        mock.patch("sm12x_plugin.linear.op.execute"),
    ):
        yield
