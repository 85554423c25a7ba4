"""A GPU's special registers, barriers and warp functions, and the `check.*` functions, in LLVM IR for x86-64.

A thread that needs others writes a request into its THREAD record and switches to the scheduler. In this text,
`worker.name`, `thread.name` and `event.name` stand for a field's offset, and `State.NAME` and its like for numbers.
"""

import re

from workbench.launch._compile.failures import Failure
from workbench.launch._simulator import state

_CORE = r"""
; Save the registers that a callee must keep, and go on from another stack that was left in the same way.
define void @switch(i64 %save_at, i64 %stack_pointer) naked noinline {
  call void asm sideeffect "
    pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15; movq %rsp, (%rdi);
    movq %rsi, %rsp; popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp; popq %rax; jmpq *%rax
  ", "~{memory}"()
  unreachable
}
define ptr @in_arena(i64 %offset) alwaysinline {
  %stack_pointer = call i64 asm "movq %rsp, $0", "=r"() nounwind willreturn memory(none)
  %start = and i64 %stack_pointer, -state.ARENA_BYTES
  %address = add i64 %start, %offset
  %pointer = inttoptr i64 %address to ptr
  ret ptr %pointer
}
define i64 @of_worker(i64 %offset) alwaysinline {
  %field = call ptr @in_arena(i64 %offset)
  %value = load i64, ptr %field
  ret i64 %value
}
define ptr @in_thread(i64 %offset) alwaysinline {
  %current = call ptr @in_arena(i64 worker.current)
  %record = load ptr, ptr %current
  %field = getelementptr i8, ptr %record, i64 %offset
  ret ptr %field
}
define i64 @get(i64 %offset) alwaysinline {
  %field = call ptr @in_thread(i64 %offset)
  %value = load i64, ptr %field
  ret i64 %value
}
define void @set(i64 %offset, i64 %value) alwaysinline {
  %field = call ptr @in_thread(i64 %offset)
  store i64 %value, ptr %field
  ret void
}
define void @yield(i64 %state) alwaysinline {
  call void @set(i64 thread.state, i64 %state)
  %own = call ptr @in_thread(i64 thread.stack_pointer)
  %save_at = ptrtoint ptr %own to i64
  %scheduler = call i64 @of_worker(i64 worker.stack_pointer)
  call void @switch(i64 %save_at, i64 %scheduler)
  ret void
}
define i64 @request(i64 %state, i64 %operation, i64 %mask, i64 %value, i64 %argument) noinline {
  call void @set(i64 thread.operation, i64 %operation)
  call void @set(i64 thread.mask, i64 %mask)
  call void @set(i64 thread.value, i64 %value)
  call void @set(i64 thread.argument, i64 %argument)
  call void @yield(i64 %state)
  %result = call i64 @get(i64 thread.result)
  ret i64 %result
}

; Where a fiber starts. When its thread ends it takes on the next, so that a kernel with no barrier rarely switches.
define void @fiber() noreturn {
start:
  %top = call i64 @get(i64 thread.stack_top)
  %arguments = call i64 @of_worker(i64 worker.arguments)
  %current = call ptr @in_arena(i64 worker.current)
  %budget = call ptr @in_arena(i64 worker.budget)
  br label %run
run:
  call void @set(i64 thread.stack_in_use, i64 %top)
  call void @call_kernel(i64 %arguments)
  call void @set(i64 thread.state, i64 State.DONE)
  %next = call ptr @in_thread(i64 thread.bytes)
  %end = call i64 @of_worker(i64 worker.threads_end)
  %address = ptrtoint ptr %next to i64
  %exists = icmp ult i64 %address, %end
  %state = load i64, ptr %next
  %is_new = icmp eq i64 %state, State.NEW
  %goes_on = and i1 %exists, %is_new
  br i1 %goes_on, label %take, label %leave
take:
  store ptr %next, ptr %current
  br label %run
leave:
  call void @yield(i64 State.DONE)
  unreachable
}

define ptr @simulator.shared_pointer(i32 %address) alwaysinline {
  %wide = zext i32 %address to i64
  %offset = urem i64 %wide, state.ARENA_BYTES
  %pointer = call ptr @in_arena(i64 %offset)
  ret ptr %pointer
}
define i32 @vprintf(ptr %format, ptr %values) {
  %first = ptrtoint ptr %format to i64
  %second = ptrtoint ptr %values to i64
  call i64 @request(i64 State.PRINTING, i64 0, i64 0, i64 %first, i64 %second)
  ret i32 0
}
"""

_CHECKS = """
define void @check.fail(i64 %kind, i64 %site, i64 %first, i64 %second, i64 %third) noinline noreturn cold {
  call void @set(i64 thread.site, i64 %site)
  call i64 @request(i64 State.FAILED, i64 %kind, i64 %first, i64 %second, i64 %third)
  unreachable
}
define void @fail_here(i64 %kind, i64 %number) noinline noreturn cold {
  %site = call i64 @get(i64 thread.site)
  call void @check.fail(i64 %kind, i64 %site, i64 %number, i64 0, i64 0)
  unreachable
}
define void @check.at(i64 %site) alwaysinline {
  call void @set(i64 thread.site, i64 %site)
  ret void
}
define void @check.from(i64 %site) alwaysinline {
  %record = call ptr @in_thread(i64 0)
  call void @put(ptr %record, i64 thread.site, i64 %site)
  call void @put(ptr %record, i64 thread.caller, i64 %site)
  ret void
}
define void @pause() noinline cold {
  call void @yield(i64 State.PAUSED)
  ret void
}
define void @check.poll() alwaysinline {
  %field = call ptr @in_arena(i64 worker.budget)
  %budget = load i64, ptr %field
  %left = sub i64 %budget, 1
  store i64 %left, ptr %field
  %is_spent = icmp slt i64 %left, 0
  br i1 %is_spent, label %spent, label %end
spent:
  call void @pause()
  br label %end
end:
  ret void
}
define void @check.stack(i64 %site) noinline {
  %stack_pointer = call i64 asm sideeffect "movq %rsp, $0", "=r"()
  %top = call i64 @get(i64 thread.stack_in_use)
  %limit = call i64 @of_worker(i64 worker.stack_bytes)
  %used = sub i64 %top, %stack_pointer
  %is_full = icmp ugt i64 %used, %limit
  br i1 %is_full, label %full, label %end
full:
  call void @check.fail(i64 Failure.STACK, i64 %site, i64 0, i64 0, i64 0)
  unreachable
end:
  ret void
}
"""

# `check.access` is defined only once the kernel is optimised. So the watched and the plain code differ in nothing but
# these calls, fuse the same products with sums, and give the same bits.
_WATCHED_ACCESS = """
declare void @log_access(i64, i64, i64, i64)
define void @check.access(i64 %site, i64 %address, i64 %size, i64 %kind) alwaysinline {
  call void @log_access(i64 %site, i64 %address, i64 %size, i64 %kind)
  ret void
}
"""
_IGNORED_ACCESS = """
define void @check.access(i64 %site, i64 %address, i64 %size, i64 %kind) alwaysinline {
  %is_write = icmp eq i64 %kind, Event.WRITE
  br i1 %is_write, label %keep, label %end
keep: ; a store that was dropped could leave its product free to be fused
  call void asm sideeffect "", "~{memory}"()
  br label %end
end:
  ret void
}
"""

_LOG = """
declare void @check.access(i64, i64, i64, i64) nounwind willreturn memory(read, inaccessiblemem: readwrite)
define void @log_access(i64 %site, i64 %address, i64 %size, i64 %kind) noinline {
  %next = call ptr @in_arena(i64 worker.log)
  %entry = load ptr, ptr %next
  %is_off = icmp eq ptr %entry, null
  %stacks = call ptr @in_arena(i64 state.STACKS_OFFSET)
  %arena_end = call ptr @in_arena(i64 state.ARENA_BYTES)
  %data = inttoptr i64 %address to ptr
  %is_above = icmp uge ptr %data, %stacks
  %is_below = icmp ult ptr %data, %arena_end
  %is_local = and i1 %is_above, %is_below
  %is_ignored = or i1 %is_off, %is_local
  br i1 %is_ignored, label %end, label %append
append:
  %following = getelementptr i8, ptr %entry, i64 event.bytes
  store ptr %following, ptr %next
  %current = call i64 @of_worker(i64 worker.current)
  %in_arena = urem i64 %current, state.ARENA_BYTES
  %in_threads = sub i64 %in_arena, state.THREADS_OFFSET
  %number = udiv i64 %in_threads, thread.bytes
  call void @put(ptr %entry, i64 event.kind, i64 %kind)
  call void @put(ptr %entry, i64 event.thread, i64 %number)
  call void @put(ptr %entry, i64 event.address, i64 %address)
  call void @put(ptr %entry, i64 event.size, i64 %size)
  call void @put(ptr %entry, i64 event.site, i64 %site)
  %caller = call i64 @get(i64 thread.caller)
  call void @put(ptr %entry, i64 event.caller, i64 %caller)
  %is_write = icmp eq i64 %kind, Event.WRITE
  br i1 %is_write, label %copy, label %count
copy:
  %value = getelementptr i8, ptr %entry, i64 event.low
  %kept = call i64 @llvm.umin.i64(i64 %size, i64 16)
  call void @llvm.memcpy.p0.p0.i64(ptr %value, ptr %data, i64 %kept, i1 false)
  br label %count
count:
  %limit_field = call ptr @in_arena(i64 worker.log_limit)
  %limit = load ptr, ptr %limit_field
  %is_spent = icmp uge ptr %following, %limit
  br i1 %is_spent, label %spent, label %end
spent:
  call void @pause()
  br label %end
end:
  ret void
}
define void @put(ptr %record, i64 %offset, i64 %value) alwaysinline {
  %field = getelementptr i8, ptr %record, i64 %offset
  store i64 %value, ptr %field
  ret void
}
define void @memory_fence() {
  fence seq_cst
  call void @check.access(i64 0, i64 0, i64 0, i64 Event.FENCE)
  ret void
}
"""

_COOPERATION = """
define i32 @nvvm.barrier0.popc(i32 %predicate) {
  %is_set = icmp ne i32 %predicate, 0
  %vote = zext i1 %is_set to i64
  %votes = call i64 @request(i64 State.AT_BARRIER, i64 0, i64 0, i64 %vote, i64 0)
  %count = trunc i64 %votes to i32
  ret i32 %count
}
define void @nvvm.barrier0() {
  call i32 @nvvm.barrier0.popc(i32 0)
  ret void
}
define i32 @nvvm.barrier0.or(i32 %predicate) {
  %count = call i32 @nvvm.barrier0.popc(i32 %predicate)
  %any = call i32 @llvm.umin.i32(i32 %count, i32 1)
  ret i32 %any
}
define i32 @nvvm.barrier0.and(i32 %predicate) {
  %is_clear = icmp eq i32 %predicate, 0
  %against = zext i1 %is_clear to i32
  %any_against = call i32 @nvvm.barrier0.or(i32 %against)
  %all = xor i32 %any_against, 1
  ret i32 %all
}

define i32 @warp_call(i64 %operation, i32 %mask, i64 %value, i32 %lane) noinline {
  %lanes = zext i32 %mask to i64
  %own = call i64 @get(i64 thread.laneid)
  %shifted = lshr i64 %lanes, %own
  %is_member = trunc i64 %shifted to i1
  br i1 %is_member, label %ask, label %refuse
refuse:
  call void @fail_here(i64 Failure.NOT_IN_MASK, i64 %lanes)
  unreachable
ask:
  %argument = zext i32 %lane to i64
  %answer = call i64 @request(i64 State.IN_WARP_CALL, i64 %operation, i64 %lanes, i64 %value, i64 %argument)
  %result = trunc i64 %answer to i32
  ret i32 %result
}
; The lanes that took part in the last warp call.
define i32 @members() {
  %wide = call i64 @get(i64 thread.mask)
  %members = trunc i64 %wide to i32
  ret i32 %members
}
define {i32, i1} @pair(i32 %first, i1 %second) alwaysinline {
  %half = insertvalue {i32, i1} poison, i32 %first, 0
  %both = insertvalue {i32, i1} %half, i1 %second, 1
  ret {i32, i1} %both
}
define void @nvvm.bar.warp.sync(i32 %mask) {
  call i32 @warp_call(i64 WarpCall.SYNC, i32 %mask, i64 0, i32 0)
  ret void
}
define i32 @active_mask() {
  call i32 @warp_call(i64 WarpCall.ACTIVE_MASK, i32 -1, i64 0, i32 0)
  %members = call i32 @members()
  ret i32 %members
}
; The modes are index, up, down and xor. A lane whose source is outside the warp keeps its own value.
define {i32, i1} @nvvm.shfl.sync.i32(i32 %mask, i32 %mode, i32 %value, i32 %operand, i32 %clamp) {
  %own = call i32 @nvvm.read.ptx.sreg.laneid()
  %index = and i32 %operand, 31
  %up = sub i32 %own, %index
  %down = add i32 %own, %index
  %across = xor i32 %own, %index
  %one = insertelement <4 x i32> poison, i32 %index, i32 0
  %two = insertelement <4 x i32> %one, i32 %up, i32 1
  %three = insertelement <4 x i32> %two, i32 %down, i32 2
  %choices = insertelement <4 x i32> %three, i32 %across, i32 3
  %wanted = extractelement <4 x i32> %choices, i32 %mode
  %is_inside = icmp ult i32 %wanted, 32
  %source = select i1 %is_inside, i32 %wanted, i32 %own
  %wide = zext i32 %value to i64
  %result = call i32 @warp_call(i64 WarpCall.SHUFFLE, i32 %mask, i64 %wide, i32 %source)
  %both = call {i32, i1} @pair(i32 %result, i1 %is_inside)
  ret {i32, i1} %both
}
; The modes are all, any, equal and ballot.
define {i32, i1} @nvvm.vote.sync(i32 %mask, i32 %mode, i1 %predicate) {
  %vote = zext i1 %predicate to i64
  %ballot = call i32 @warp_call(i64 WarpCall.VOTE, i32 %mask, i64 %vote, i32 0)
  %members = call i32 @members()
  %all = icmp eq i32 %ballot, %members
  %any = icmp ne i32 %ballot, 0
  %equal = icmp eq i1 %all, %any
  %asks_all = icmp eq i32 %mode, 0
  %asks_any = icmp eq i32 %mode, 1
  %any_or_equal = select i1 %asks_any, i1 %any, i1 %equal
  %verdict = select i1 %asks_all, i1 %all, i1 %any_or_equal
  %both = call {i32, i1} @pair(i32 %ballot, i1 %verdict)
  ret {i32, i1} %both
}
"""

_MATCH = """
define i32 @nvvm.match.any.sync.TYPE(i32 %mask, TYPE %value) {
  %wide = WIDEN TYPE %value to i64
  %same = call i32 @warp_call(i64 WarpCall.MATCH, i32 %mask, i64 %wide, i32 0)
  ret i32 %same
}
define {i32, i1} @nvvm.match.all.sync.TYPE(i32 %mask, TYPE %value) {
  %same = call i32 @nvvm.match.any.sync.TYPE(i32 %mask, TYPE %value)
  %members = call i32 @members()
  %all = icmp eq i32 %same, %members
  %result = select i1 %all, i32 %same, i32 0
  %both = call {i32, i1} @pair(i32 %result, i1 %all)
  ret {i32, i1} %both
}
"""

_REGISTER = """
define i32 @nvvm.read.ptx.sreg.NAME() alwaysinline {
  %wide = call i64 READ
  %value = trunc i64 %wide to i32
  ret i32 %value
}
"""


def text(kernel_part: str) -> str:
    """The whole runtime. `kernel_part` defines `call_kernel`, and whatever else this kernel needs."""
    parts = [_CORE, _CHECKS, _LOG, _COOPERATION]
    parts += [
        _MATCH.replace("TYPE", kind).replace("WIDEN", cast) for kind, cast in (("i32", "zext"), ("i64", "bitcast"))
    ]
    reads = {
        f"{name}.{axis}": f"@of_worker(i64 worker.{name}_{axis})"
        for name in ("ntid", "nctaid", "ctaid")
        for axis in "xyz"
    }
    reads |= {f"tid.{axis}": f"@get(i64 thread.tid_{axis})" for axis in "xyz"}
    reads |= {"laneid": "@get(i64 thread.laneid)", "dynamic_smem_size": "@of_worker(i64 worker.dynamic_shared_bytes)"}
    parts += [_REGISTER.replace("NAME", name).replace("READ", read) for name, read in reads.items()]
    return _with_numbers("".join(parts)) + kernel_part


def access_text(*, is_watched: bool) -> str:
    return _with_numbers(_WATCHED_ACCESS if is_watched else _IGNORED_ACCESS)


def _with_numbers(text: str) -> str:
    return re.sub(r"\b(worker|thread|event|state|State|Event|WarpCall|Failure)\.(\w+)", _number, text)


def _number(found: re.Match[str]) -> str:
    owner, name = found.groups()
    if record := {"worker": state.WORKER, "thread": state.THREAD, "event": state.EVENT}.get(owner):
        return str(record.itemsize if name == "bytes" else record.fields[name][1])  # type: ignore[index]
    return str(int(getattr({"state": state, "Failure": Failure}.get(owner) or getattr(state, owner), name)))
