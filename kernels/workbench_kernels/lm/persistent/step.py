"""A decoding step, from the embeddings to the logits, as one kernel with one block on each multiprocessor.

For each layer, with x [sequences, width]:

    q, k, v = split(rmsnorm(x) @ qkv.T)
    x += attention(rope(q), cache + rope(k), cache + v) @ output.T
    gate, up = split(rmsnorm(x) @ gate_up.T)
    x += (silu(gate) * up) @ down.T

A step has to read every weight once, and that should be all that it waits for. Each block owns an equal share of the
rows of every matrix. Which bytes it will need does not depend on any result, so one of its warps streams them, and the
cached keys and values, into a `ring` in shared memory, without ever waiting for other blocks. The other warps compute
the `products` and `attention`, and exchange their results with all blocks through `mailboxes`.
"""

from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.lm.persistent import attention, mailboxes, new_position, products, ring
from workbench_kernels.lm.persistent.attention import CACHED_WORDS
from workbench_kernels.lm.persistent.layout import (
    ATTENTION_NORM,
    DOWN,
    DOWN_BIAS,
    GATE_UP,
    GATE_UP_BIAS,
    KEY_WARP,
    MLP_NORM,
    OUTPUT,
    OUTPUT_BIAS,
    PRODUCER_WARP,
    QKV,
    QKV_BIAS,
    Block,
    Dims,
    attended_width,
    entry,
    has_rows,
    qkv_width,
    quotient,
)
from workbench_kernels.lm.persistent.new_position import Position
from workbench_kernels.lm.persistent.products import CHUNK_WORDS
from workbench_kernels.params import Address, Array, Const, In, Index, InOut, Out, Shared

F = TypeVar("F")


def open_mailboxes(embedding: In[F], tokens: In[np.int32], mail: Out[np.uint32]) -> None:
    """Post the tokens' embeddings in the first mailbox, and empty the others. A thread writes four words."""
    word, width = 4 * np.int64(cuda.grid(1)), embedding.shape[1]
    sequence = quotient(2 * word, width)
    if sequence < len(tokens):
        x = ptx.load_floats(embedding, (tokens[sequence] - sequence) * width + 2 * word, 8)
        ptx.store_words(mail, word, ptx.pack(embedding, x))
    elif word < mail.size:
        ptx.store_words(mail, word, (mailboxes.EMPTY, mailboxes.EMPTY, mailboxes.EMPTY, mailboxes.EMPTY))


def _feed(dims: Dims, block: Block, weights: Array, position: Index, keys: Array, values: Array) -> None:
    layers = len(keys)
    for layer in ptx.rolled(layers):
        products.feed(dims, block, weights, entry(block, layer, QKV), qkv_width(dims), dims.width, False)
        attention.feed(dims, block, attention.share_of(dims, block, layer, position), layer, keys, values)
        products.feed(dims, block, weights, entry(block, layer, OUTPUT), dims.width, attended_width(dims), False)
        products.feed(dims, block, weights, entry(block, layer, GATE_UP), dims.mlp_width, dims.width, True)
        products.feed(dims, block, weights, entry(block, layer, DOWN), dims.width, dims.mlp_width, False)
    products.feed(dims, block, weights, entry(block, layers, QKV), dims.vocabulary, dims.width, False)


def _extend_cache(
    dims: Dims, block: Block, weights: Array, first_mailbox: Address, position: Position, keys: Array, values: Array
) -> None:
    for layer in ptx.rolled(len(keys)):
        share = attention.share_of(dims, block, layer, position.number)
        if share.split < share.splits:
            mailbox = mailboxes.of_layer(dims, first_mailbox, layer).qkv
            new_position.take_key_and_value(dims, block, share, layer, mailbox, weights, position, keys, values)


def decode_step(
    dims: Const[Dims],
    weights: In[F],
    layer_table: In[np.int64],
    eps: np.float32,
    rotations: In[np.float32],
    positions: In[np.int32],
    keys: InOut[F],
    values: InOut[F],
    mail: InOut[np.uint32],
    packets: InOut[np.uint32],
    logits: Out[np.float32],
    slots: Shared[np.uint8],
    inputs: Shared[np.uint32],
    sums: Shared[np.float32],
    residual: Shared[np.float32],
    small: Shared[np.float32],
    table: Shared[np.int64],
) -> None:
    """The grid has `dims.blocks` blocks, which must all be resident, of BLOCK_THREADS threads.

    keys and values are [layers, sequences, groups, capacity, d], rotations is [positions, 2, d / 2], and packets is
    [layers, tasks, pairs of outputs, most splits, 4], all EMPTY. The shared arrays are those of `Block`.
    """
    slots_used, tiles_done = cuda.local.array(1, np.uint32), cuda.local.array(1, np.uint32)
    slots_used[0] = tiles_done[0] = 0
    warp = np.int64(np.uint32(hopper.warp_uniform(cuda.threadIdx.x >> 5)))
    block = Block(warp, ptx.shared_address(slots, 0), inputs, sums, residual, small, table, slots_used, tiles_done)
    position = new_position.locate(dims, positions, rotations, eps)
    for i in range(cuda.threadIdx.x, len(table), cuda.blockDim.x):
        table[i] = layer_table[i]
    ring.prepare(dims, block)
    cuda.syncthreads()
    layers, first_mailbox = len(keys), np.int64(ptx.address(mail, 0))
    if block.warp == PRODUCER_WARP:
        _feed(dims, block, weights, position.number, keys, values)
        return
    if block.warp == KEY_WARP:
        _extend_cache(dims, block, weights, first_mailbox, position, keys, values)
        return

    products.start_residual(dims, block, weights, first_mailbox)
    chunk, cached = cuda.local.array(CHUNK_WORDS, np.uint32), cuda.local.array(CACHED_WORDS, np.uint32)
    for layer in ptx.rolled(layers):
        boxes = mailboxes.of_layer(dims, first_mailbox, layer)
        if has_rows(dims, qkv_width(dims)):
            bias = entry(block, layer, QKV_BIAS)
            products.load_chunk(dims, block, dims.width, chunk)
            mailboxes.receive_normalised(dims, block, boxes.x, weights, entry(block, layer, ATTENTION_NORM), eps)
            products.project(dims, block, chunk, weights, bias, qkv_width(dims), boxes.qkv)

        share = attention.share_of(dims, block, layer, position.number)
        if share.split < share.splits:
            attention.load_cached(dims, block, share.stop_key - share.first_key, cached)
            new_position.prepare_queries(dims, block, share, layer, boxes.qkv, weights, position)
            attention.attend_to_cache(dims, block, share, cached, weights)
            attention.merge_warps(dims, block, share, layer, packets, boxes.attended, weights)
            if share.splits > 1:
                attention.merge_splits(dims, block, share, layer, packets, boxes.attended, weights)

        if has_rows(dims, dims.width):
            bias = entry(block, layer, OUTPUT_BIAS)
            products.load_chunk(dims, block, attended_width(dims), chunk)
            mailboxes.receive(dims, block, boxes.attended, attended_width(dims))
            products.add_to_residual(dims, block, chunk, weights, bias, attended_width(dims), boxes.mlp_x)

        if has_rows(dims, dims.mlp_width):
            bias = entry(block, layer, GATE_UP_BIAS)
            products.load_chunk(dims, block, dims.width, chunk)
            mailboxes.receive_normalised(dims, block, boxes.mlp_x, weights, entry(block, layer, MLP_NORM), eps)
            products.project_swiglu(dims, block, chunk, weights, bias, boxes.hidden)

        if has_rows(dims, dims.width):
            bias = entry(block, layer, DOWN_BIAS)
            products.load_chunk(dims, block, dims.mlp_width, chunk)
            mailboxes.receive(dims, block, boxes.hidden, dims.mlp_width)
            products.add_to_residual(dims, block, chunk, weights, bias, dims.mlp_width, boxes.next_x)

    if has_rows(dims, dims.vocabulary):
        last_x = mailboxes.of_layer(dims, first_mailbox, layers).x
        products.load_chunk(dims, block, dims.width, chunk)
        mailboxes.receive_normalised(dims, block, last_x, weights, entry(block, layers, ATTENTION_NORM), eps)
        products.project_logits(dims, block, chunk, logits)
