"""The Poseidon2 hash of the Quantus network, with a search kernel of its own.

Arithmetic is modulo p = 2^64 - 2^32 + 1. The permutation has 12 lanes, the S-box x^7 and the network's `constants`:

1. The external layer multiplies each block of four lanes by the circulant matrix (2 3 1 1). Each lane then gains the
   sum of the three lanes at its place in a block.
2. Four full rounds add constants, apply the S-box to every lane, and end with the external layer.
3. 22 partial rounds add a constant and apply the S-box to lane 0 alone. Each lane then becomes its own constant
   multiple plus the sum of all lanes.
4. Four more full rounds follow.

The sponge reads its message as little-endian 32-bit words, after a byte 1 and zeros to a whole word, and appends the
word 1 and zeros to a whole block. It adds each block to the first `rate` lanes, and permutes. The digest is lanes 0 to
3 as little-endian 64-bit words below p, and the same again after one more permutation.

The message is the header and then the nonce, as 64 big-endian bytes. The hash is the digest as a big-endian integer.
"current" is sponge(message) at rate 8, and "legacy" is sponge(sponge(message)) at rate 4. They take 5 and 14
permutations, of which a search needs only 2 and 8 for each nonce (see `search`).
"""
