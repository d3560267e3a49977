"""`pytest --as-sm120`: a Hopper card runs the code that Triton generates for sm_120.

Everything down to the PTX is the target's. Each instruction that Hopper lacks is then replaced
by what the PTX manual says that it does. So only ptxas and the silicon go untested. Times mean
nothing here.
"""

import re

SHARED_MEMORY = 101_376
_STATEMENT = re.compile(r"\b((?:mma|add|sub|mul|fma|min|max)(?:\.[\w:]+)+)\s+([^;]+);")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s]+")


def _block(declarations, steps):
    return f"{{ {declarations}; {'; '.join(steps)}; }}"


def _items(vector):
    return _OPERAND.findall(vector[1:-1])


def _scaled_mma(opcode, d, a, b, c, a_scales, a_choice, b_scales, b_choice):
    """The plain product, times 2 to the sum of a row's and a column's exponents."""
    assert opcode.endswith("scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0"), opcode
    (a_byte, a_pair), (b_byte, b_thread) = (map(int, _items(c)) for c in (a_choice, b_choice))
    steps = [
        "mov.u32 lane, %laneid",
        "mov.b32 nought, 0",
        "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {p0, p1, p2, p3}, "
        f"{a}, {b}, {{nought, nought, nought, nought}}",
    ]
    for n in (0, 1):
        steps += [
            # The scales of a thread's two rows are with a pair of threads in its own quad.
            "and.b32 owner, lane, 28",
            f"or.b32 owner, owner, {2 * a_pair + n}",
            f"shfl.sync.idx.b32 row{n}, {a_scales}, owner, 31, -1",
            f"bfe.u32 row{n}, row{n}, {8 * a_byte}, 8",
            # Column j's is with a thread of quad j.
            "and.b32 owner, lane, 3",
            f"mad.lo.u32 owner, owner, 8, {4 * n + b_thread}",
            f"shfl.sync.idx.b32 col{n}, {b_scales}, owner, 31, -1",
            f"bfe.u32 col{n}, col{n}, {8 * b_byte}, 8",
        ]
    for n, (result, addend) in enumerate(zip(_items(d), _items(c), strict=True)):
        row, column = f"row{n // 2}", f"col{n % 2}"
        steps += [
            # The sum may be past a float's range, so it is applied in halves.
            f"add.u32 rest, {row}, {column}",
            "shr.u32 half, rest, 1",
            "sub.u32 rest, rest, half",
            "shl.b32 half, half, 23",
            "shl.b32 rest, rest, 23",
            f"max.u32 owner, {row}, {column}",
            "setp.eq.u32 is_nan, owner, 255",
            "selp.b32 half, 0x7fffffff, half, is_nan",
            f"mul.rn.f32 p{n}, p{n}, half",
            f"fma.rn.f32 {result}, p{n}, rest, {addend}",
        ]
    registers = ".reg .b32 lane, nought, owner, half, rest, row<2>, col<2>, p<4>; .reg .pred is_nan"
    return _block(registers, steps)


def _fp4_mma(opcode, d, a, b, c, a_scales, a_choice, b_scales, b_choice):
    """Four float16 products of the values times their scales, which float16 holds exactly.

    A word has eight columns of one row, and both operands take them in the same order.
    """
    assert opcode.endswith("scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"), opcode
    (_, a_pair), (_, b_thread) = (map(int, _items(choice)) for choice in (a_choice, b_choice))
    steps = ["mov.u32 lane, %laneid", "mov.b32 unit, 0x74007400"]
    steps += [f"mov.b32 sum{n}, {addend}" for n, addend in enumerate(_items(c))]
    for half in (0, 1):
        for name, word, scales, owner in (
            ("top", _items(a)[2 * half], a_scales, 2 * a_pair),
            ("low", _items(a)[2 * half + 1], a_scales, 2 * a_pair + 1),
            ("col", _items(b)[half], b_scales, b_thread),
        ):
            steps += [
                "and.b32 bits, lane, 28",
                f"or.b32 bits, bits, {owner}",
                f"shfl.sync.idx.b32 scale, {scales}, bits, 31, -1",
                # Two threads of a quad share a group of 16 columns.
                "bfe.u32 bits, lane, 1, 1",
                f"mad.lo.u32 bits, bits, 0x11, {0x22 * half}",
                "prmt.b32 scale, scale, scale, bits",
                "cvt.u16.u32 twice, scale",
                "cvt.rn.f16x2.e4m3x2 scale, twice",
            ]
            for n in range(4):
                steps += [
                    f"shr.u32 bits, {word}, {4 * n}",
                    f"and.b32 {name}{n}, bits, 0x00070007",
                    "and.b32 bits, bits, 0x00080008",
                    f"mad.lo.u32 {name}{n}, bits, 8, {name}{n}",
                    f"shl.b32 {name}{n}, {name}{n}, 9",
                    f"mul.rn.f16x2 {name}{n}, {name}{n}, unit",
                    f"mul.rn.f16x2 {name}{n}, {name}{n}, scale",
                ]
        steps += [
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {sum0, sum1, sum2, sum3}, "
            f"{{top{n}, low{n}, top{n + 1}, low{n + 1}}}, {{col{n}, col{n + 1}}}, "
            "{sum0, sum1, sum2, sum3}"
            for n in (0, 2)
        ]
    steps += [f"mov.b32 {result}, sum{n}" for n, result in enumerate(_items(d))]
    registers = ".reg .b32 lane, unit, bits, scale, top<4>, low<4>, col<4>, sum<4>; .reg .b16 twice"
    return _block(registers, steps)


def _two_at_once(opcode, result, *operands):
    steps = []
    for n, operand in enumerate(operands):
        steps += [f"mov.b64 both, {operand}", f"mov.b64 {{even{n}, odd{n}}}, both"]
    for half in ("even", "odd"):
        inputs = ", ".join(f"{half}{n}" for n in range(len(operands)))
        steps.append(f"{opcode.removesuffix('x2')} {half}0, {inputs}")
    steps.append(f"mov.b64 {result}, {{even0, odd0}}")
    return _block(".reg .b64 both; .reg .b32 even<3>, odd<3>", steps)


def _of_three(opcode, result, first, second, third):
    steps = f"{opcode} best, {first}, {second}", f"{opcode} {result}, best, {third}"
    return _block(".reg .b32 best", steps)


def _from_16_bits(opcode, result, *operands):
    """All operands but the last are narrow."""
    wide, _, narrow = opcode.rpartition(".")
    steps = [f"cvt.f32.{narrow} wide{n}, {operand}" for n, operand in enumerate(operands[:-1])]
    inputs = [f"wide{n}" for n in range(len(steps))]
    return _block(
        ".reg .b32 wide<2>", [*steps, f"{wide} {', '.join([result, *inputs, operands[-1]])}"]
    )


def _for_hopper(statement):
    opcode, operands = statement[1], _OPERAND.findall(statement[2])
    if "block_scale" in opcode:
        return (_fp4_mma if "e2m1" in opcode else _scaled_mma)(opcode, *operands)
    if opcode.endswith(".f32x2"):
        return _two_at_once(opcode, *operands)
    if opcode.startswith(("min", "max")) and len(operands) == 4:
        return _of_three(opcode, *operands)
    if opcode.endswith((".f32.f16", ".f32.bf16")) and not opcode.startswith("mma"):
        return _from_16_bits(opcode, *operands)
    return statement[0]


def for_hopper(ptx):
    return re.sub(r"(?m)^\.target \w+", ".target sm_90a", _STATEMENT.sub(_for_hopper, ptx))


def assemble_for_hopper():
    from triton.backends.nvidia.compiler import CUDABackend

    make_cubin = CUDABackend.make_cubin

    def for_sm90(self, ptx, metadata, options, capability):
        assert metadata["shared"] <= SHARED_MEMORY, "an sm_120 card would refuse this kernel"
        return make_cubin(self, for_hopper(ptx), metadata, options, 90)

    CUDABackend.make_cubin = for_sm90


def install(cache):
    """Before any kernel compiles. `cache` keeps these builds from those for a real sm_120."""
    import triton
    from triton.backends.compiler import GPUTarget

    from sm12x_plugin.runtime import device

    triton.knobs.cache.dir = str(cache)
    assemble_for_hopper()
    triton.runtime.driver.active.get_current_target = lambda: GPUTarget("cuda", 120, 32)
    with_tuning = device._with_tuning
    device._with_tuning = lambda real: with_tuning(
        device.describe((12, 0), real.sm_count, triton.__version__)
    )
