"""Registers functions as torch ops, so that `torch.compile` keeps each as one call."""

from collections.abc import Callable
from typing import Any

import torch

# `torch.library.custom_op` costs tens of microseconds a call; a plain definition does not.
_library = torch.library.Library("sm12x", "FRAGMENT")


def custom_op(schema: str, function: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `function`. `fake` returns tensors like its results, without computing them."""
    name = _library.define(schema)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sm12x::{name}", fake, lib=_library)
    return getattr(torch.ops.sm12x, name).default
