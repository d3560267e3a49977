"""The ops that are checked, timed and tuned."""

import functools
from collections.abc import Callable
from typing import Any

from sm12x_plugin.core.layers import LayerSpec
from sm12x_plugin.linear.op import LinearOp
from sm12x_plugin.moe.op import MoeOp
from sm12x_plugin.runtime.op import Op

_OPS: dict[str, Callable[[Any], Op]] = {"moe": MoeOp.of, "linear": LinearOp.of}


@functools.cache
def op_for(layer: LayerSpec) -> Op:
    return _OPS[layer.op](layer)
