"""Triton's interpreter spends a third of its time building the same few types. Build each once.

Only descriptions of types are kept, never values. `sm12x check` runs without this.
"""

import triton.language as tl
from triton.runtime import interpreter

_stock_numpy_type = interpreter._get_np_dtype
_stock_block_type = tl.block_type.__init__
_stock_tensor = tl.tensor.__init__
_numpy_types, _block_fields, _tensor_fields = {}, {}, {}


def _numpy_type(dtype):
    if dtype.name not in _numpy_types:
        _numpy_types[dtype.name] = _stock_numpy_type(dtype)
    return _numpy_types[dtype.name]


def _block_type(self, element_ty, shape):
    key = element_ty.name, *shape
    if fields := _block_fields.get(key):
        vars(self).update(fields)
    else:
        _stock_block_type(self, element_ty, shape)
        _block_fields[key] = vars(self).copy()


def _tensor(self, handle, type):
    if fields := _tensor_fields.get(type.name):
        vars(self).update(fields, handle=handle)
    else:
        _stock_tensor(self, handle, type)
        _tensor_fields[type.name] = vars(self) | {"handle": None}


def remember_types():
    interpreter._get_np_dtype = _numpy_type
    tl.block_type.__init__ = _block_type
    tl.tensor.__init__ = _tensor
