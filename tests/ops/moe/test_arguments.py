"""A wrong argument raises an error that names it and says what was expected."""

import pytest
import torch

from sm12x_plugin.ops.moe.spec import MoeSpec
from sm12x_plugin.runtime.dtypes import FP8
from tests.layers import DEVICE, arguments, call, exact_case


def zeros(*size, dtype=torch.float32):
    return torch.zeros((), dtype=dtype, device=DEVICE).expand(size)


def strided(tensor):
    return tensor.new_empty((*tensor.shape, 2))[..., 0]


TENSORS = ["w13", "w2", "topk_weights", "topk_ids", "w13_scale", "w2_scale", "expert_map", "out"]
WRONG = [
    *[(name, "float64", lambda t: t.double()) for name in ["x", *TENSORS]],
    *[(name, "rank", lambda t: t[None]) for name in ["x", *TENSORS]],
    *[(name, "list", lambda t: [1]) for name in ["x", *TENSORS]],
    *[(name, "device", lambda t: t.to("meta")) for name in TENSORS],
    *[(name, "stride", strided) for name in ["x", *TENSORS] if "scale" not in name],
    *[(name, "rows", lambda t: t[:, :-1]) for name in ["w13", "w2", "w13_scale", "w2_scale"]],
    ("x", "too wide", lambda t: t.new_empty(3, 65537)),
    ("w2", "no experts", lambda t: t[:0]),
    ("w2", "too many experts", lambda t: zeros(16385, 256, 128, dtype=FP8)),
    ("w13", "fewer experts", lambda t: t[:-1]),
    ("w13_scale", "per tensor", lambda t: zeros(4)),
    ("w13_scale", "per channel", lambda t: zeros(4, 256, 1)),
    ("w2_scale", "transposed", lambda t: t.mT),
    ("w2_scale", "missing", lambda t: None),
    ("topk_ids", "fewer tokens", lambda t: t[:-1]),
    ("topk_ids", "no slots", lambda t: t[:, :0]),
    ("topk_ids", "too many slots", lambda t: t.new_empty(3, 257)),
    ("topk_weights", "fewer slots", lambda t: t[:, :1]),
    ("topk_weights", "missing", lambda t: None),
    ("expert_map", "empty", lambda t: t[:0]),
    ("out", "other 16-bit type", lambda t: t.half()),
    ("out", "overlapping rows", lambda t: t[:1].expand(3, -1)),
    ("a1_scale", "with blocks", lambda _: zeros()),
    ("per_token", "string", lambda _: "no"),
    ("activation", "unknown", lambda _: "relu"),
    *[("block_shape", str(b), lambda _, b=b: b) for b in [(128,), (1, 64), (256, 128), 128, "ab"]],
    *[("swiglu_limit", str(v), lambda _, v=v: v) for v in [0, -1.0, float("nan"), "7", True]],
    ("swiglu_alpha", "tensor", lambda _: zeros(4)),
    ("swiglu_beta", "infinite", lambda _: float("inf")),
]


@pytest.mark.parametrize(
    ("name", "spoil"), [pytest.param(name, spoil, id=f"{name}-{how}") for name, how, spoil in WRONG]
)
def test_a_wrong_argument_is_named_and_nothing_is_written(name, spoil):
    layer, batch = exact_case(MoeSpec(4, 2, 256, 128, global_experts=8), "block", 3)
    out = torch.ones_like(batch.x)
    given = arguments(layer, batch) | {"out": out}
    with pytest.raises((TypeError, ValueError), match=rf"^{name} .*; expected \S"):
        call(layer, batch, **{"out": out, name: spoil(given[name])})
    assert (out == 1).all()


@pytest.mark.parametrize("name", ["topk_ids", "topk_weights", "w2_scale"])
def test_out_may_lie_beside_another_argument_but_not_over_it(name):
    layer, batch = exact_case(MoeSpec(4, 2, 256, 128), "block", 3)
    tensor, memory = arguments(layer, batch)[name], batch.x.new_zeros(4, 256)
    moved = memory[0].view(tensor.dtype)[: tensor.numel()].view(tensor.shape).copy_(tensor)
    with pytest.raises(ValueError, match=f"out overlaps {name}; expected"):
        call(layer, batch, out=memory[:3], **{name: moved})
    assert torch.equal(call(layer, batch, out=memory[1:], **{name: moved}), call(layer, batch))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w13_scale": zeros(4, 2)}, r"w13_scale has shape \[4, 2\]; expected \[4\] or \[4, 256\]"),
        ({"w2_scale": zeros(4, 2, 1)}, "w2_scale .* with block_shape=None"),
        ({"a1_scale": zeros(4)}, r"a1_scale has shape \[4\]"),
        ({"a2_scale": 0.5}, "a2_scale is a float"),
        ({"activation": "gelu", "swiglu_limit": 7.0}, "swiglu_limit .* with activation 'gelu'"),
        ({"activation": "gelu_tanh", "swiglu_alpha": 1.7}, "swiglu_alpha .* 'gelu_tanh'"),
    ],
)
def test_arguments_that_do_not_fit_together(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*exact_case(MoeSpec(4, 2, 256, 128), "static", 3), **changes)
