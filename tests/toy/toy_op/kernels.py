import triton
import triton.language as tl


@triton.jit
def store_kernel(keys, slots, cache, largest, WIDTH: tl.constexpr):
    token, columns = tl.program_id(0), tl.arange(0, WIDTH)
    row = tl.load(keys + token * WIDTH + columns)
    tl.store(cache + tl.load(slots + token) * WIDTH + columns, row)
    tl.store(largest + token, tl.argmax(row, 0))
