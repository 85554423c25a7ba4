"""Philox4x32-10 (Salmon et al., 2011): random bits as a pure function of a seed and a position, on either device."""

import numpy as np

from workbench_kernels.params import Word, Word64


def philox(seed: Word64, counter: Word64, index: Word64) -> tuple[Word, Word, Word, Word]:
    """Four uint32 words, for the key `seed` and the counter (`counter`, `index`); each is 64 bits, low word first."""
    high = np.uint64(32)
    k0, k1 = np.uint32(seed), np.uint32(np.uint64(seed) >> high)
    c0, c1 = np.uint32(counter), np.uint32(np.uint64(counter) >> high)
    c2, c3 = np.uint32(index), np.uint32(np.uint64(index) >> high)
    for _ in range(10):
        first, second = np.uint64(0xD2511F53) * np.uint64(c0), np.uint64(0xCD9E8D57) * np.uint64(c2)
        c0, c1 = np.uint32(np.uint32(second >> high) ^ c1 ^ k0), np.uint32(second)
        c2, c3 = np.uint32(np.uint32(first >> high) ^ c3 ^ k1), np.uint32(first)
        k0, k1 = np.uint32(k0 + np.uint32(0x9E3779B9)), np.uint32(k1 + np.uint32(0xBB67AE85))
    return c0, c1, c2, c3
