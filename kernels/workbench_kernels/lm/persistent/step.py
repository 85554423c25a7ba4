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

from workbench_kernels import ptx
from workbench_kernels.lm.persistent import attention, mailboxes, products, ring
from workbench_kernels.lm.persistent.attention import CACHED_WORDS
from workbench_kernels.lm.persistent.plan import (
    ATTENTION_NORM,
    DOWN,
    DOWN_BIAS,
    GATE_UP,
    GATE_UP_BIAS,
    MLP_NORM,
    OUTPUT,
    OUTPUT_BIAS,
    QKV,
    QKV_BIAS,
    WARPS,
    Block,
    Plan,
    attended_width,
    entry,
    has_rows,
    qkv_width,
    quotient,
    warp_index,
)
from workbench_kernels.params import Array, Const, In, InOut, Out, Shared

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


def _feed(plan: Plan, block: Block, weights: Array, position: int, keys: Array, values: Array) -> None:
    layers = len(keys)
    for layer in ptx.rolled(layers):
        products.feed(plan, block, weights, entry(block, layer, QKV), qkv_width(plan), plan.width, False)
        attention.feed(plan, block, attention.share_of(plan, block, layer, position), layer, keys, values)
        products.feed(plan, block, weights, entry(block, layer, OUTPUT), plan.width, attended_width(plan), False)
        products.feed(plan, block, weights, entry(block, layer, GATE_UP), plan.mlp_width, plan.width, True)
        products.feed(plan, block, weights, entry(block, layer, DOWN), plan.width, plan.mlp_width, False)
    products.feed(plan, block, weights, entry(block, layers, QKV), plan.vocabulary, plan.width, False)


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
    """The grid has `plan.blocks` blocks, which must all be resident, of WARPS + 1 warps.

    keys and values are [layers, sequences, groups, capacity, d], rotations is [positions, 2, d / 2], and packets is
    [layers, tasks, pairs of outputs, most splits, 4], all EMPTY. The shared arrays are those of `Block`.
    """
    slots_used, tiles_done = cuda.local.array(1, np.uint32), cuda.local.array(1, np.uint32)
    slots_used[0] = tiles_done[0] = 0
    block = Block(ptx.shared_address(slots, 0), inputs, sums, residual, small, table, slots_used, tiles_done)
    position = np.int64(positions[quotient(attention.own_task(plan), plan.groups)])
    for i in range(cuda.threadIdx.x, len(table), cuda.blockDim.x):
        table[i] = layer_table[i]
    ring.prepare(plan, block)
    cuda.syncthreads()
    if warp_index() == WARPS:
        _feed(plan, block, weights, position, keys, values)
        return

    layers, first_mailbox = len(keys), np.int64(ptx.address(mail, 0))
    angle = position * plan.head_width + attention.own_column(plan)
    angles = ptx.load_floats(rotations, angle, 2) + ptx.load_floats(rotations, angle + plan.head_width // 2, 2)
    products.start_residual(plan, block, weights, first_mailbox)
    for layer in ptx.rolled(layers):
        boxes = mailboxes.of_layer(plan, first_mailbox, layer)
        if has_rows(plan, qkv_width(plan)):
            mailboxes.receive_normalised(plan, block, boxes.x, weights, entry(block, layer, ATTENTION_NORM), eps)
        products.project(plan, block, weights, entry(block, layer, QKV_BIAS), qkv_width(plan), boxes.qkv)

        share = attention.share_of(plan, block, layer, position)
        if share.split < share.splits:
            cached = cuda.local.array(CACHED_WORDS, np.uint32)
            attention.load_cached(plan, block, share.stop_key - share.first_key, cached)
            attention.take_new_position(
                plan, block, share, layer, boxes.qkv, weights, eps, angles, position, keys, values
            )
            attention.attend_to_cache(plan, block, share, cached, weights)
            attention.merge_warps(plan, block, share, layer, packets, boxes.attended, weights)
            if share.splits > 1:
                attention.merge_splits(plan, block, share, layer, packets, boxes.attended, weights)
        if has_rows(plan, plan.width):
            mailboxes.receive(plan, block, boxes.attended, attended_width(plan))
        output_bias = entry(block, layer, OUTPUT_BIAS)
        products.add_to_residual(plan, block, weights, output_bias, attended_width(plan), boxes.mlp_x)

        if has_rows(plan, plan.mlp_width):
            mailboxes.receive_normalised(plan, block, boxes.mlp_x, weights, entry(block, layer, MLP_NORM), eps)
        products.project_swiglu(plan, block, weights, entry(block, layer, GATE_UP_BIAS), boxes.hidden)
        if has_rows(plan, plan.width):
            mailboxes.receive(plan, block, boxes.hidden, plan.mlp_width)
        products.add_to_residual(plan, block, weights, entry(block, layer, DOWN_BIAS), plan.mlp_width, boxes.next_x)

    last_x = mailboxes.of_layer(plan, first_mailbox, layers).x
    mailboxes.receive_normalised(plan, block, last_x, weights, entry(block, layers, ATTENTION_NORM), eps)
    products.project_logits(plan, block, logits)
