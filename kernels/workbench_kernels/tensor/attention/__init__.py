"""Attention's kernels. Every method computes, for each sequence and query head h,

    scores = score_mod(q[h] @ k[g].T * scale)       # g = h // (H / G); variants.py
    scores[~visible] = -inf                         # masks.py, and mask_mod through tile_lists.py
    log_sum_exp[h] = log(exp(scores).sum(axis=1))
    p = exp(scores - log_sum_exp[h][:, None])
    out[h] = p @ v[g]

and backwards, summing dk and dv over the heads that share them,

    delta = (d_out[h] * out[h]).sum(axis=1)
    ds = p * (d_out[h] @ v[g].T - delta[:, None]) * slope * scale
    dq[h] = ds @ k[g];  dk[g] += ds.T @ q[h];  dv[g] += p.T @ d_out[h]

q and out are [B, H, Tq, d], k and v [B, G, Tk, d], and log_sum_exp is float32 [B, H, Tq].

On a GPU a block *owns* some rows (queries, or keys) and keeps their sums in registers, while the rows of the other
kind *stream* past in tiles. The backward pass is two kernels: one owns queries and sums dq, the other owns keys and
sums dk and dv. Each makes p and ds for itself. That is seven products where five would do, but no sum crosses
blocks, so there are no atomics, no float32 copy of dq, and the bits are the same every time. For long sequences Hopper
does make do with five, and adds up dq across blocks in a fixed order (hopper_dq_sums.py).

    general.py      plain float32 arithmetic, for any card, type and width: the one to read first
    mma_*.py        tensor cores through mma.sync
    hopper_*.py     tensor cores through wgmma, fed by the TMA
    split_keys*.py  few queries and many keys, as in decoding
    on_cpu.py       the CPU
"""
