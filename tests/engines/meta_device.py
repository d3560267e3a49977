"""Lets an engine build one rank of a model with no card and no other ranks."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore


def _names_a_card(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _CardIsMeta(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].to("meta")
        if function is torch.Tensor.to:
            args = ["meta" if _names_a_card(value) else value for value in args]
        if _names_a_card(kwargs.get("device")) or isinstance(kwargs.get("device"), int):
            kwargs["device"] = "meta"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)


class _Handle:
    """A stream or an event."""

    cuda_stream = 0

    def __init__(self, *args, **kwargs):
        pass

    @staticmethod
    def priority_range():
        return 0, -1


@contextlib.contextmanager
def rank_0_on_meta(ranks):
    """For a process of its own: the fake group and the fake streams stay."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    new_group = dist.new_group
    dist.new_group = lambda ranks=None, *_, **__: new_group(ranks, backend="fake")
    torch.Stream = torch.Event = torch.cuda.Stream = torch.cuda.Event = _Handle
    torch.cuda.current_stream = _Handle
    torch.accelerator.current_device_index = lambda: 0
    with torch.device("meta"), _CardIsMeta():
        yield


@contextlib.contextmanager
def without_values():
    """For an engine's step after loading, whose checks on scales then find nothing."""
    with (
        mock.patch("torch.allclose"),
        mock.patch("torch.unique", lambda scales: scales.flatten()[:1]),
        mock.patch("torch.isnan", lambda _: torch.zeros((), device="cpu")),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor),
    ):
        yield
