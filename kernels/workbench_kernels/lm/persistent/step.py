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
from workbench_kernels.lm.persistent.new_position import Position
from workbench_kernels.lm.persistent.plan import (
    ATTENTION_NORM,
    DOWN,
    DOWN_BIAS,
    FEEDING_WARP,
    GATE_UP,
    GATE_UP_BIAS,
    KEY_WARP,
    MLP_NORM,
    OUTPUT,
    OUTPUT_BIAS,
    QKV,
    QKV_BIAS,
    Block,
    Plan,
    attended_width,
    entry,
    has_rows,
    qkv_width,
    quotient,
)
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


def _feed(plan: Plan, block: Block, weights: Array, position: Index, keys: Array, values: Array) -> None:
    layers = len(keys)
    for layer in ptx.rolled(layers):
        products.feed(plan, block, weights, entry(block, layer, QKV), qkv_width(plan), plan.width, False)
        attention.feed(plan, block, attention.share_of(plan, block, layer, position), layer, keys, values)
        products.feed(plan, block, weights, entry(block, layer, OUTPUT), plan.width, attended_width(plan), False)
        products.feed(plan, block, weights, entry(block, layer, GATE_UP), plan.mlp_width, plan.width, True)
        products.feed(plan, block, weights, entry(block, layer, DOWN), plan.width, plan.mlp_width, False)
    products.feed(plan, block, weights, entry(block, layers, QKV), plan.vocabulary, plan.width, False)


def _extend_cache(
    plan: Plan, block: Block, weights: Array, first_mailbox: Address, position: Position, keys: Array, values: Array
) -> None:
    for layer in ptx.rolled(len(keys)):
        share = attention.share_of(plan, block, layer, position.number)
        if share.split < share.splits:
            mailbox = mailboxes.of_layer(plan, first_mailbox, layer).qkv
            new_position.take_key_and_value(plan, block, share, layer, mailbox, weights, position, keys, values)


def decode_step(
    plan: Const[Plan],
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
    """The grid has `plan.blocks` blocks, which must all be resident, of BLOCK_THREADS threads.

    keys and values are [layers, sequences, groups, capacity, d], rotations is [positions, 2, d / 2], and packets is
    [layers, tasks, pairs of outputs, most splits, 4], all EMPTY. The shared arrays are those of `Block`.
    """
    slots_used, tiles_done = cuda.local.array(1, np.uint32), cuda.local.array(1, np.uint32)
    slots_used[0] = tiles_done[0] = 0
    warp = np.int64(np.uint32(hopper.warp_uniform(cuda.threadIdx.x >> 5)))
    block = Block(warp, ptx.shared_address(slots, 0), inputs, sums, residual, small, table, slots_used, tiles_done)
    position = new_position.locate(plan, positions, rotations, eps)
    for i in range(cuda.threadIdx.x, len(table), cuda.blockDim.x):
        table[i] = layer_table[i]
    ring.prepare(plan, block)
    cuda.syncthreads()
    layers, first_mailbox = len(keys), np.int64(ptx.address(mail, 0))
    if block.warp == FEEDING_WARP:
        _feed(plan, block, weights, position.number, keys, values)
        return
    if block.warp == KEY_WARP:
        _extend_cache(plan, block, weights, first_mailbox, position, keys, values)
        return

    products.start_residual(plan, block, weights, first_mailbox)
    chunk, cached = cuda.local.array(CHUNK_WORDS, np.uint32), cuda.local.array(CACHED_WORDS, np.uint32)
    for layer in ptx.rolled(layers):
        boxes = mailboxes.of_layer(plan, first_mailbox, layer)
        if has_rows(plan, qkv_width(plan)):
            bias = entry(block, layer, QKV_BIAS)
            products.load_chunk(plan, block, plan.width, chunk)
            mailboxes.receive_normalised(plan, block, boxes.x, weights, entry(block, layer, ATTENTION_NORM), eps)
            products.project(plan, block, chunk, weights, bias, qkv_width(plan), boxes.qkv)

        share = attention.share_of(plan, block, layer, position.number)
        if share.split < share.splits:
            attention.load_cached(plan, block, share.stop_key - share.first_key, cached)
            new_position.prepare_queries(plan, block, share, layer, boxes.qkv, weights, position)
            attention.attend_to_cache(plan, block, share, cached, weights)
            attention.merge_warps(plan, block, share, layer, packets, boxes.attended, weights)
            if share.splits > 1:
                attention.merge_splits(plan, block, share, layer, packets, boxes.attended, weights)

        if has_rows(plan, plan.width):
            bias = entry(block, layer, OUTPUT_BIAS)
            products.load_chunk(plan, block, attended_width(plan), chunk)
            mailboxes.receive(plan, block, boxes.attended, attended_width(plan))
            products.add_to_residual(plan, block, chunk, weights, bias, attended_width(plan), boxes.mlp_x)

        if has_rows(plan, plan.mlp_width):
            bias = entry(block, layer, GATE_UP_BIAS)
            products.load_chunk(plan, block, plan.width, chunk)
            mailboxes.receive_normalised(plan, block, boxes.mlp_x, weights, entry(block, layer, MLP_NORM), eps)
            products.project_swiglu(plan, block, chunk, weights, bias, boxes.hidden)

        if has_rows(plan, plan.width):
            bias = entry(block, layer, DOWN_BIAS)
            products.load_chunk(plan, block, plan.mlp_width, chunk)
            mailboxes.receive(plan, block, boxes.hidden, plan.mlp_width)
            products.add_to_residual(plan, block, chunk, weights, bias, plan.mlp_width, boxes.next_x)

    if has_rows(plan, plan.vocabulary):
        last_x = mailboxes.of_layer(plan, first_mailbox, layers).x
        products.load_chunk(plan, block, plan.width, chunk)
        mailboxes.receive_normalised(plan, block, last_x, weights, entry(block, layers, ATTENTION_NORM), eps)
        products.project_logits(plan, block, chunk, logits)
