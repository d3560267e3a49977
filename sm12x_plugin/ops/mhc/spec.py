"""Describes DeepSeek-V4's hyper-connections, and finds them in a model's config."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

from sm12x_plugin.checkpoint.model import Model
from sm12x_plugin.core.spec import Case

MHC_STREAMS, MHC_COLUMNS = 4, 64
# One program holds a token's streams.
MAX_MHC_WIDTH = 8192
# A token's weights for the next sublayer's input and output, and between streams.
LOGITS = MHC_STREAMS * (2 + MHC_STREAMS)


@dataclass(frozen=True)
class MhcSpec:
    """DeepSeek-V4's hyper-connections between two sublayers."""

    op, format, max_tokens = "mhc", None, sys.maxsize

    hidden: int
    # As in V4.1, where a sublayer's input is mixed by the weights of the one before.
    delayed: bool = False

    def __str__(self) -> str:
        return f"mHC (H={self.hidden}{', delayed' * self.delayed})"

    @property
    def key(self) -> str:
        return f"mhc H={self.hidden}{' delayed' * self.delayed}"

    @classmethod
    def from_model(cls, model: Model, ranks: int) -> Iterator[tuple["MhcSpec", str]]:
        if model.is_v4 and model.hidden and model.config.count("hc_mult") == MHC_STREAMS:
            yield cls(model.hidden, delayed=model.is_v41), "hyper-connections"

    @classmethod
    def examples(cls, full_size: bool) -> dict[str, Case]:
        return {
            "mhc": Case(cls(4096 if full_size else 64)),
            "mhc-delayed": Case(cls(5120 if full_size else 64, delayed=True)),
        }

    def why_unsupported(self) -> str | None:
        if self.hidden > MAX_MHC_WIDTH or self.hidden % MHC_COLUMNS:
            expected = f"a multiple of {MHC_COLUMNS}, up to {MAX_MHC_WIDTH}"
            return f"the hidden size is {self.hidden}, and the kernels take {expected}"
        return None
