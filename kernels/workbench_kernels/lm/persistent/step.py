"""A decoding step, from the embeddings to the logits, as one kernel with one block on each multiprocessor.

For each layer, with x [sequences, width]:

    q, k, v = split(rmsnorm(x) @ qkv.T)
    x += attention(rope(q), cache + rope(k), cache + v) @ output.T
    gate, up = split(rmsnorm(x) @ gate_up.T)
    x += (activation(gate) * up) @ down.T

A step has to read every weight once, and that should be all that it waits for. Each block owns an equal share of the
rows of every matrix. Which bytes it will need does not depend on any result, so one of its warps streams them, and the
cached keys and values, into a `ring` in shared memory, without ever waiting for other blocks. The other warps compute
the `products` and `attention`, and exchange their results with all blocks through `mailboxes`.
"""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numba import cuda

from workbench_kernels import hopper, ptx
from workbench_kernels.arithmetic import ceil_div
from workbench_kernels.lm.persistent import attention, mailboxes, new_position, products, ring
from workbench_kernels.lm.persistent.attention import CACHED_WORDS
from workbench_kernels.lm.persistent.layout import (
    ATTENTION_NORM,
    BLOCK_THREADS,
    DOWN_BIAS,
    GATE_UP_BIAS,
    KEY_WARP,
    MLP_NORM,
    OUTPUT,
    OUTPUT_BIAS,
    PRODUCER_WARP,
    QKV_BIAS,
    TILES_DONE,
    Block,
    Dims,
    attended_width,
    entry,
    qkv_width,
    quotient,
)
from workbench_kernels.lm.persistent.mailboxes import VECTOR
from workbench_kernels.params import Address, Array, Const, In, InOut, Out, Shared

F = TypeVar("F")


def open_mailboxes(embedding: In[F], tokens: In[np.int32], mail: Out[np.uint32]) -> None:
    """Post the tokens' embeddings in the first mailbox, and empty the others. A thread writes four words."""
    vector, width = np.int64(cuda.grid(1)), embedding.shape[1]
    word, column = 4 * vector, quotient(vector, len(tokens))
    if VECTOR * column < width:
        x = ptx.load_floats(embedding, tokens[vector - column * len(tokens)] * width + VECTOR * column, VECTOR)
        ptx.store_words(mail, word, ptx.pack(embedding, x))
    elif word < mail.size:
        ptx.store_words(mail, word, (mailboxes.EMPTY, mailboxes.EMPTY, mailboxes.EMPTY, mailboxes.EMPTY))


def _feed(dims: Dims, block: Block, weights: Array, keys: Array, values: Array) -> None:
    """One loop serves every matrix, which keeps the code small."""
    none, layers = np.int64(0), len(keys)
    shares = (
        products.tiles_of(dims, qkv_width(dims), dims.width, none),
        products.tiles_of(dims, dims.width, attended_width(dims), none),
        products.tiles_of(dims, dims.mlp_width, dims.width, dims.mlp_width),
        products.tiles_of(dims, dims.width, dims.mlp_width, none),
    )
    head = products.tiles_of(dims, dims.vocabulary, dims.width, none)
    for number in ptx.rolled(len(shares) * layers + 1):
        layer, matrix = divmod(number, len(shares))
        for turn in ptx.rolled(attention.turns(dims, block) if matrix == OUTPUT else none):
            attention.feed(dims, block, attention.share_of(dims, block, layer, turn), layer, keys, values)
        products.feed(block, weights, entry(block, layer, matrix), shares[matrix] if layer < layers else head)


def _extend_cache(
    dims: Dims, block: Block, weights: Array, first_mailbox: Address, rotations: Array, keys: Array, values: Array
) -> None:
    for layer in ptx.rolled(len(keys)):
        mailbox = mailboxes.of_layer(dims, block.sequences, first_mailbox, layer).qkv
        for turn in ptx.rolled(attention.turns(dims, block)):
            share = attention.share_of(dims, block, layer, turn)
            if share.split < share.splits:
                new_position.take_key_and_value(dims, block, share, layer, mailbox, weights, rotations, keys, values)


def decode_kernel(activation: Callable[[float], float]) -> Callable[..., None]:
    def decode_step(
        dims: Const[Dims],
        weights: In[F],
        layer_table: In[np.int64],
        eps: np.float32,
        held_columns: np.uint32,
        rotations: In[np.float32],
        positions: In[np.int32],
        keys: InOut[F],
        values: InOut[F],
        mail: InOut[np.uint32],
        packets: InOut[np.uint32],
        logits: Out[np.float32],
        slots: Shared[np.uint8],
        inputs: Shared[np.uint32],
        gains: Shared[np.uint32],
        sums: Shared[np.float32],
        residual: Shared[np.float32],
        small: Shared[np.float32],
        table: Shared[np.int64],
        held_positions: Shared[np.int32],
    ) -> None:
        """The grid has `dims.blocks` blocks, which must all be resident, of BLOCK_THREADS threads.

        keys and values are [layers, sequences, groups, capacity, d], rotations is [positions, 2, d / 2], and packets is
        [layers, tasks, pairs of outputs, most splits, 4], all EMPTY. The shared arrays are those of `Block`.
        """
        counters = cuda.local.array(3, np.uint32)
        counters[TILES_DONE] = 0
        # The mask tells the compiler that these are small, so that it computes with them in 32 bits.
        sequences, most_splits = len(positions) & 63, packets.shape[3] & 63
        address = ptx.shared_address
        block = Block(
            warp=np.int64(np.uint32(hopper.warp_uniform(cuda.threadIdx.x >> 5))),
            sequences=sequences,
            most_splits=most_splits,
            eps=eps,
            ring=(address(slots, 0), address(slots, len(slots))),
            inputs=address(inputs, 0),
            held_columns=np.int64(held_columns),
            gains=address(gains, 0),
            sums=address(sums, 0),
            residual=address(residual, 0),
            small=address(small, 0),
            table=address(table, 0),
            positions=address(held_positions, 0),
            counters=counters,
        )
        if cuda.threadIdx.x < sequences:
            held_positions[cuda.threadIdx.x] = positions[cuda.threadIdx.x]
        for round_ in ptx.rolled(ceil_div(len(table), BLOCK_THREADS)):
            i = np.uint32(min(round_ * BLOCK_THREADS + cuda.threadIdx.x, len(table) - 1))
            table[i] = layer_table[i]
        ring.prepare(block)
        cuda.syncthreads()
        layers, first_mailbox = len(keys), np.int64(ptx.address(mail, 0))
        if block.warp == PRODUCER_WARP:
            _feed(dims, block, weights, keys, values)
            return
        if block.warp == KEY_WARP:
            _extend_cache(dims, block, weights, first_mailbox, rotations, keys, values)
            return

        products.start_residual(dims, block, weights, first_mailbox)
        products.fetch_gains(dims, block, weights, entry(block, np.int64(0), ATTENTION_NORM))
        cached = cuda.local.array(CACHED_WORDS, np.uint32)
        for layer in ptx.rolled(layers):
            boxes = mailboxes.of_layer(dims, block.sequences, first_mailbox, layer)
            products.project(dims, block, weights, entry(block, layer, QKV_BIAS), boxes.x, boxes.qkv)
            products.fetch_gains(dims, block, weights, entry(block, layer, MLP_NORM))

            for turn in ptx.rolled(attention.turns(dims, block)):
                share = attention.share_of(dims, block, layer, turn)
                if share.split < share.splits:
                    attention.load_cached(dims, block, share.stop_key - share.first_key, cached)
                    new_position.prepare_queries(dims, block, share, layer, boxes.qkv, weights, rotations)
                    attention.attend_to_cache(dims, block, share, cached, weights)
                    attention.merge_warps(dims, block, share, layer, packets, boxes.attended, weights)
                    if share.splits > 1:
                        attention.merge_splits(dims, block, share, layer, packets, boxes.attended, weights)

            bias = entry(block, layer, OUTPUT_BIAS)
            products.add_to_residual(dims, block, weights, bias, attended_width(dims), boxes.attended, boxes.mlp_x)
            bias = entry(block, layer, GATE_UP_BIAS)
            products.project_gated(dims, block, weights, bias, activation, boxes.mlp_x, boxes.hidden)
            products.fetch_gains(dims, block, weights, entry(block, layer + 1, ATTENTION_NORM))
            bias = entry(block, layer, DOWN_BIAS)
            products.add_to_residual(dims, block, weights, bias, dims.mlp_width, boxes.hidden, boxes.next_x)
        products.project_logits(dims, block, mailboxes.of_layer(dims, sequences, first_mailbox, layers).x, logits)
        ptx.await_copies()

    return decode_step
