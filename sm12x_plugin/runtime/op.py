"""Registers functions as torch custom ops, which `torch.compile` calls without tracing."""

from collections.abc import Callable
from typing import Any

import torch

# `torch.library.custom_op` costs tens of microseconds a call; a plain definition does not.
_library = torch.library.Library("sm12x", "FRAGMENT")


def custom_op(
    name: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    mutates: tuple[str, ...] = (),
) -> Any:
    """`fake` returns tensors like `function`'s, without computing them."""
    _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sm12x::{name}", fake, lib=_library)
    return getattr(torch.ops.sm12x, name).default
