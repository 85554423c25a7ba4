"""CPU versions of what a kernel takes from CUDA's libraries: mathematics, float atomics and 16-bit arithmetic.

Each is a small function that builds LLVM IR, chosen by the name that Numba-CUDA's code calls.
"""

import ctypes
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from workbench.launch._simulator.state import WARP

Builder: TypeAlias = Any
Value: TypeAlias = Any
Body = Callable[..., Value]  # takes the builder and the arguments, and gives the result

_I16, _I32, _I64, _F32, _F64 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
_LLVM_NAMES = {"fmax": "maxnum", "fmin": "minnum", "fma": "fma", "fma_rn": "fma", "fmaf_rn": "fma"} | {
    name: name for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign")
}
_ROUNDINGS = {"rn": "rint", "rd": "floor", "ru": "ceil", "rz": "trunc"}


def call(builder: Builder, name: str, result: Any, *values: Value) -> Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), values)


def _llvm(builder: Builder, name: str, *values: Value) -> Value:
    return call(builder, f"llvm.{name}.{values[0].type.intrinsic_name}", values[0].type, *values)


def _libm(builder: Builder, name: str, *values: Value) -> Value:
    """For float32 or float64."""
    return call(builder, name + ("f" if values[0].type == _F32 else ""), values[0].type, *values)


def to_integer(builder: Builder, value: Value, kind: Any, signed: bool) -> Value:
    """As on a GPU, what does not fit gives the nearest integer that does, and a narrow type is cut from 32 bits."""
    wide = ir.IntType(max(32, kind.width))
    name = f"llvm.fpto{'s' if signed else 'u'}i.sat.{wide}.{value.type.intrinsic_name}"
    return builder.trunc(call(builder, name, wide, value), kind)


def shift(builder: Builder, operation: str, value: Value, amount: Value) -> Value:
    """A GPU's shift by the width or more moves every bit out, where a CPU's wraps the amount."""
    kind = value.type
    last = kind(kind.width - 1)
    shifted = getattr(builder, operation)(value, _llvm(builder, "umin", amount, last))
    return (
        shifted if operation == "ashr" else builder.select(builder.icmp_unsigned(">", amount, last), kind(0), shifted)
    )


def _high_product(builder: Builder, a: Value, b: Value, signed: bool) -> Value:
    wide, widen = ir.IntType(2 * a.type.width), builder.sext if signed else builder.zext
    return builder.trunc(builder.lshr(builder.mul(widen(a, wide), widen(b, wide)), wide(a.type.width)), a.type)


def _bit_count(builder: Builder, name: str, value: Value) -> Value:
    flags = [] if name == "ctpop" else [ir.IntType(1)(0)]
    return builder.trunc(_llvm(builder, name, value, *flags), _I32)


def _first_set(builder: Builder, value: Value) -> Value:
    position = builder.add(_bit_count(builder, "cttz", value), _I32(1))
    return builder.select(builder.icmp_unsigned("==", value, value.type(0)), _I32(0), position)


def _permute_bytes(builder: Builder, low: Value, high: Value, selectors: Value) -> Value:
    both, result = builder.or_(builder.zext(low, _I64), builder.shl(builder.zext(high, _I64), _I64(32))), _I32(0)
    for place in range(4):
        chosen = builder.zext(builder.and_(builder.lshr(selectors, _I32(4 * place)), _I32(7)), _I64)
        byte = builder.and_(builder.trunc(builder.lshr(both, builder.mul(chosen, _I64(8))), _I32), _I32(0xFF))
        result = builder.or_(result, builder.shl(byte, _I32(8 * place)))
    return result


def _magnitude_is(comparison: str) -> Body:
    def body(b: Builder, x: Value) -> Value:
        return b.zext(b.fcmp_ordered(comparison, _llvm(b, "fabs", x), x.type(float("inf"))), _I32)

    return body


def _sine_and_cosine(b: Builder, x: Value, sine: Value, cosine: Value) -> None:
    b.store(_libm(b, "sin", x), sine)
    b.store(_libm(b, "cos", x), cosine)


# By a pattern for the name in libdevice. Whatever else the C library has is taken from there.
_LIBDEVICE: dict[str, Body] = {
    "[fd]add_rn": lambda b, x, y: b.fadd(x, y),
    "fsub_rn": lambda b, x, y: b.fsub(x, y),
    "[fd]mul_rn": lambda b, x, y: b.fmul(x, y),
    "[fd]div_rn|fast_fdividef": lambda b, x, y: b.fdiv(x, y),
    "[fd]rcp_rn": lambda b, x: b.fdiv(x.type(1), x),
    "[fd]sqrt_rn": lambda b, x: _llvm(b, "sqrt", x),
    "rsqrtf?|frsqrt_rn": lambda b, x: b.fdiv(x.type(1), _llvm(b, "sqrt", x)),
    "rcbrtf?": lambda b, x: b.fdiv(x.type(1), _libm(b, "cbrt", x)),
    "powif?": lambda b, x, n: _libm(b, "pow", x, b.sitofp(n, x.type)),
    "saturatef": lambda b, x: _llvm(b, "minnum", _llvm(b, "maxnum", x, _F32(0)), _F32(1)),
    "normcdff?": lambda b, x: b.fmul(x.type(0.5), _libm(b, "erfc", b.fmul(x, x.type(-(0.5**0.5))))),
    "(fast_)?sincosf?": _sine_and_cosine,
    "isnan[fd]": lambda b, x: b.zext(b.fcmp_unordered("uno", x, x), _I32),
    "isinf[fd]": _magnitude_is("=="),
    "finitef|isfinited": _magnitude_is("<"),
    "signbit[fd]": lambda b, x: b.zext(b.fcmp_ordered("<", _llvm(b, "copysign", x.type(1), x), x.type(0)), _I32),
    "float_as_int|int_as_float|double_as_longlong|longlong_as_double": lambda b, x: b.bitcast(x, _result(b)),
    "(int|ll)2(float|double)_rn": lambda b, x: b.sitofp(x, _result(b)),
    "(uint|ull)2(float|double)_rn": lambda b, x: b.uitofp(x, _result(b)),
    "double2float_rn": lambda b, x: b.fptrunc(x, _F32),
    "float2half_rn": lambda b, x: _narrow(b, "f16", x),
    "half2float": lambda b, x: _widen(b, "f16", x),
    "mul(64)?hi": lambda b, x, y: _high_product(b, x, y, signed=True),
    "umul(64)?hi": lambda b, x, y: _high_product(b, x, y, signed=False),
    "(ll)?max": lambda b, x, y: _llvm(b, "smax", x, y),
    "(ll)?min": lambda b, x, y: _llvm(b, "smin", x, y),
    "u(ll)?max": lambda b, x, y: _llvm(b, "umax", x, y),
    "u(ll)?min": lambda b, x, y: _llvm(b, "umin", x, y),
    "brev(ll)?": lambda b, x: _llvm(b, "bitreverse", x),
    "clz(ll)?": lambda b, x: _bit_count(b, "ctlz", x),
    "popc(ll)?": lambda b, x: _bit_count(b, "ctpop", x),
    "ffs(ll)?": _first_set,
    "byte_perm": _permute_bytes,
}


def _result(builder: Builder) -> Any:
    return builder.function.ftype.return_type


def for_function(name: str) -> Body | None:
    """The body of a function that a kernel calls but does not define, if we have one."""
    if name.startswith("__nv_"):
        return _from_libdevice(name.removeprefix("__nv_"))
    if found := re.match(r"nvvm\.atomic\.load\.(add|inc|dec)\.", name):
        operation = {"add": "fadd", "inc": "uinc_wrap", "dec": "udec_wrap"}[found[1]]
        return lambda b, pointer, value: b.atomic_rmw(operation, pointer, value, "monotonic")
    if name.startswith("nvvm.membar."):
        return lambda b: call(b, "memory_fence", ir.VoidType())
    if name == "nvvm.read.ptx.sreg.warpsize":
        return lambda b: _I32(WARP)
    return _for_16_bits(name)


def _from_libdevice(name: str) -> Body | None:
    for pattern, body in _LIBDEVICE.items():
        if re.fullmatch(pattern, name):
            return body
    if found := re.fullmatch(r"(?:float|double)2(u?)(?:int|ll)_(r[nduz])", name):
        return lambda b, x: to_integer(b, _llvm(b, _ROUNDINGS[found[2]], x), _result(b), signed=not found[1])
    if known := _LLVM_NAMES.get(name) or _LLVM_NAMES.get(name.removesuffix("f")):
        return lambda b, *values: _llvm(b, known, *values)
    name = name.removeprefix("fast_")
    if hasattr(ctypes.CDLL(None), name):
        return lambda b, *values: call(b, name, _result(b), *values)
    return None


def for_assembly(text: str) -> Body | None:
    """The same for the inline PTX that Numba-CUDA writes itself."""
    if found := re.fullmatch(r"cvt(?:\.rni?)?\.([suf]\d+)\.([suf]\d+) \$0, \$1;", text):
        target, source = found.groups()
        if source == "f16" and target[0] == "f":
            return lambda b, x: b.fpext(_widen(b, "f16", x), _result(b))
        if source == "f16":
            return lambda b, x: to_integer(b, _llvm(b, "rint", _widen(b, "f16", x)), _result(b), target[0] == "s")
        if target == "f16":
            return lambda b, x: _narrow(b, "f16", _as_float32(b, x, signed=source[0] == "s"))
    if re.fullmatch(r"ld\.global\.(ca|cg|cs|lu|cv)\.\w+ \$0, \[\$1\];", text):
        return lambda b, pointer: b.load(b.bitcast(pointer, _result(b).as_pointer()))
    if re.fullmatch(r"st\.global\.(cg|cs|wb|wt)\.\w+ \[\$0\], \$1;", text):
        return lambda b, pointer, value: b.store(value, b.bitcast(pointer, value.type.as_pointer()))
    bodies: dict[str, Body] = {
        "activemask.b32 $0;": lambda b: call(b, "active_mask", _I32),
        "mov.u32 $0, %dynamic_smem_size;": lambda b: call(b, "nvvm.read.ptx.sreg.dynamic_smem_size", _I32),
        "mov.u32 $0, %lanemask_lt;": lambda b: b.not_(b.shl(_I32(-1), call(b, "nvvm.read.ptx.sreg.laneid", _I32))),
        "nanosleep.u32 $0;": lambda b, _: call(b, "pause", ir.VoidType()),
        "tanh.approx.f32 $0, $1;": lambda b, x: _libm(b, "tanh", x),
    }
    return bodies.get(text)


# 16-bit floats are 16-bit integers in the IR. Numba-CUDA does their arithmetic in C++ functions, which take pointers.
# Float32 has over twice their precision, so rounding its result again gives the correctly rounded one.


def _widen(b: Builder, form: str, bits: Value) -> Value:
    if form == "f16":
        return b.fpext(b.bitcast(bits, ir.HalfType()), _F32)
    return b.bitcast(b.shl(b.zext(bits, _I32), _I32(16)), _F32)


def _narrow(b: Builder, form: str, value: Value) -> Value:
    if form == "f16":
        return b.bitcast(b.fptrunc(value, ir.HalfType()), _I16)
    bits = b.bitcast(value, _I32)
    nearest_even = b.add(b.add(bits, _I32(0x7FFF)), b.and_(b.lshr(bits, _I32(16)), _I32(1)))
    return b.select(b.fcmp_unordered("uno", value, value), _I16(0x7FFF), b.trunc(b.lshr(nearest_even, _I32(16)), _I16))


def _as_float32(b: Builder, value: Value, *, signed: bool) -> Value:
    """Rounded to odd, so that rounding it again to 16 bits is the same as rounding once."""
    if value.type == _F32:
        return value
    exact = value if value.type == _F64 else (b.sitofp if signed else b.uitofp)(value, _F64)
    nearest = b.fptrunc(exact, _F32)
    back = b.fpext(nearest, _F64)
    is_beyond = b.fcmp_ordered(">", _llvm(b, "fabs", back), _llvm(b, "fabs", exact))
    truncated = b.sub(b.bitcast(nearest, _I32), b.zext(is_beyond, _I32))
    return b.bitcast(b.or_(truncated, b.zext(b.fcmp_ordered("!=", back, exact), _I32)), _F32)


_COMPARISONS = {"eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_OPERATORS = {"pl": "add", "mi": "sub", "ml": "mul", "dv": "div", "ng": "neg"}  # as C++ mangles them
_HALF_FUNCTIONS = {"max": "fmax", "min": "fmin", "abs": "fabs", "rcp": "frcp_rn", "tanh_approx": "tanh"}


def _for_16_bits(symbol: str) -> Body | None:
    form = "bf16" if "bfloat16" in symbol.partition("C1E")[0] else "f16"
    if found := re.search(r"_ZNK?\d+(?:__half|__nv_bfloat16)(C1E|cv)(\w+?)(?:Ev)?_(?:nbst|\d+)$", symbol):
        name, parameters = found.groups()  # a constructor, or a conversion operator
    elif found := re.fullmatch(r"_Z(?:L(\d+))?(\w+)_nbst", symbol):
        length = int(found[1] or 2)  # of a function's name, or of an operator's code
        name, parameters = found[2][:length], found[2][length:]
    else:
        return None
    compute = _on_floats(name, parameters, form)
    if compute is None:
        return None

    def body(b: Builder, result: Value, *pointers: Value) -> Value:
        if name == "C1E":  # a constructor
            result, pointers = pointers[0], pointers[1:]
        # An augmented assignment takes a pointer to its left side too.
        value = compute(b, result.type.pointee, *(b.load(each) for each in pointers))
        if value.type == _F32 and result.type.pointee != _F32:
            value = _narrow(b, form, value)
        b.store(b.zext(value, result.type.pointee) if value.type == ir.IntType(1) else value, result)
        if name[-1] in "LIV":
            b.store(value, pointers[0])
        return _I32(0)

    return body


def _on_floats(name: str, parameters: str, form: str) -> Body | None:
    """A function of the builder, the result's type and the loaded arguments."""
    if "_as_" in name:
        return lambda b, kind, x: x
    if name == "C1E" or re.fullmatch(r"__\w+2(half|bfloat16)(_rn)?", name):
        if source := {"6__half": "f16", "13__nv_bfloat16": "bf16"}.get(parameters):
            return lambda b, kind, x: _widen(b, source, x)
        is_number = parameters in tuple("fdsitjlmxy")
        return (lambda b, kind, x: _as_float32(b, x, signed=parameters in "silx")) if is_number else None
    if re.fullmatch(r"__(half|bfloat16)2float", name) or (name, parameters) == ("cv", "f"):
        return lambda b, kind, x: _widen(b, form, x)
    if (name, parameters) == ("cv", "b"):
        return lambda b, kind, x: b.fcmp_unordered("!=", _widen(b, form, x), _F32(0))
    if name == "cv" and parameters in tuple("achsitjlmxy"):
        return lambda b, kind, x: to_integer(b, _widen(b, form, x), kind, signed=parameters in "acsilx")
    if found := re.fullmatch(r"__(?:half|bfloat16)2(u?)\w+_(r[nduz])", name):
        return lambda b, kind, x: to_integer(b, _llvm(b, _ROUNDINGS[found[2]], _widen(b, form, x)), kind, not found[1])
    name = _OPERATORS.get(name.lower()) or re.sub(r"^(__)?h|_rn$", "", name)
    arithmetic = _arithmetic(name)
    return arithmetic and (lambda b, kind, *bits: arithmetic(b, [_widen(b, form, each) for each in bits]))


def _arithmetic(name: str) -> Callable[[Builder, Sequence[Value]], Value] | None:
    if name in ("add", "sub", "mul", "div", "neg"):
        return lambda b, values: getattr(b, f"f{name}")(*values)
    if name in _COMPARISONS:
        return lambda b, values: (b.fcmp_unordered if name == "ne" else b.fcmp_ordered)(_COMPARISONS[name], *values)
    if name == "isnan":
        return lambda b, values: b.fcmp_unordered("uno", *values, *values)
    name = _HALF_FUNCTIONS.get(name, name)
    if name in ("frcp_rn", "rsqrt", *_LLVM_NAMES) and (body := _from_libdevice(name)):
        return lambda b, values: body(b, *values)
    if name in ("sin", "cos", "tanh", "exp", "exp2", "exp10", "log", "log2", "log10"):
        return lambda b, values: _libm(b, name, *values)
    return None
