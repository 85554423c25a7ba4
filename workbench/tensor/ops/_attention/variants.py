"""A call's `score_mod`, `mask_mod` and documents, from the caller's keywords to the arguments that the kernels take."""

import math
from typing import Any, NamedTuple

import numpy as np

from workbench import _checks
from workbench._runtime import order
from workbench._runtime.pieces import threaded
from workbench.launch import kernel
from workbench.tensor._dtypes import BF16, F16, F32, FLOATS, I32, INTEGERS, Array
from workbench.tensor.operation import Operation
from workbench.tensor.ops._attention.call import Call
from workbench.tensor.ops._attention.mods import Function, KernelTemplate, Mod, Mods, cpu_loop
from workbench_kernels import cpu
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.tensor import coarse_math, cpu_math, gpu_math
from workbench_kernels.tensor.attention import tile_lists
from workbench_kernels.tensor.attention.tile_lists import Tiles
from workbench_kernels.tensor.attention.variants import Variant

_DTYPES: list[np.dtype] = [*FLOATS, *INTEGERS, *map(np.dtype, ["bool", "int8", "uint8", "int16", "uint16"])]
_LEAST_SCALE = 1e-20  # the kernels take the largest product for the largest score, and scale -inf with the rest
_PLAIN = Variant()

_widen = kernel(tile_lists.widen, boundscheck=False)
_find_documents = kernel(tile_lists.find_documents)  # with checks, since only those carry its ValueError to the host
_find_documents_on_cpu = cpu.compiled(boundscheck=False)(tile_lists.find_documents_on_cpu)
_list_tiles = KernelTemplate(tile_lists.list_tiles, max_threads=WARP * tile_lists.WARPS)


class Keywords(NamedTuple):
    scale: float | None
    score_mod: Function | None
    score_args: tuple[Any, ...]
    mask_mod: Function | None
    mask_args: tuple[Any, ...]
    documents: Array | None


class Checked(NamedTuple):
    scale: float
    variant: Variant  # whose documents are still the caller's ids
    mods: Mods | None

    @property
    def needs_positions(self) -> bool:
        """Whether it matters where in the sequence a query is."""
        mods = self.mods.given if self.mods else []
        return self.variant.documents is not None or any(each.uses("query") for each in mods)


def _unchanged(score: float, batch: int, head: int, query: int, key: int) -> float:
    return score


def checked(op: Operation, given: Keywords, q: Array, k: Array) -> Checked:
    scale = 1 / math.sqrt(q.shape[-1] or 1) if given.scale is None else _checks.real("scale", given.scale)
    score_mod = _unchanged if given.score_mod is None and scale < _LEAST_SCALE else given.score_mod
    score, score_args = _mod(op, "score_mod", score_mod, given.score_args)
    mask, mask_args = _mod(op, "mask_mod", given.mask_mod, given.mask_args)
    if score is None and mask is None and given.documents is None:
        return Checked(scale, _PLAIN, None)
    order.raise_failures()  # of earlier calls, since a program in PyTorch never waits through us
    shape = *k.shape[:-3], k.shape[-2]
    ids = None if given.documents is None else op.input("documents", given.documents, (I32,), shape)
    quick_forms = cpu_math if not op.on_gpu else gpu_math if q.dtype == F32 else coarse_math
    mods = Mods(score, mask, quick_forms) if score or mask else None
    return Checked(scale, Variant(ids, None, score_args, mask_args), mods)


def _mod(op: Operation, keyword: str, function: Any, given: Any) -> tuple[Mod | None, tuple[Any, ...] | None]:
    name = keyword.replace("mod", "args")
    if not isinstance(given, tuple | list):
        raise TypeError(f"{op.name}: {name} must be a tuple, such as (slopes,), got {_checks.describe(given)}")
    if function is None:
        if given:
            raise ValueError(f"{op.name}: {name} needs a {keyword}")
        return None, None
    pairs = [_argument(op, f"{name}[{i}]", each) for i, each in enumerate(given)]
    return Mod.of(keyword, function, tuple(kind for kind, _ in pairs)), tuple(value for _, value in pairs)


def _argument(op: Operation, name: str, value: Any) -> tuple[Any, Any]:
    """Its kind, as `Mod` has it, and what the kernels get."""
    if isinstance(value, bool | np.bool_):
        return np.bool_, np.bool_(value)
    if isinstance(value, int | np.integer):
        return np.int64, np.int64(_checks.integer(name, value, -(2**63), 2**63 - 1))
    if isinstance(value, float | np.floating):
        return np.float32, np.float32(value)
    is_narrow = op.dtype_of(name, value, _DTYPES) in (F16, BF16)
    array = op.input(name, value, _DTYPES, usable=lambda _: not is_narrow)
    if is_narrow:  # or else the formula would round every position that meets it to 16 bits
        narrow, array = array, op.empty(array.shape, F32)
        if op.on_gpu:
            _widen.launch_async(narrow.reshape(-1), array.reshape(-1), over=array.size)
        else:
            op.on_cpu(np.copyto, array, narrow)
    return (array.dtype, array.ndim), array if array.ndim else array.reshape(1)


def with_documents(op: Operation, variant: Variant, lengths: Array) -> Variant:
    """In place of the ids, where each position's document starts and ends."""
    if variant.documents is None:
        return variant
    ids = variant.documents.reshape(-1, variant.documents.shape[-1])
    documents = op.empty((*ids.shape, 2), I32)
    if op.on_gpu:
        _find_documents.launch_async(ids, lengths, documents, over=ids.size)
    else:
        op.on_cpu(_find_documents_on_cpu, ids, lengths, documents)
    return variant._replace(documents=documents)


def with_lists(
    call: Call, heads: int, rows: int, step: int, owns_keys: bool = False, from_end: bool = False
) -> Variant:
    """The call's variant, for a kernel that owns `rows` rows of one of `heads` heads, and streams `step` at a time."""
    op, variant, mods = call.op, call.variant, call.mods
    if mods is None or mods.mask is None:
        return variant
    (batch, query_heads, queries, _), keys = call.q.shape, call.k.shape[2]
    owners, sharing = (heads, query_heads // heads) if mods.mask.uses("head") else (1, 1)
    owned, streamed = (keys, queries) if owns_keys else (queries, keys)
    lists = op.empty((batch, owners, ceil_div(owned, rows), 1 + ceil_div(streamed, step)), I32)
    t = Tiles(queries, keys, sharing, rows, step, owns_keys, from_end)
    mods, count = mods._replace(score=None), math.prod(lists.shape[:3])
    arguments = lists, call.lengths, call.mask, variant._replace(score_args=None), t
    if op.on_gpu:
        _list_tiles.of(mods).launch_async(*arguments, grid=count, block=(WARP, tile_lists.WARPS))
    else:
        loop = cpu_loop(tile_lists.list_tiles_on_cpu, ("lists",), mods, variant)
        op.on_cpu(threaded(loop, count, sharing * rows * streamed), *arguments)
    return variant._replace(tile_lists=lists)
