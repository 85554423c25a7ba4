"""The host's side of the persistent decoding kernel: what it supports, its sizes, and its launch."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from workbench import tensor
from workbench._runtime import memory
from workbench.launch import Kernel, kernel
from workbench.lm._generation.kv_cache import KVCache
from workbench.lm._memory import Array, allocator
from workbench.lm._transformer import Transformer
from workbench.lm._weights import Weights
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.collectives import WARP
from workbench_kernels.lm.persistent import attention, layout, mailboxes, products, ring, step
from workbench_kernels.lm.persistent.layout import Dims

KEPT_ACTIVATIONS = 8
# These come from the slow paths that sin, cos and ** keep for huge arguments.
FORMULA_LINTS = {"double-precision": "allow", "local-memory": "allow"}
_open_mailboxes = kernel(step.open_mailboxes, boundscheck=False)

_LEAST_SLOTS = 2
# Wider inputs come in pieces, which leaves more of the shared memory to the ring.
_USUAL_INPUT_BYTES = 64 << 10
# Up to here, one block attends sooner than several could merge their results.
_UNSPLIT_CACHE_ELEMENTS = 1 << 15


@functools.lru_cache(KEPT_ACTIVATIONS)
def decode_kernel(activation: Callable[[float], float]) -> Kernel:
    # A long formula, or wide heads, may leave no registers for some addresses that last for the whole step.
    lints = FORMULA_LINTS | {"register-spills": "allow"}
    function, threads = step.decode_kernel(activation), layout.BLOCK_THREADS
    return kernel(function, max_threads=threads, min_blocks=1, cooperative=True, lints=lints, boundscheck=False)


class SharedLengths(NamedTuple):
    """Of the kernel's shared arrays."""

    slots: int
    inputs: int
    gains: int
    sums: int
    residual: int
    small: int
    table: int
    positions: int

    @property
    def nbytes(self) -> int:
        words = self.inputs + self.gains + self.sums + self.residual + self.small + self.positions
        return self.slots + 4 * words + 8 * self.table


class PersistentStep:
    """One kernel for the whole step, which streams the weights once for up to 32 sequences."""

    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self._model, self._cache = model, cache
        self._dims = dims = make_dims(model)
        layers, tasks = model.config.num_hidden_layers, cache.sequences * dims.groups
        self._table = memory.to_device(layer_table(model.weights).reshape(-1), model.device.index)
        mail_bytes = mailboxes.of_layer(dims, cache.sequences, 0, layers).qkv
        self._mail = allocator(model.device)(mail_bytes // 4, np.uint32)
        packets = layers, tasks, attention.output_pairs(dims), min(WARP, max(1, dims.blocks // tasks)), 4
        self._packets = memory.to_device(np.full(packets, mailboxes.EMPTY, np.uint32), model.device.index)

    @classmethod
    def supports(cls, model: Transformer, sequences: int) -> bool:
        device = model.device
        if not (device.is_gpu and device.capability == 90 and model.dtype.itemsize == 2):
            return False
        dims = make_dims(model)
        widths = dims.width, dims.mlp_width, layout.attended_width(dims)
        return (
            sequences <= layout.MAX_SEQUENCES
            and dims.heads // dims.groups <= layout.MAX_HEADS_PER_GROUP
            and dims.head_width <= layout.MAX_HEAD_WIDTH
            and dims.head_width % 16 == 0
            and not any(width % layout.WIDTH_MULTIPLE for width in widths)
            and shared_lengths(model, sequences).slots >= _LEAST_SLOTS * ring.SLOT_BYTES
        )

    def __call__(self, tokens: Array, positions: Array, logits: Array) -> None:
        model, cache, dims = self._model, self._cache, self._dims
        _open_mailboxes.launch_async(model.weights.embedding, tokens, self._mail, over=self._mail.size // 4)
        eps, held_columns = model.config.rms_norm_eps, _held_columns(dims, cache.sequences)
        decode_kernel((model.activation or tensor.silu).on_gpu).launch_async(
            *(dims, model.weights.flat, self._table, eps, held_columns, cache.rotations, positions),
            *(cache.keys, cache.values, self._mail, self._packets, logits),
            *shared_lengths(model, cache.sequences),
            grid=dims.blocks,
            block=layout.BLOCK_THREADS,
        )


def make_dims(model: Transformer) -> Dims:
    config = model.config
    return Dims(
        is_bfloat16=model.dtype != np.float16,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        groups=config.num_key_value_heads,
        head_width=config.head_dim,
        vocabulary=config.vocab_size,
        blocks=model.device.processors,
        unsplit_keys=_UNSPLIT_CACHE_ELEMENTS // config.head_dim,
    )


def _held_columns(dims: Dims, sequences: int) -> int:
    """Enough for a chunk of any matrix, and for all that RMSNorm takes, since many tiles read that."""
    widths = dims.mlp_width, layout.attended_width(dims)
    affordable = _USUAL_INPUT_BYTES // (2 * sequences * ring.ROW_ELEMENTS) * ring.ROW_ELEMENTS
    least = max(products.whole_chunks(dims.width), *map(products.chunk_width, widths))
    return max(least, min(affordable, max(map(products.whole_chunks, widths))))


def shared_lengths(model: Transformer, sequences: int) -> SharedLengths:
    """The ring gets all the shared memory that the rest leaves."""
    dims = make_dims(model)
    for_attention = attention.query_word(dims, dims.heads // dims.groups)
    rest = SharedLengths(
        slots=0,
        inputs=max(sequences * _held_columns(dims, sequences) // 2, for_attention),
        gains=products.whole_chunks(dims.width) // 2,
        sums=(sequences + 1) * layout.SUMS_PITCH,
        residual=2 * layout.THREADS * ceil_div(dims.width, dims.blocks * layout.TILE_ROWS),
        small=attention.SMALL_FLOATS,
        table=(model.config.num_hidden_layers + 1) * layout.TABLE_WIDTH,
        positions=layout.MAX_SEQUENCES,
    )
    return rest._replace(slots=(model.device.max_shared_bytes - rest.nbytes) // ring.SLOT_BYTES * ring.SLOT_BYTES)


def layer_table(weights: Weights) -> np.ndarray:
    def start(view: Array) -> int:
        return layout.ABSENT if view is None else (view.data.ptr - weights.flat.data.ptr) // view.itemsize

    table = np.full((len(weights.layers) + 1, layout.TABLE_WIDTH), layout.ABSENT, np.int64)
    for index, layer in enumerate(weights.layers):
        table[index, : layout.WINDOW] = [start(getattr(layer, name)) for name in layout.COLUMNS[: layout.WINDOW]]
        table[index, layout.WINDOW] = weights.config.window(index) or layout.ABSENT
    table[-1, [layout.QKV, layout.ATTENTION_NORM]] = start(weights.head), start(weights.final_norm)
    return table
