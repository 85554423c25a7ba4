"""Checks that are compiled into a kernel.

While Numba lowers a kernel and its helpers to LLVM IR, this module steps in before each statement. What it adds are
calls to functions named `check.*`, which the simulator and `gpu_checks` each define in their own way:

    check.fail(kind, site, a, b, c)     record a `Failure`. If it returns, the access is skipped, and a load gives 0
    check.poll()                        in every loop, so that it can be stopped
    check.at(site), check.from(site)    the place of the next call, in a helper and in the kernel's own body
    check.access(site, address, size, how)      after each read or write of an array
    check.stack(site)                   where a thread's stack may have run out

A GPU gets only the first, and with `debug=True` the second.
"""

import contextlib
import enum
import functools
import math
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from workbench.launch._compile.failures import Access, Failure, Site
from workbench_kernels import ptx
from workbench_kernels.compiling import compat
from workbench_kernels.compiling.compat import types
from workbench_kernels.compiling.dependencies import Snapshot

MAX_LOCAL_BYTES = 512 * 1024  # a GPU's limit for one thread
_MAX_HELPERS = 1024
_MAX_ALIGNMENT = 16
_FAR_BEYOND = 2**63 - 1
_BIT, _BYTE, _I64 = ir.IntType(1), ir.IntType(8), ir.IntType(64)
_GLOBAL_SPACE = 1

# Checked helpers are shared between kernels too, but they hold line numbers, which a digest does not cover.
_helpers: dict[Hashable, dict[str, Any]] = {}
_places: dict[str, tuple[Any, ...]] = {}


class Checks(enum.Enum):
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


@contextlib.contextmanager
def checking(snapshot: Snapshot, settings: Hashable, wanted: Checks) -> Iterator[dict[str, Any]]:
    """Add checks to the functions that are lowered in this block. It gives the `copies` to compile them into."""
    from numba.cuda.core.callconv import MinimalCallConv
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.lowering import Lower

    codes = {helper.digest: helper.function.__code__ for helper in snapshot.helpers.values()}
    places = {digest: (code.co_filename, code.co_firstlineno, code.co_linetable) for digest, code in codes.items()}
    if len(_places) > _MAX_HELPERS or any(_places.get(digest, place) != place for digest, place in places.items()):
        _helpers.clear()
        _places.clear()
    _places.update(places)
    copies = _helpers.setdefault((settings, wanted), {})

    def lower_with_checks(lower: Any, statement: Any) -> None:
        if not hasattr(lower.builder, "checks"):
            # Numba's own functions, and plain equivalents, are shared with kernels that have no checks.
            function = lower.func_ir.func_id.func
            is_entry = any(function.__globals__.get("body") is each for each in copies.values())
            is_helper = any(function is each.py_func for each in copies.values())
            lower.builder.checks = _Checker(lower, not is_helper, wanted) if is_entry or is_helper else None
        if checks := lower.builder.checks:
            checks.lower(statement, lambda: lower_plainly(lower, statement))
        else:
            lower_plainly(lower, statement)

    def raise_with_check(convention: Any, builder: Any, kind: Any, exc_args: Any = None, **keywords: Any) -> None:
        if checks := getattr(builder, "checks", None):
            checks.raised(kind, exc_args or ())
        raise_plainly(convention, builder, kind, exc_args, **keywords)

    with global_compiler_lock:
        lower_plainly, Lower.lower_inst = Lower.lower_inst, lower_with_checks
        raise_plainly, MinimalCallConv.return_user_exc = MinimalCallConv.return_user_exc, raise_with_check
        try:
            yield copies
        finally:
            Lower.lower_inst, MinimalCallConv.return_user_exc = lower_plainly, raise_plainly


def _item_bytes(context: Any, array_type: Any) -> int:
    return int(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))


class _Checker:
    """It lowers the statements of one function."""

    def __init__(self, lower: Any, is_entry: bool, wanted: Checks) -> None:
        self._lower, self._builder, self._is_entry, self._wanted = lower, lower.builder, is_entry, wanted
        self._is_simulated = compat.target_capability() == ptx.SIMULATOR
        self._labels = {id(block): label for label, block in lower.blocks.items()}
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
        kind = type(statement).__name__
        value: Any = getattr(statement, "value", None)
        operation = getattr(value, "op", None) if kind == "Assign" else None
        if kind in ("SetItem", "StaticSetItem"):
            index = statement.index if kind == "SetItem" else statement.index_var
            return self._index(statement.target, index, statement.index, Access.WRITE)
        if operation in ("getitem", "static_getitem"):
            index = value.index if operation == "getitem" else value.index_var
            return self._index(value.value, index, value.index, Access.READ)
        if operation == "call":
            return self._call(value)
        # However the blocks are numbered, every loop has a jump that does not go to a higher number.
        is_jump = kind in ("Jump", "Branch") and self._wanted is Checks.ALL
        if is_jump and min(statement.get_targets()) <= self._labels[id(self._lower._cur_ir_block)]:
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
                    if kind.constant == Failure.INDEX:
                        # The same test in other words, or the usual path would have to keep each result for this one.
                        index, length, _ = numbers
                        condition = builder.icmp_unsigned(">=", builder.add(index, length), builder.add(length, length))
                    with builder.if_then(builder.and_(is_watched, condition)):
                        self._emit("fail", kind, site, *numbers)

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

    def _after(self, statement: Any) -> None:
        while self._accesses:
            self._emit("access", *self._accesses.pop())
        call = statement.value if type(statement).__name__ == "Assign" else None
        if self._is_simulated and getattr(call, "op", None) == "call" and self._callee(call) == "local.array":
            self._poison(statement.target, self._lower.fndesc.calltypes[call].args[0])

    def raised(self, kind: type | None, arguments: Sequence[Any]) -> None:
        """For a `raise`, and for Numba's own, as for an index beyond a tuple. Unchecked, the thread ends in silence."""
        site = self._site(": ".join([(kind or RuntimeError).__name__, *map(str, arguments[:1])]))
        self._emit("fail", _I64(int(Failure.RAISED)), site, *[_I64(0)] * 3)

    def wide_access(
        self, array_type: Any, array: Any, index: Any, pointer: Any, size: int, written: bool, access: Callable[[], Any]
    ) -> Any:
        """Called by the loads and stores of `ptx`, whose index counts elements in memory from the first."""
        builder, context, site = self._builder, self._lower.context, self._site(self._name(self._array))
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
            return self._index(call.args[0], None, 0, Access.ATOMIC)
        if callee.startswith("atomic.") and len(call.args) > 2:
            return self._index(call.args[0], call.args[1], None, Access.ATOMIC)
        if not self._is_simulated or isinstance(kind, types.NumberClass):
            return None
        if isinstance(kind, types.RecursiveCall):
            self._emit("stack", self._site())
        elif self._is_entry:
            self._emit("from", self._site())
        elif not isinstance(kind, types.Dispatcher):
            self._emit("at", self._site())
        return None

    def _index(
        self, variable: Any, index_variable: Any, constant: Any, access: Access
    ) -> tuple[list[_Fault], Any, Any] | None:
        lower, builder, context = self._lower, self._builder, self._lower.context
        array_type = lower.typeof(variable.name)
        is_flat = isinstance(array_type, types.NumpyFlatType)
        if not (is_flat or isinstance(array_type, types.Array)):
            return None
        if index_variable is not None:
            indices = self._unpack(lower.typeof(index_variable.name), lower.loadvar(index_variable.name))
        else:
            items = constant if isinstance(constant, tuple) else (constant,)
            indices = [(types.int64, _I64(each)) if isinstance(each, int) else (types.Any, None) for each in items]
        value, site = lower.loadvar(variable.name), self._site(self._name(variable))
        if is_flat:
            length = context.get_function(len, types.intp(array_type))(builder, [value])
            return [self._within(*indices[0], length, axis=-1)[1]], site, None
        array = context.make_array(array_type)(context, builder, value)
        indices = [each for each in indices if each[0] is not types.none]
        offset, faults = _I64(0), []
        for axis, (kind, index) in enumerate(indices):
            if isinstance(kind, types.Integer):
                if any(earlier is types.ellipsis for earlier, _ in indices[:axis]):
                    axis += array_type.ndim - len(indices)
                length, stride = (builder.extract_value(each, axis) for each in (array.shape, array.strides))
                wrapped, fault = self._within(kind, index, length, axis if array_type.ndim > 1 else -1)
                offset = builder.add(offset, builder.mul(wrapped, stride))
                faults.append(fault)
        if self._is_simulated and len(faults) == array_type.ndim:
            address = builder.add(builder.ptrtoint(array.data, _I64), offset)
            self._accesses.append([site, address, array.itemsize, _I64(int(access))])
        return faults, site, array.data

    def _unpack(self, kind: Any, value: Any) -> Sequence[tuple[Any, Any]]:
        if not isinstance(kind, types.BaseTuple):
            return [(kind, value)]
        return [(each, self._builder.extract_value(value, i)) for i, each in enumerate(kind)]

    def _within(self, kind: Any, index: Any, length: Any, axis: int) -> tuple[Any, _Fault]:
        """The index, with a negative one counted from the end as Numba does, and the fault if it is outside."""
        builder = self._builder
        index = wrapped = self._lower.context.cast(builder, index, kind, types.int64)
        if kind.signed:
            wrapped = builder.select(builder.icmp_signed("<", index, _I64(0)), builder.add(index, length), index)
        else:  # so that a huge one is not taken for a negative one when it is reported
            index = builder.select(builder.icmp_signed("<", index, _I64(0)), _I64(_FAR_BEYOND), index)
        is_outside = builder.icmp_unsigned(">=", wrapped, length)
        return wrapped, _Fault(is_outside, _I64(int(Failure.INDEX)), index, length, _I64(axis))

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

    def _name(self, variable: Any) -> str:
        """What the source calls this variable. Numba adds a prefix when it inlines, and numbers each assignment."""
        if variable is None:
            return "an array"
        definitions = self._lower.func_ir._definitions.get(variable.name, [])
        name = re.sub(r"^.*_v\d+_|\.\d+$", "", variable.name)
        if name.isidentifier() and not re.match(r"_?v(\d|phi)", name):
            return name
        definition: Any = definitions[0] if definitions else None
        if getattr(definition, "op", None) == "getattr":
            return f"{self._name(definition.value)}.{definition.attr}"
        if getattr(definition, "op", None) in ("getitem", "static_getitem"):
            return f"{self._name(definition.value)}[...]"
        if type(definition).__name__ == "Var":
            return self._name(definition)
        return str(definition.name) if definition and type(definition).__name__ in ("Global", "FreeVar") else "an array"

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

    def _emit(self, name: str, *numbers: Any) -> None:
        module, kind = self._builder.module, ir.FunctionType(ir.VoidType(), [_I64] * len(numbers))
        self._builder.call(module.globals.get(f"check.{name}") or ir.Function(module, kind, f"check.{name}"), numbers)
