"""A call as the op's internals see it: always grouped, a plain layer being one group."""

from typing import NamedTuple

import torch

from sm12x_plugin.core.formats import WeightFormat
from sm12x_plugin.core.layers import LinearSpec


class Batch(NamedTuple):
    """The part of a call that has a row for each token."""

    x: torch.Tensor
    x_scale: torch.Tensor | None = None
    row_scale: torch.Tensor | None = None


class LinearArgs(NamedTuple):
    x: torch.Tensor  # [T, G, K]
    weight: torch.Tensor  # [G, N, K]
    weight_scale: torch.Tensor  # [G, N / block rows, K / block columns]
    format: WeightFormat
    x_scale: torch.Tensor | None = None  # [T, G, K / block columns]
    bias: torch.Tensor | None = None  # [G, N]
    row_scale: torch.Tensor | None = None  # [T, G]

    @property
    def spec(self) -> LinearSpec:
        groups, n, k = self.weight.shape
        return LinearSpec(n, k, self.format, groups)

    def as_grouped(self) -> "LinearArgs":
        """From the public call's shapes. Copies only a tensor that the kernels cannot stride."""
        weight, weight_scale = self.weight, self.weight_scale
        if weight.dim() == 2:
            weight, weight_scale = weight[None], weight_scale[None]
        groups, n, k = weight.shape
        x = self.x.reshape(-1, groups, k)
        x_scale, bias, row_scale = self.x_scale, self.bias, self.row_scale
        return LinearArgs(
            x if x.stride(2) == 1 else x.contiguous(),
            weight,
            weight_scale,
            self.format,
            None if x_scale is None else x_scale.reshape(len(x), groups, x_scale.shape[-1]),
            None if bias is None else bias.reshape(groups, n).contiguous(),
            None if row_scale is None else row_scale.reshape(len(x), groups).contiguous(),
        )

    def on(self, batch: Batch) -> "LinearArgs":
        return self._replace(**batch._asdict())

    def first_tokens(self, count: int) -> "LinearArgs":
        by_token = {name: getattr(self, name) for name in Batch._fields}
        return self._replace(**{name: t[:count] for name, t in by_token.items() if t is not None})

    def new_output(self, dtype: torch.dtype) -> torch.Tensor:
        """For a call in either form."""
        return self.x.new_empty((*self.x.shape[:-1], self.weight.shape[-2]), dtype=dtype)

    @property
    def natural_dtype(self) -> torch.dtype:
        return self.x.dtype if self.x_scale is None else torch.bfloat16


def group_stride(rows: torch.Tensor) -> int:
    """An axis of one has any stride, and Triton would compile for each."""
    return rows.stride(1) if rows.shape[1] > 1 else 0
