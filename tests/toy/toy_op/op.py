from collections import namedtuple

import torch

from sm12x_plugin.ops.table import TableOp, Tensors, TensorSpec
from sm12x_plugin.runtime.launch import Launch
from toy_op.kernels import store_kernel

Plan = namedtuple("Plan", "warps")


class StoreOp(TableOp):
    Weights = namedtuple("Weights", "cache")
    Batch = namedtuple("Batch", "keys slots")
    Outputs = namedtuple("Outputs", "largest")
    mutates = ("cache",)
    tolerance = 0

    def tensors(self, tokens):
        width, indices = self.spec.width, TensorSpec(torch.int32, (tokens,))
        return Tensors(
            weights={"cache": TensorSpec(torch.float32, (self.spec.context, width))},
            batch={"keys": TensorSpec(torch.float32, (tokens, width)), "slots": indices},
            outputs={"largest": indices},
        )

    def plans(self, device):
        return ((self.spec.max_tokens, Plan(4)),)

    def is_sound(self, plan, device, most_tokens):
        return plan.warps in (2, 4, 8)

    def build(self, plan, device, weights, batch, out):
        arguments = weights._asdict() | batch._asdict() | out._asdict()
        arguments |= {"WIDTH": self.spec.width, "num_warps": plan.warps}
        return [Launch(store_kernel, len(batch.keys), arguments)]

    def reference(self, weights, batch, plan=None):
        weights.cache[batch.slots] = batch.keys
        return self.Outputs(batch.keys.argmax(1).int())

    def sample(self, name, like, generator):
        if name != "slots":
            return super().sample(name, like, generator)
        slots = torch.randperm(self.spec.context, generator=generator, device=generator.device)
        return slots[: like.shape[0]].int()
