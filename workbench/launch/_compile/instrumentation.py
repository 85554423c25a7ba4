"""Checks that are compiled into a kernel.

While Numba lowers a kernel and its helpers to LLVM IR, this module steps in before each statement. What it adds are
calls to functions named `check.*`, which the simulator and `gpu_checks` each define in their own way:

    check.fail(kind, site, a, b, c)     record a `Failure`. If it returns, the access is skipped, and a load gives 0
    check.poll()                        in every loop, so that it can be stopped
    check.at(site), check.from(site)    the place of the next call, in a helper and in the kernel's own body
    check.access(site, address, size, how)      after each read or write of an array
    check.stack(site)                   where a thread's stack may have run out

A GPU gets only the first, and with `debug=True` the second. In their place it has:

    check.report(kind, site, a, b, c)   like check.fail, but it never ends the thread
    check.is_deep(address)              before a recursive call, with an address on the stack

The first is for a user's function inside a built-in kernel, which `safety` has marked. Other threads may be waiting for
this one, so a failure ends only that function, and the kernel goes on with zeros for its result.
"""

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from workbench.launch._compile.failures import Access, Failure, Site
from workbench_kernels import ptx
from workbench_kernels.compiling import compat, subscripts
from workbench_kernels.compiling.compat import types
from workbench_kernels.compiling.subscripts import Subscript

MAX_LOCAL_BYTES = 512 * 1024  # a GPU's limit for one thread
_MAX_ALIGNMENT = 16
_BIT, _BYTE, _I64, _VOID = ir.IntType(1), ir.IntType(8), ir.IntType(64), ir.VoidType()
_GLOBAL_SPACE = 1
_SUMS = "add", "sub", "inc", "dec", "xor"


class Checks(enum.Enum):
    MARKED_FUNCTIONS = enum.auto()  # with boundscheck=False
    # Checking shared memory would take several times as long as a tiled product itself.
    OUTSIDE_SHARED_MEMORY = enum.auto()  # a GPU's default
    ALL = enum.auto()  # debug=True, and the simulator


class _Fault(NamedTuple):
    """One way in which an access can be wrong, as LLVM's values."""

    condition: Any
    kind: Any
    first: Any
    second: Any
    third: Any


class _Guard(NamedTuple):
    """The check of one access."""

    is_bad: Any
    is_watched: Any
    faults: Sequence[_Fault]
    site: Any


def _item_bytes(context: Any, array_type: Any) -> int:
    return int(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))


def _flat_offsets(builder: Any, array: Any, rank: int, index: Any) -> list[Any]:
    """In bytes, along each axis, for `array.flat[index]`."""
    offsets = []
    for axis in reversed(range(rank)):
        length, stride = (builder.extract_value(each, axis) for each in (array.shape, array.strides))
        length = builder.select(builder.icmp_signed("==", length, _I64(0)), _I64(1), length)
        offsets.append(builder.mul(builder.urem(index, length), stride))
        index = builder.udiv(index, length)
    return offsets


class Checker:
    """It lowers the statements of one function."""

    def __init__(self, lower: Any, is_entry: bool, wanted: Checks) -> None:
        self._lower, self._builder, self._is_entry, self._wanted = lower, lower.builder, is_entry, wanted
        self._is_simulated = compat.target_capability() == ptx.SIMULATOR
        self.is_marked = wanted is Checks.MARKED_FUNCTIONS
        self._loop_ends = subscripts.loop_ends(lower)
        self._sites: dict[Site, Any] = {}
        self._array: Any = None  # the variable that the current call may access
        self._accesses: list[list[Any]] = []
        self._unreported: list[_Guard] = []

    def lower(self, statement: Any, plainly: Callable[[], None]) -> None:
        if statement.is_terminator:
            self._report()
        faults, site, data = self._before(statement) or ([], None, None)
        if not faults:
            plainly()
        elif type(statement).__name__ != "Assign":
            self._guarded(faults, site, data, plainly)
        else:
            lower, name = self._lower, statement.target.name
            kind = lower.typeof(name)
            blank = self._blank_record if isinstance(kind, types.Record) else None
            lower.storevar(self._guarded(faults, site, data, lambda: lower.lower_assign(kind, statement), blank), name)
        self._after(statement)

    def _before(self, statement: Any) -> tuple[list[_Fault], Any, Any] | None:
        """For a statement that indexes an array: how that can fail, its site, and the array's data."""
        if subscript := subscripts.subscript_in(statement):
            return self._index(subscript, Access.WRITE if subscript.is_written else Access.READ)
        if (is_fraction := subscripts.is_fractional_power(self._lower, statement)) is not None:
            site = self._site(f"ValueError: {subscripts.FRACTIONAL_POWER}")
            return [_Fault(is_fraction, _I64(int(Failure.RAISED)), *[_I64(0)] * 3)], site, None
        if subscripts.callee_in(self._lower, statement):
            return self._call(statement.value)
        if self._wanted is Checks.ALL and id(statement) in self._loop_ends:
            self._emit("poll")
        return None

    def _guarded(
        self,
        faults: Sequence[_Fault],
        site: Any,
        data: Any,
        access: Callable[[], Any],
        blank: Callable[[Any], Any] | None = None,
    ) -> Any:
        """The value of `access()` if there is no fault. Otherwise that is reported, and the value is zeros."""
        builder = self._builder
        is_bad = functools.reduce(builder.or_, [each.condition for each in faults])
        is_watched = _BIT(1)
        if self._wanted is Checks.OUTSIDE_SHARED_MEMORY and data is not None:
            is_watched = builder.not_(self._is_shared(data))
        is_bad = builder.and_(is_bad, is_watched)
        self._unreported.append(_Guard(is_bad, is_watched, faults, site))
        if self._wanted is Checks.ALL:
            self._report()
        with builder.if_else(is_bad, likely=False) as (bad, good):
            with good:
                value, good_end = access(), builder.block
            with bad:
                zeros = None if value is None else blank(value.type) if blank else ir.Constant(value.type, None)
                bad_end = builder.block
        if value is None:
            return None
        merged = builder.phi(value.type)
        merged.add_incoming(value, good_end)
        merged.add_incoming(zeros, bad_end)
        return merged

    def _report(self) -> None:
        """By default this waits for the end of a block of statements, as a branch would keep their loads apart."""
        builder, unreported, self._unreported = self._builder, self._unreported, []
        if not unreported:
            return
        with builder.if_then(functools.reduce(builder.or_, [each.is_bad for each in unreported]), likely=False):
            for _, is_watched, faults, site in unreported:
                for condition, kind, *numbers in faults:
                    if kind.constant == Failure.INDEX and not self._is_simulated:
                        # The same test in other words, or the usual path would have to keep each result for this one.
                        index, length, _ = numbers
                        condition = builder.icmp_unsigned(">=", builder.add(index, length), builder.add(length, length))
                    with builder.if_then(builder.and_(is_watched, condition)):
                        self._fail(kind, site, *numbers)
            if self.is_marked:
                self._leave()
            elif self._is_simulated:  # where a failure never returns
                builder.unreachable()

    def _fail(self, *numbers: Any) -> None:
        self._emit("report" if self.is_marked else "fail", *numbers)

    def _leave(self) -> None:
        self._lower.call_conv.return_exc(self._builder)

    def _is_shared(self, pointer: Any) -> Any:
        """The compiler nearly always knows the answer, and then leaves no trace of the check."""
        module, name = self._builder.module, "llvm.nvvm.isspacep.shared"
        test = module.globals.get(name) or ir.Function(module, ir.FunctionType(_BIT, [_BYTE.as_pointer()]), name)
        return self._builder.call(test, [self._builder.bitcast(pointer, _BYTE.as_pointer())])

    def _blank_record(self, pointer_type: Any) -> Any:
        """An element of a record array is an address, so a bad index needs somewhere harmless to point at."""
        module = self._builder.module
        spare = ir.GlobalVariable(module, pointer_type.pointee, module.get_unique_name("spare_record"), _GLOBAL_SPACE)
        zeros = ir.Constant(pointer_type.pointee, None)
        spare.linkage, spare.initializer, spare.align = "internal", zeros, _MAX_ALIGNMENT
        self._builder.store(zeros, spare)
        return self._builder.addrspacecast(spare, pointer_type)

    def _note_field(self, statement: Any) -> None:
        """For `record.name` and `record["name"]`."""
        lower, kind = self._lower, type(statement).__name__
        if kind == "Assign":
            node, kind = statement.value, getattr(statement.value, "op", "")
        if kind in ("SetAttr", "StaticSetItem"):
            node, variable, access = statement, statement.target, Access.WRITE
        elif kind in ("getattr", "static_getitem"):
            variable, access = node.value, Access.READ
        else:
            return
        record, name = lower.typeof(variable.name), node.attr if kind in ("SetAttr", "getattr") else node.index
        if isinstance(record, types.Record) and name in record.fields and record.typeof(name) in types.number_domain:
            start = self._builder.ptrtoint(lower.loadvar(variable.name), _I64)
            address, size = self._builder.add(start, _I64(record.offset(name))), record.typeof(name).bitwidth // 8
            site = self._site(subscripts.name_of(lower, variable))
            self._accesses.append([site, address, _I64(size), _I64(int(access))])

    def _after(self, statement: Any) -> None:
        if self._is_simulated:
            self._note_field(statement)
            self._note_slice(statement)
        while self._accesses:
            self._emit("access", *self._accesses.pop())
        call = statement.value if type(statement).__name__ == "Assign" else None
        if self._is_simulated and getattr(call, "op", None) == "call" and self._callee(call) == "local.array":
            self._poison(statement.target, self._lower.fndesc.calltypes[call].args[0])

    def raised(self, kind: type | None, arguments: Sequence[Any]) -> None:
        """For a `raise`, and for Numba's own, as for an index beyond a tuple. Unchecked, the thread ends in silence."""
        site = self._site(": ".join([(kind or RuntimeError).__name__, *map(str, arguments[:1])]))
        self._fail(_I64(int(Failure.RAISED)), site, *[_I64(0)] * 3)

    def wide_access(
        self, array_type: Any, array: Any, index: Any, pointer: Any, size: int, written: bool, access: Callable[[], Any]
    ) -> Any:
        """Called by the loads and stores of `ptx`, whose index counts elements in memory from the first."""
        builder, context, site = (
            self._builder,
            self._lower.context,
            self._site(subscripts.name_of(self._lower, self._array)),
        )
        count = max(1, size // _item_bytes(context, array_type))
        before, length = self._reach(array_type, array)
        first = builder.add(index, before)
        last = builder.add(first, _I64(count - 1))
        is_outside = builder.or_(*(builder.icmp_unsigned(">=", each, length) for each in (first, last)))
        faults = [_Fault(is_outside, _I64(int(Failure.SPAN)), index, length, _I64(count))]
        # One element is always aligned, and taking its address would keep a local array out of the registers.
        if count > 1 or self._is_simulated:
            address, alignment = builder.ptrtoint(pointer, _I64), min(size & -size, _MAX_ALIGNMENT)
            is_misaligned = builder.icmp_unsigned("!=", builder.urem(address, _I64(alignment)), _I64(0))
            faults.append(_Fault(is_misaligned, _I64(int(Failure.MISALIGNED)), index, _I64(alignment), _I64(0)))
        if self._is_simulated:
            self._accesses.append([site, address, _I64(size), _I64(int(Access.WRITE if written else Access.READ))])
        return self._guarded(faults, site, pointer, access)

    def _reach(self, array_type: Any, value: Any) -> tuple[Any, Any]:
        """In elements: how much of the array's memory lies before its first, and how much there is, with any gaps."""
        builder, context = self._builder, self._lower.context
        array = context.make_array(array_type)(context, builder, value)
        if array_type.layout == "C":
            return _I64(0), array.nitems
        before, length = _I64(0), _I64(1)
        for axis in range(array_type.ndim):
            extent, stride = (builder.extract_value(each, axis) for each in (array.shape, array.strides))
            step = builder.mul(builder.sub(extent, _I64(1)), builder.sdiv(stride, array.itemsize))
            is_backwards = builder.icmp_signed("<", step, _I64(0))
            distance = builder.select(is_backwards, builder.neg(step), step)
            before = builder.add(before, builder.select(is_backwards, distance, _I64(0)))
            length = builder.add(length, distance)
        return before, builder.select(builder.icmp_signed("==", array.nitems, _I64(0)), _I64(0), length)

    def _callee(self, call: Any) -> str:
        key = getattr(self._lower.typeof(call.func.name), "typing_key", None)
        return str(getattr(key, "__qualname__", ""))

    def _call(self, call: Any) -> tuple[list[_Fault], Any, Any] | None:
        callee, kind = self._callee(call), self._lower.typeof(call.func.name)
        self._array = call.args[0] if call.args else None
        if callee == "atomic.compare_and_swap":
            return self._index(Subscript(call.args[0], None, 0, True), Access.ATOMIC)
        if callee.startswith("atomic.") and len(call.args) > 2:
            access = Access.ATOMIC_SUM if callee.removeprefix("atomic.") in _SUMS else Access.ATOMIC
            return self._index(Subscript(call.args[0], call.args[1], None, True), access)
        if not self._is_simulated and isinstance(kind, types.RecursiveCall):
            self._check_depth()
        if not self._is_simulated or isinstance(kind, types.NumberClass):
            return None
        if isinstance(kind, types.RecursiveCall):
            self._emit("stack", self._site())
        elif self._is_entry:
            self._emit("from", self._site())
        elif not isinstance(kind, types.Dispatcher):
            self._emit("at", self._site())
        return None

    def _check_depth(self) -> None:
        from numba.cuda import cgutils

        builder = self._builder
        address = builder.ptrtoint(cgutils.alloca_once(builder, _I64), _I64)
        with builder.if_then(self._emit("is_deep", address, result=_BIT), likely=False):
            self._fail(_I64(int(Failure.STACK)), self._site(), *[_I64(0)] * 3)
            self._leave()

    def _index(self, subscript: Subscript, access: Access) -> tuple[list[_Fault], Any, Any] | None:
        lower, builder, context = self._lower, self._builder, self._lower.context
        array_type, bounds = lower.typeof(subscript.variable.name), subscripts.bounds(lower, subscript)
        if not (bounds or isinstance(array_type, types.Array)):
            return None
        kind, site = _I64(int(Failure.INDEX)), self._site(subscripts.name_of(lower, subscript.variable))
        faults = [_Fault(each.is_outside, kind, each.index, each.length, _I64(each.axis)) for each in bounds]
        value = lower.loadvar(subscript.variable.name)
        if isinstance(array_type, types.NumpyFlatType):
            array_type, value = array_type.array_type, context.make_helper(builder, array_type, value).array
            array = context.make_array(array_type)(context, builder, value)
            offsets = _flat_offsets(builder, array, array_type.ndim, bounds[0].index) if self._is_simulated else []
        else:
            array, offsets = context.make_array(array_type)(context, builder, value), [each.offset for each in bounds]
        # Taking a record from an array only works out its address.
        is_accessed = access is not Access.READ or not isinstance(array_type.dtype, types.Record)
        if self._is_simulated and is_accessed and len(offsets) == array_type.ndim:
            address = functools.reduce(builder.add, offsets, builder.ptrtoint(array.data, _I64))
            self._accesses.append([site, address, array.itemsize, _I64(int(access))])
        return faults, site, array.data

    def _note_slice(self, statement: Any) -> None:
        """For `x[i, :] = 0`, which writes each element of a view."""
        from numba.cuda import cgutils

        lower, builder, context = self._lower, self._builder, self._lower.context
        if not ((subscript := subscripts.subscript_in(statement)) and subscript.is_written and subscript.index):
            return
        names = subscript.variable.name, subscript.index.name
        whole = lower.typeof(names[0])
        if not isinstance(whole, types.Array) or len(subscripts.bounds(lower, subscript)) == whole.ndim:
            return
        getitem = context.typing_context.resolve_value_type(operator.getitem)
        signature = getitem.get_call_type(context.typing_context, tuple(map(lower.typeof, names)), {})
        if not isinstance(kind := signature.return_type, types.Array):
            return
        given = [
            context.cast(builder, lower.loadvar(name), lower.typeof(name), to)
            for name, to in zip(names, signature.args, strict=True)
        ]
        view = context.make_array(kind)(context, builder, context.get_function(getitem, signature)(builder, given))
        site = self._site(subscripts.name_of(lower, subscript.variable))
        with cgutils.loop_nest(builder, cgutils.unpack_tuple(builder, view.shape), _I64) as indices:
            address = builder.ptrtoint(cgutils.get_item_pointer(context, builder, kind, view, indices), _I64)
            self._emit("access", site, address, view.itemsize, _I64(int(Access.WRITE)))

    def _poison(self, variable: Any, shape: Any) -> None:
        """Fill a new local array with ones, which is NaN in every float type. `shape` is the type of a literal."""
        from numba.cuda import cgutils

        lower, context, array_type = self._lower, self._lower.context, self._lower.typeof(variable.name)
        lengths = [each.literal_value for each in (shape if isinstance(shape, types.BaseTuple) else [shape])]
        size = math.prod(lengths) * _item_bytes(context, array_type)
        if size > MAX_LOCAL_BYTES:
            raise compat.NumbaError(f"a local array has at most {MAX_LOCAL_BYTES:,} bytes, and this one has {size:,}")
        self._emit("stack", self._site())
        array = context.make_array(array_type)(context, self._builder, lower.loadvar(variable.name))
        cgutils.memset(self._builder, array.data, _I64(size), 0xFF)

    def _site(self, detail: str = "") -> Any:
        """The address of a `Site`, which travels in the compiled code."""
        site = Site(str(self._lower.loc.filename), self._lower.loc.line, detail)
        if site not in self._sites:
            module, data = self._builder.module, bytearray(site.to_bytes())
            text = ir.Constant(ir.ArrayType(_BYTE, len(data)), data)
            stored = ir.GlobalVariable(
                module, text.type, module.get_unique_name(f"site{len(self._sites)}"), _GLOBAL_SPACE
            )
            stored.linkage, stored.global_constant, stored.initializer = "internal", True, text
            self._sites[site] = stored
        return self._builder.ptrtoint(self._sites[site], _I64)

    def _emit(self, name: str, *numbers: Any, result: Any = _VOID) -> Any:
        module, kind = self._builder.module, ir.FunctionType(result, [_I64] * len(numbers))
        function = module.globals.get(f"check.{name}") or ir.Function(module, kind, f"check.{name}")
        return self._builder.call(function, numbers)
