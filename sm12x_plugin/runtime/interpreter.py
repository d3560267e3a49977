"""Mends Triton's interpreter, for the whole process. Loaded only under TRITON_INTERPRET=1."""

import dataclasses
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from sm12x_plugin.runtime.dtypes import FP8, FP8_MAX

# Each float type, and the integer type of its width that numpy can hold.
_TORCH_TYPES = {
    tl.float32: (torch.float32, torch.int32),
    tl.float16: (torch.float16, torch.int16),
    tl.bfloat16: (torch.bfloat16, torch.int16),
    tl.float8e4nv: (FP8, torch.int8),
}
_stock_convert = interpreter._convert_float
_stock_binary_op = interpreter.InterpreterBuilder.binary_op
_stock_dot = interpreter.InterpreterBuilder.create_dot
# It has `dot_scaled` from Triton 3.8 on.
_stock_prepare_scaled_operand: Any = getattr(interpreter, "_prepare_dot_scaled_operand", None)
_stock_patch_lang = interpreter._patch_lang
_stock_patch_lang_tensor = interpreter._patch_lang_tensor


def _convert(data: np.ndarray, source: tl.dtype, target: tl.dtype, rounding: Any) -> np.ndarray:
    """Convert as the GPU does.

    The interpreter truncates to bfloat16, loses the carry when it rounds to e4m3, and widens
    e4m3's NaN to 480.
    """
    to_nearest = rounding in (None, interpreter._ir.ROUNDING_MODE.RTNE)
    if not (to_nearest and source in _TORCH_TYPES and target in _TORCH_TYPES):
        return _stock_convert(data, source, target, rounding)
    bits = np.array(data, order="C").view(f"int{source.primitive_bitwidth}")
    values = torch.from_numpy(bits).view(_TORCH_TYPES[source][0]).float()
    if target == tl.float8e4nv:
        values = values.clamp(-FP8_MAX, FP8_MAX)  # The GPU's conversion saturates.
    float_type, bits_type = _TORCH_TYPES[target]
    return values.to(float_type).view(bits_type).numpy().view(f"uint{target.primitive_bitwidth}")


def _fma(_builder: Any, x: Any, y: Any, z: Any) -> Any:
    """Round once. The interpreter rounds the product too."""
    exact = x.data.astype(np.float64) * y.data + z.data
    return interpreter.TensorHandle(exact.astype(z.data.dtype), z.dtype.scalar)


def _widened(operand: Any) -> Any:
    """Return a bfloat16 operand as float32, or the interpreter would compute on its bits."""
    if operand.dtype.scalar != tl.bfloat16:
        return operand
    bits = _convert(operand.data, tl.bfloat16, tl.float32, None)
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


def _dot(builder: Any, lhs: Any, rhs: Any, *rest: Any) -> Any:
    return _stock_dot(builder, _widened(lhs), _widened(rhs), *rest)


def _prepare_scaled_operand(values: Any, scales: Any, *rest: Any, is_rhs: bool) -> np.ndarray:
    """Apply e4m3 scales too. The interpreter takes every scale for UE8M0."""
    if scales is None or scales.dtype.scalar != tl.float8e4nv:
        return _stock_prepare_scaled_operand(values, scales, *rest, is_rhs=is_rhs)
    factors = _convert(scales.data, tl.float8e4nv, tl.float32, None).view(np.float32).repeat(16, -1)
    unscaled = _stock_prepare_scaled_operand(values, None, *rest, is_rhs=is_rhs)
    return unscaled * (factors.T if is_rhs else factors)


def _binary_op(builder: Any, lhs: Any, rhs: Any, op: Any) -> Any:
    """Give a comparison a boolean type, without which Triton 3.9 refuses it as a mask."""
    result = _stock_binary_op(builder, _widened(lhs), _widened(rhs), op)
    if result.data.dtype == bool:
        return interpreter.TensorHandle(result.data, tl.int1)
    if lhs.dtype.scalar == tl.bfloat16:
        bits = _convert(result.data, tl.float32, tl.bfloat16, None)
        return interpreter.TensorHandle(bits, tl.bfloat16)
    return result


def _patch_lang_tensor(tensor: Any, scope: Any) -> None:
    """Let a loop bound be an array. Triton 3.6 calls int() on it, which numpy 2.4 refuses."""
    _stock_patch_lang_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _patch_lang(function: Any) -> Any:
    """Patch the language once. Redoing it at every device function takes a third of the time."""
    if tl.core.is_builtin(tl.load) or tl.core.is_builtin(tl.core.load):
        return _stock_patch_lang(function)
    return interpreter._LangPatchScope()


def patch_interpreter() -> None:
    interpreter._convert_float = _convert
    interpreter.InterpreterBuilder.create_fma = _fma
    interpreter.InterpreterBuilder.binary_op = _binary_op
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter._patch_lang_tensor = _patch_lang_tensor
    interpreter._prepare_dot_scaled_operand = _prepare_scaled_operand
    interpreter._patch_lang = _patch_lang
    # Outside debug mode, overflow checks are computed for every integer sum and then dropped.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
