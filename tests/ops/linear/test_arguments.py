import pytest
import torch

from sm12x_plugin import fp8_linear
from sm12x_plugin.ops.linear.spec import LinearSpec
from sm12x_plugin.runtime.dtypes import FP8
from tests.layers import DEVICE
from tests.support.linears import arguments, exact_call


def named(tokens=6, dtype=torch.bfloat16, shape=LinearSpec(128, 128)):  # noqa: B008
    return arguments(exact_call(shape, tokens, dtype))


def ones(*size, dtype=torch.float32):
    return torch.ones(size, device=DEVICE).to(dtype)


def test_leading_axes_are_any():
    call = named() | {"row_scale": torch.arange(6.0, device=DEVICE)}
    flat = fp8_linear(**call)
    x = call["x"].view(2, 3, 128)
    for factors in (
        call["row_scale"],
        call["row_scale"].view(2, 3),
        call["row_scale"].view(2, 3, 1),
    ):
        assert torch.equal(fp8_linear(**call | dict(x=x, row_scale=factors)), flat.view(2, 3, 128))
    assert torch.equal(fp8_linear(**call | dict(x=x[0, 1], row_scale=ones())), flat[1])
    assert fp8_linear(**call | dict(x=x[:, :0], row_scale=None)).shape == (2, 0, 128)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_strided_tensors(groups, dtype):
    call = named(dtype=dtype, shape=LinearSpec(136, 256, groups=groups))
    expected = fp8_linear(**call)

    def padded(tensor):
        wider = tensor.new_zeros(*tensor.shape[:-1], tensor.shape[-1] + 3)
        return wider[..., 1:-2].copy_(tensor)

    def transposed(tensor):
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)

    for change in (padded, transposed):
        changed = {
            n: change(call[n]) for n in ("x", "weight_scale", "x_scale") if call[n] is not None
        }
        out = change(torch.zeros_like(expected))
        assert fp8_linear(**call | changed | dict(weight=padded(call["weight"]), out=out)) is out
        assert torch.equal(out, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_out_may_lie_over_x(dtype):
    call = named(dtype=dtype, shape=LinearSpec(128, 128 * 2 // dtype.itemsize))
    expected = fp8_linear(**call)
    assert torch.equal(fp8_linear(**call, out=call["x"].view(torch.bfloat16)), expected)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        (dict(x=[1.0]), TypeError, "x is a list"),
        (dict(x=ones(6, 128)), TypeError, "x has dtype torch.float32"),
        (dict(x=ones(6, 64, dtype=torch.bfloat16)), ValueError, r"expected \[..., 128\]"),
        (dict(x=ones(dtype=torch.bfloat16)), ValueError, "x has shape"),
        (dict(x=ones(1, 128, dtype=torch.bfloat16).expand(2**24 + 1, 128)), ValueError, "at most"),
        (dict(x=ones(6, 128, dtype=FP8)), TypeError, "x_scale is a NoneType"),
        (dict(x=ones(6, 128, dtype=FP8), x_scale=ones(6)), ValueError, r"x_scale .* \[6, 1\]"),
        (dict(x_scale=ones(6, 1)), ValueError, "x_scale is given"),
        (dict(weight=ones(128, 128)), TypeError, "weight has dtype"),
        (dict(weight=ones(128, dtype=FP8)), ValueError, "weight has shape"),
        (dict(weight=ones(0, 128, dtype=FP8)), ValueError, "weight has 0 rows"),
        (dict(weight=ones(128, 128, dtype=FP8).T), ValueError, "last stride"),
        (dict(weight=ones(128, 128, dtype=FP8).to("meta")), ValueError, "weight is on meta"),
        (dict(weight_scale=ones(1, 1, dtype=torch.bfloat16)), TypeError, "weight_scale has dtype"),
        (dict(block_shape=(64, 64)), ValueError, r"\[2, 2\] with block_shape=\(64, 64\)"),
        (dict(block_shape=(1, 128)), ValueError, "block_shape is"),
        (dict(block_shape=None), ValueError, "block_shape is None"),
        (dict(bias=ones(127)), ValueError, "bias has shape"),
        (dict(row_scale=ones(5)), ValueError, "row_scale has shape"),
        (dict(row_scale=2.0), TypeError, "row_scale is a float"),
        (dict(out=ones(6, 128, dtype=torch.float16)), TypeError, "out has dtype"),
        (dict(out=ones(1, 128, dtype=torch.bfloat16).expand(6, 128)), ValueError, "overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named_and_nothing_is_written(changes, error, words):
    out = ones(6, 128, dtype=torch.bfloat16)
    with pytest.raises(error, match=words):
        fp8_linear(**named() | dict(out=out) | changes)
    assert (out == 1).all()
