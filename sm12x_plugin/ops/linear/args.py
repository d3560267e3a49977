"""A call as the op's internals see it: always grouped, a plain layer being one group."""

from typing import NamedTuple

import torch

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.arguments import expect_whole_words
from sm12x_plugin.runtime.dtypes import UE8M0_DTYPES, holds_words


class Batch(NamedTuple):
    """The part of a call that has a row for each token."""

    x: torch.Tensor
    x_scale: torch.Tensor | None = None
    row_scale: torch.Tensor | None = None


class LinearArgs(NamedTuple):
    x: torch.Tensor  # [T, G, K]
    weight: torch.Tensor  # [G, N, K]
    # [G, N / block rows, K / block columns]. An engine's may be packed, and then swizzled too.
    weight_scale: torch.Tensor
    format: WeightFormat
    x_scale: torch.Tensor | None = None  # [T, G, K / block columns]
    bias: torch.Tensor | None = None  # [G, N]
    row_scale: torch.Tensor | None = None  # [T, G]
    global_scale: torch.Tensor | None = None  # NVFP4's one value.

    @property
    def spec(self) -> LinearSpec:
        groups, n, width = self.weight.shape
        return LinearSpec(n, self.format.columns_in(width), self.format, groups)

    @property
    def is_swizzled(self) -> bool:
        return self.weight_scale.dim() > self.weight.dim()

    def as_grouped(self) -> "LinearArgs":
        """Reshape a public call. Only a tensor that the kernels cannot stride is copied."""
        weight, weight_scale = self.weight, self.weight_scale
        if self.format.bits < 8:  # Only here is its address known, and not while it is traced.
            expect_whole_words("weight", weight)
        if weight.dim() == 2:
            weight, weight_scale = weight[None], weight_scale[None]
        (groups, n, _), k = weight.shape, self.x.shape[-1]
        x = self.x.reshape(-1, groups, k)
        x_scale, bias, row_scale = self.x_scale, self.bias, self.row_scale
        if x_scale is not None:
            x_scale = x_scale.reshape(len(x), groups, x_scale.shape[-1])
            is_mx_bytes = self.format.microscaled and x_scale.dtype in UE8M0_DTYPES
            if is_mx_bytes and k % 128 == 0 and not holds_words(x_scale):
                x_scale = x_scale.clone(memory_format=torch.contiguous_format)
        return LinearArgs(
            x if x.stride(2) == 1 else x.contiguous(),
            weight,
            weight_scale,
            self.format,
            x_scale,
            None if bias is None else bias.reshape(groups, n).contiguous(),
            None if row_scale is None else row_scale.reshape(len(x), groups).contiguous(),
            self.global_scale,
        )

    def on(self, batch: Batch) -> "LinearArgs":
        return self._replace(**batch._asdict())

    def first_tokens(self, count: int) -> "LinearArgs":
        by_token = {name: getattr(self, name) for name in Batch._fields}
        return self._replace(**{name: t[:count] for name, t in by_token.items() if t is not None})

    def new_output(self, dtype: torch.dtype) -> torch.Tensor:
        """Allocate the result of a call, in its public shape or its grouped one."""
        return self.x.new_empty(size=(*self.x.shape[:-1], self.weight.shape[-2]), dtype=dtype)

    @property
    def natural_dtype(self) -> torch.dtype:
        return self.x.dtype if self.x_scale is None else torch.bfloat16


def group_stride(rows: torch.Tensor) -> int:
    """Return the stride between groups, or 0 for one group, so that Triton compiles only once."""
    return rows.stride(1) if rows.shape[1] > 1 else 0
