"""The host's side of the persistent decoding kernel: what it supports, its sizes, and its launch."""

from typing import NamedTuple

import numpy as np

from workbench._runtime import memory
from workbench.launch import kernel
from workbench.lm._generation.kv_cache import KVCache
from workbench.lm._memory import Array, allocator
from workbench.lm._transformer import Transformer
from workbench.lm._weights import Weights
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.lm.persistent import attention, layout, mailboxes, products, ring, step
from workbench_kernels.lm.persistent.layout import Dims

# With several sequences or wide heads, some addresses that last for the whole step no longer fit in registers.
_decode_step = kernel(
    step.decode_step,
    max_threads=layout.BLOCK_THREADS,
    min_blocks=1,
    cooperative=True,
    fastmath=True,
    lints={"register-spills": "allow", "local-memory": "allow"},
    boundscheck=False,
)
_open_mailboxes = kernel(step.open_mailboxes, boundscheck=False)

_LEAST_SLOTS = 2
# Up to here, one block attends sooner than several could merge their results.
_UNSPLIT_CACHE_ELEMENTS = 1 << 15


class SharedLengths(NamedTuple):
    """Of the kernel's shared arrays."""

    slots: int
    inputs: int
    sums: int
    residual: int
    small: int
    table: int

    @property
    def nbytes(self) -> int:
        return self.slots + 4 * (self.inputs + self.sums + self.residual + self.small) + 8 * self.table


class PersistentStep:
    """One kernel for the whole step, which streams the weights once for up to eight sequences."""

    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self._model, self._cache = model, cache
        self._dims = dims = make_dims(model, cache.sequences)
        layers, tasks = model.config.num_hidden_layers, cache.sequences * dims.groups
        self._table = memory.to_device(layer_table(model.weights).reshape(-1), model.device.index)
        mail_bytes = mailboxes.of_layer(dims, 0, layers).qkv
        self._mail = allocator(model.device)(mail_bytes // 4, np.uint32)
        packets = layers, tasks, attention.output_pairs(dims), attention.most_splits(dims), 4
        self._packets = memory.to_device(np.full(packets, mailboxes.EMPTY, np.uint32), model.device.index)

    @classmethod
    def supports(cls, model: Transformer, sequences: int) -> bool:
        device = model.device
        if not (device.is_gpu and device.capability == 90 and model.dtype.itemsize == 2):
            return False
        dims = make_dims(model, sequences)
        widths = dims.width, dims.mlp_width, layout.attended_width(dims)
        return (
            model.activation is None
            and sequences <= layout.MAX_SEQUENCES
            and sequences * dims.groups <= dims.blocks
            and dims.heads // dims.groups <= layout.MAX_HEADS_PER_GROUP
            and dims.head_width <= layout.MAX_HEAD_WIDTH
            and dims.head_width % 16 == 0
            and not any(width % layout.WIDTH_MULTIPLE for width in widths)
            and mailboxes.vectors_per_thread(max(widths)) <= mailboxes.MAX_VECTORS
            and sequences * mailboxes.vectors_per_thread(dims.width) <= mailboxes.MAX_VECTORS
            and dims.slots >= _LEAST_SLOTS
        )

    def __call__(self, tokens: Array, positions: Array, logits: Array) -> None:
        model, cache, dims = self._model, self._cache, self._dims
        _open_mailboxes.launch_async(model.weights.embedding, tokens, self._mail, over=self._mail.size // 4)
        _decode_step.launch_async(
            *(dims, model.weights.flat, self._table, model.config.rms_norm_eps, cache.rotations, positions),
            *(cache.keys, cache.values, self._mail, self._packets, logits),
            *shared_lengths(dims, model.config.num_hidden_layers),
            grid=dims.blocks,
            block=layout.BLOCK_THREADS,
        )


def make_dims(model: Transformer, sequences: int) -> Dims:
    """The ring gets all the shared memory that the rest leaves."""
    config, device = model.config, model.device
    widths = config.hidden_size, config.intermediate_size, config.num_attention_heads * config.head_dim
    dims = Dims(
        is_bfloat16=model.dtype != np.float16,
        sequences=sequences,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=config.num_attention_heads,
        groups=config.num_key_value_heads,
        head_width=config.head_dim,
        vocabulary=config.vocab_size,
        blocks=device.processors,
        slots=0,
        # Four spare words put the sequences' rows on different banks.
        input_pitch=max(round_up(width, products.chunk_width(width)) for width in widths) // 2 + 4,
        unsplit_keys=_UNSPLIT_CACHE_ELEMENTS // config.head_dim,
    )
    spare_bytes = device.max_shared_bytes - shared_lengths(dims, config.num_hidden_layers).nbytes
    return dims._replace(slots=spare_bytes // ring.SLOT_BYTES)


def shared_lengths(dims: Dims, layers: int) -> SharedLengths:
    return SharedLengths(
        slots=dims.slots * ring.SLOT_BYTES,
        inputs=max(dims.sequences * dims.input_pitch, attention.query_word(dims, dims.heads // dims.groups)),
        sums=layout.SUM_BUFFERS * layout.WARPS * dims.sequences * layout.TILE_ROWS,
        residual=round_up(ceil_div(dims.width, dims.blocks), layout.TILE_ROWS) * dims.sequences,
        small=attention.SMALL_FLOATS,
        table=(layers + 1) * layout.TABLE_WIDTH,
    )


def layer_table(weights: Weights) -> np.ndarray:
    def start(view: Array) -> int:
        return layout.ABSENT if view is None else (view.data.ptr - weights.flat.data.ptr) // view.itemsize

    table = np.full((len(weights.layers) + 1, layout.TABLE_WIDTH), layout.ABSENT, np.int64)
    for index, layer in enumerate(weights.layers):
        table[index, : layout.WINDOW] = [start(getattr(layer, name)) for name in layout.COLUMNS[: layout.WINDOW]]
        table[index, layout.WINDOW] = weights.config.window(index) or layout.ABSENT
    table[-1, [layout.QKV, layout.ATTENTION_NORM]] = start(weights.head), start(weights.final_norm)
    return table
