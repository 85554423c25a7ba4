"""The key/value cache, and attention to it."""

import functools

from workbench import tensor
from workbench._runtime import pieces
from workbench._runtime.recording import run_on_host
from workbench.launch import kernel
from workbench.lm._buffers import queries_and_keys, split_heads
from workbench.lm._memory import Array, allocate
from workbench.lm._transformer import Transformer
from workbench.lm.config import Config
from workbench_kernels.arithmetic import ceil_div, round_up
from workbench_kernels.collectives import WARP
from workbench_kernels.lm import cache_attention, cache_attention_cpu
from workbench_kernels.lm.cache_attention import Layout
from workbench_kernels.lm.projections import VECTOR
from workbench_kernels.tensor.cpu_blocks import BLOCK_COLUMNS

_extend_and_attend = kernel(
    cache_attention.extend_and_attend,
    max_threads=cache_attention.MAX_THREADS,
    early_start=True,
    fastmath=True,
    boundscheck=False,
)
_store_prompts = kernel(cache_attention.store_prompts, boundscheck=False)

_MAX_SPLITS = 32
_BLOCKS_PER_MULTIPROCESSOR = 4
_SHORT_CONTEXT = 1024
# On the CPU, attention to fewer cached elements is not worth waking a thread for.
_LEAST_ELEMENTS_PER_THREAD = 1 << 19


class KVCache:
    """`keys` and `values` are [layers, sequences, key/value heads, capacity, head width]."""

    def __init__(self, model: Transformer, sequences: int, capacity: int) -> None:
        config, device = model.config, model.device
        self._model, self.sequences, self.capacity = model, sequences, capacity
        self.rotations = model.rotations(capacity)
        width = round_up(config.head_dim, VECTOR if device.is_gpu else BLOCK_COLUMNS)
        shape = 2, config.num_hidden_layers, sequences, config.num_key_value_heads, capacity, width
        both = allocate(
            device, lambda empty: empty(shape, model.dtype), "use fewer prompts or a smaller max_new_tokens"
        )
        self.keys, self.values = both if width == config.head_dim else tensor.zeros(shape, model.dtype, device)
        if device.is_gpu:
            self._layout = layout = _layout(model, sequences, capacity)
            tasks = sequences * layout.groups * cache_attention.blocks_per_group(layout)
            wanted = ceil_div(_BLOCKS_PER_MULTIPROCESSOR * device.processors, tasks)
            self._grid = tasks, min(wanted, _MAX_SPLITS, ceil_div(capacity, layout.least_split_keys))
            self._part_floats = layout.block_heads * cache_attention.part_width(layout)
            self._split_parts = tensor.zeros((*self._grid, self._part_floats), "float32", device)
            self._arrivals = tensor.zeros(tasks, "int32", device)

    def store(self, sequences: Array, layer: int, qkv: Array) -> None:
        """Keep the keys and values of the first positions of these sequences. RoPE has already rotated the keys."""
        config, keys, values = self._model.config, self.keys[layer], self.values[layer]
        if not self._model.device.is_gpu:
            run_on_host(functools.partial(_store_on_cpu, config, sequences, qkv, keys, values))
            return
        head_words = config.head_dim * qkv.itemsize // 4
        words = 1 if head_words % 4 else 4
        threads = len(qkv) * config.num_key_value_heads * head_words // words
        by_prompt = qkv.reshape(len(sequences), -1, qkv.shape[1])
        _store_prompts.launch_async(self._layout, by_prompt, sequences, keys, values, words, over=threads)

    def attend(self, positions: Array, layer: int, qkv: Array, attended: Array) -> None:
        """Apply RoPE to one new position of each sequence, add it to the cache, and attend to all that it then holds.

        Any QK-norm comes first. A recording reads `positions` anew.
        """
        config, keys, values = self._model.config, self.keys[layer], self.values[layer]
        window = min(config.window(layer) or self.capacity, self.capacity)
        weights = self._model.weights.layers[layer]
        qk_gains = weights.query_norm, weights.key_norm
        if not self._model.device.is_gpu:
            if config.qk_norm:
                for heads, gain in zip(queries_and_keys(config, qkv), qk_gains, strict=True):
                    tensor.rmsnorm(heads, gain, config.rms_norm_eps, out=heads)
            run_on_host(
                functools.partial(_attend_on_cpu, qkv, self.rotations, positions, window, keys, values, attended)
            )
            return
        layout = self._layout
        _extend_and_attend.launch_async(
            *(layout, qkv, *qk_gains, config.rms_norm_eps, self.rotations, positions, window, keys, values, attended),
            *(self._split_parts, self._arrivals),
            *(layout.block_heads * layout.padded_width, layout.warps * self._part_floats),
            grid=self._grid,
            block=layout.warps * WARP,
        )


def _layout(model: Transformer, sequences: int, capacity: int) -> Layout:
    config, width = model.config, round_up(model.config.head_dim, VECTOR)
    heads, groups = config.num_attention_heads, config.num_key_value_heads
    # Heads that share a block read their keys once. With few heads and keys, spreading them out is quicker.
    is_small = sequences * heads <= model.device.processors and capacity <= _SHORT_CONTEXT
    per_group = heads // groups
    block_heads = 1 if is_small else ceil_div(per_group, ceil_div(per_group, cache_attention.MAX_BLOCK_HEADS))
    return Layout(
        heads=heads,
        groups=groups,
        head_width=config.head_dim,
        padded_width=width,
        key_lanes=1 << (width // VECTOR - 1).bit_length(),
        block_heads=block_heads,
        warps=8 if sequences * groups <= 2 * model.device.processors else 4,
        least_split_keys=256,
    )


def _store_on_cpu(config: Config, sequences: Array, qkv: Array, keys: Array, values: Array) -> None:
    _, new_keys, new_values = split_heads(config, qkv, len(sequences))
    place = sequences, slice(None), *map(slice, new_keys.shape[2:])
    keys[place], values[place] = new_keys, new_values


def _attend_on_cpu(
    qkv: Array, rotations: Array, positions: Array, window: int, keys: Array, values: Array, out: Array
) -> None:
    (sequences, groups, _, _), width = keys.shape, 2 * rotations.shape[2]
    qkv, out = qkv.reshape(sequences, -1, width), out.reshape(sequences, -1, width)
    tasks, per_task = sequences * groups, width * min(window, max(positions.tolist()) + 1)
    length = ceil_div(_LEAST_ELEMENTS_PER_THREAD, per_task)

    def attend(first: int) -> None:
        stop = min(first + length, tasks)
        cache_attention_cpu.extend_and_attend(first, stop, qkv, rotations, positions, window, keys, values, out)

    pieces.in_threads(attend, range(0, tasks, length))
