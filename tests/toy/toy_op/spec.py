from dataclasses import dataclass

from sm12x_plugin.core.spec import Case


@dataclass(frozen=True)
class StoreSpec:
    op, format, max_tokens = "store", None, 8

    width: int
    context: int

    @property
    def key(self):
        return f"store W={self.width} context={self.context}"

    @classmethod
    def from_model(cls, model, ranks):
        yield cls(model.hidden // ranks, 64), "keys"

    @classmethod
    def examples(cls, full_size):
        return {"store": Case(cls(4096 if full_size else 32, 64))}

    def why_unsupported(self):
        return "the width is no power of two" if self.width & (self.width - 1) else None
