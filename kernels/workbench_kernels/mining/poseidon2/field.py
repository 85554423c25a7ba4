"""Arithmetic modulo p = 2^64 - 2^32 + 1 on the GPU, as carry chains in PTX.

With B = 2^32, B^2 = B - 1 and B^3 = -1 (mod p), so reducing takes no division. Values come in three forms:

- an *element* is any uint64, not necessarily below p;
- a *product* is four 32-bit words w0..w3, least significant first;
- *limbs* are two uint64, low + high * B, far below 2^52, so that many can be summed with no thought of carries.

Everything here is exact except `reduce`, which leaves out the correction of a borrow that comes once in 2^32 products.
It returns a *witness* word that equals ALARM whenever that happened; callers keep the largest.
Nothing else can overflow. In the external layer a limb starts below 3 * B and a row sums to 28, so with a constant it
stays below 2^39. In the internal layer, a constant that `is_narrow` gives a product with no w3 to borrow.

Each chain is spelled so that ptxas fuses it: a product and the sum after it into one IMAD.WIDE, and two carries into
one IADD3.X. The counts in the comments are those instructions, "wide" and "adds". `plain` has the same in Python.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench_kernels import ptx
from workbench_kernels.mining.poseidon2 import plain
from workbench_kernels.mining.poseidon2.constants import P

ALARM = np.uint32(0xFFFFFFFF)
_P = np.uint64(P)

words = ptx.instruction("mov.b64 {$0, $1}, $2;", "u32 u32", "u64", plain=plain.words)
join = ptx.instruction("mov.b64 $0, {$1, $2};", "u64", "u32 u32", plain=plain.join)
following = ptx.instruction("add.u32 $0, $1, 1;", "u32", "u32", plain=lambda x: x + 1)
larger = ptx.instruction("max.u32 $0, $1, $2;", "u32", "u32 u32", plain=lambda x, y: max(x, y))


def _chain(steps: str, returns: str, takes: str, equivalent: Callable[..., Any]) -> Any:
    registers = ".reg .b32 a0, a1, b0, b1, w0, w1, w2, w3, m0, m1, c; .reg .b64 x, y; .reg .pred clear;"
    return ptx.instruction(f"{{ {registers} {' '.join(steps.split())} }}", returns, takes, plain=equivalent)


# (a, b, low, high) -> the product a * b + low + high * B, if no word of b is within 16 of B. 4 wide, 3 adds.
_PRODUCT = """
    mov.b64 {a0, a1}, $4;  mov.b64 {b0, b1}, $5;
    %s
    mul.wide.u32 x, a1, b1;  mov.b64 {w2, w3}, x;
    mad.lo.cc.u32 m0, a1, b0, m0;  madc.hi.cc.u32 m1, a1, b0, m1;  addc.u32 w3, w3, 0;
    add.cc.u32 $1, w1, m0;  addc.cc.u32 $2, w2, m1;  addc.u32 $3, w3, 0;  mov.b32 $0, w0;
"""
product = _chain(
    _PRODUCT % "mul.wide.u32 x, a0, b0;  mov.b64 {w0, w1}, x;  mul.wide.u32 y, a0, b1;  mov.b64 {m0, m1}, y;",
    "u32 u32 u32 u32",
    "u64 u64",
    plain.product,
)
product_plus = _chain(
    _PRODUCT
    % """mov.b64 {w0, w1}, $6;  mad.lo.cc.u32 w0, a0, b0, w0;  madc.hi.u32 w1, a0, b0, w1;
         mov.b64 {m0, m1}, $7;  mad.lo.cc.u32 m0, a0, b1, m0;  madc.hi.u32 m1, a0, b1, m1;""",
    "u32 u32 u32 u32",
    "u64 u64 u64 u64",
    plain.product_plus,
)

# a -> the product a * a. The cross term is doubled by shifting. 3 wide, 3 adds.
square = _chain(
    """
    mov.b64 {a0, a1}, $4;
    mul.wide.u32 x, a0, a0;  mov.b64 {w0, w1}, x;
    mul.wide.u32 y, a0, a1;  mov.b64 {m0, m1}, y;
    shf.l.wrap.b32 w2, m0, m1, 1;  shr.u32 w3, m1, 31;  shl.b32 m0, m0, 1;
    add.cc.u32 w1, w1, m0;  madc.lo.cc.u32 w2, a1, a1, w2;  madc.hi.u32 w3, a1, a1, w3;
    mov.b32 $0, w0;  mov.b32 $1, w1;  mov.b32 $2, w2;  mov.b32 $3, w3;
    """,
    "u32 u32 u32 u32",
    "u64",
    plain.square,
)

# Ends a reduction: (w0, w1) - m0, plus B - 1 for the 2^64 in the carry flag. The carry goes into the high word as it
# is and into the low word inverted; ptxas sees through the inversion and makes 2 adds of all this.
_SETTLE = """
    addc.u32 c, 0, 0;  addc.u32 w1, w1, 0;
    setp.eq.u32 clear, c, 0;  selp.u32 c, 1, 0, clear;  add.cc.u32 c, c, 0xffffffff;
    not.b32 m0, m0;  addc.cc.u32 w0, w0, m0;  addc.u32 w1, w1, 0xffffffff;
    mov.b64 $0, {w0, w1};
"""

# A product -> (element, witness), as (w0, w1) + w2 * (B - 1) - w3. If that is negative, it is above -B, and wraps to
# an element whose high word is ALARM. 1 wide, 2 adds.
reduce = _chain(
    "mov.b32 m0, $5;  mul.wide.u32 x, $4, 0xffffffff;  mov.b64 y, {$2, $3};  add.cc.u64 x, x, y;  mov.b64 {w0, w1}, x;"
    + _SETTLE
    + "mov.b32 $1, w1;",
    "u64 u32",
    "u32 u32 u32 u32",
    plain.reduce,
)

# Limbs -> element. 4 adds.
reduce_limbs = _chain(
    "mov.b64 {w0, w1}, $1;  mov.b64 {m1, m0}, $2;  add.u32 w1, w1, m0;  add.cc.u32 w1, w1, m1;" + _SETTLE,
    "u64",
    "u64 u64",
    plain.reduce_limbs,
)

# (a, b) -> the limbs of a * b + LIMB_BIAS, each below 3 * B. The bias keeps the low limb from going negative.
# 4 wide, 6 adds.
product_limbs = _chain(
    """
    mov.b64 {a0, a1}, $2;  mov.b64 {b0, b1}, $3;
    mul.wide.u32 x, a0, b0;  mov.b64 {w0, w1}, x;
    mul.wide.u32 x, a0, b1;  mov.b64 {m0, m1}, x;
    mul.wide.u32 x, a1, b1;  mov.b64 {w2, w3}, x;
    mad.lo.cc.u32 m0, a1, b0, m0;  madc.hi.cc.u32 m1, a1, b0, m1;  addc.u32 w3, w3, 0;
    add.cc.u32 w2, w2, m1;  addc.u32 w3, w3, 0;
    cvt.u64.u32 x, w0;  mov.b64 y, {w2, 0xffffffff};  sub.u64 x, x, y;  mov.b64 y, {w3, 0xffffffff};  sub.u64 $0, x, y;
    cvt.u64.u32 x, w1;  cvt.u64.u32 y, m0;  add.u64 x, x, y;  cvt.u64.u32 y, w2;  add.u64 $1, x, y;
    """,
    "u64 u64",
    "u64 u64",
    plain.product_limbs,
)

# (a, k, k * B mod p, low, high) -> the element a * k + low + high * B. Taking a's high word times the second constant
# keeps the sum within three words, provided that `is_narrow(k)`. 4 wide, 5 adds.
scale_plus = _chain(
    """
    mov.b64 {a0, a1}, $1;  mov.b64 {b0, b1}, $2;  mov.b64 {w2, w3}, $3;  mov.b64 {w0, w1}, $4;  mov.b64 {m1, m0}, $5;
    mad.lo.cc.u32 m1, a0, b1, m1;  madc.hi.u32 m0, a0, b1, m0;
    mad.lo.cc.u32 m1, a1, w3, m1;  madc.hi.u32 m0, a1, w3, m0;
    mad.lo.cc.u32 w0, a0, b0, w0;  madc.hi.u32 w1, a0, b0, w1;
    mad.lo.cc.u32 w0, a1, w2, w0;  madc.hi.cc.u32 w1, a1, w2, w1;  addc.u32 m0, m0, 0;
    add.cc.u32 w1, w1, m1;  addc.u32 m0, m0, 0;
    add.cc.u32 w1, w1, m0;
    """
    + _SETTLE,
    "u64",
    "u64 u64 u64 u64 u64",
    plain.scale_plus,
)


def is_narrow(factor: int) -> bool:
    """Whether `scale_plus` is exact for this constant, with limbs below 16 * B."""
    return max((factor >> 32) + ((factor << 32) % P >> 32), factor % 2**32) < 2**32 - 32


# Below 2^52 a uint64 has the bits of a subnormal double, and those add exactly as the integers do. That puts sums of
# limbs on the otherwise idle double-precision pipe, at one instruction each instead of two (4% on an H100).
_add_as_doubles = ptx.instruction(
    "{ .reg .f64 a, b; mov.b64 a, $1; mov.b64 b, $2; add.rn.f64 a, a, b; mov.b64 $0, a; }",
    "u64",
    "u64 u64",
    plain=lambda a, b: a + b,
)
_add_twice_as_doubles = ptx.instruction(
    "{ .reg .f64 a, b; mov.b64 a, $1; mov.b64 b, $2; fma.rn.f64 a, b, 0d4000000000000000, a; mov.b64 $0, a; }",
    "u64",
    "u64 u64",
    plain=lambda a, b: a + b + b,
)


def add_limb(a: np.uint64, b: np.uint64, doubles: bool) -> np.uint64:
    return _add_as_doubles(a, b) if doubles else a + b


def add_limb_twice(a: np.uint64, b: np.uint64, doubles: bool) -> np.uint64:
    return _add_twice_as_doubles(a, b) if doubles else a + b + b


def canonical(element: np.uint64) -> np.uint64:
    return element - _P if element >= _P else element
