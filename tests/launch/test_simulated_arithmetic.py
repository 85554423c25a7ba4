"""What kernels compute. Each test runs on both devices, so the simulator is held to what a GPU gives."""

import math
from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from numba.cuda import libdevice

from tests.launch.unlinted import unlinted  # noqa: F401
from workbench.launch import Atomic, Const, In, InOut, Out, kernel

T = TypeVar("T")
FULL = 0xFFFFFFFF
quiet_kernel = kernel(lints={"double-precision": "allow", "local-memory": "allow"})


def test_integers_are_widened_and_edge_cases_raise_nothing(device):
    @quiet_kernel
    def integers(bytes_: In[np.uint8], n: In[np.int64], x: In[np.float32], out: Out[np.int64]):
        out[0] = (bytes_[0] + bytes_[1] + bytes_[2]) // 3
        out[1], out[2], out[3] = n[0] << n[1], n[0] >> n[1], np.uint64(n[0]) >> np.uint64(n[1])
        out[4], out[5], out[6] = n[0] // n[2], n[0] % 4, n[0] // 4
        out[7], out[8], out[9], out[10] = np.int32(x[0]), np.uint32(x[1]), np.int32(x[2]), int(x[1])
        out[11], out[12], out[13] = cuda.popc(n[0]), cuda.clz(np.int32(n[1])), cuda.ffs(n[1])
        out[14], out[15] = cuda.brev(np.uint32(n[1])), libdevice.umul64hi(n[0], n[1])
        out[16], out[17] = round(x[1]), libdevice.byte_perm(0x03020100, 0x07060504, np.int32(n[1]))

    out = np.zeros(18, np.int64)
    integers.launch(
        np.uint8([200] * 3),
        np.int64([-7, 64, 0]),
        np.float32([1e20, -2.5, np.nan]),
        out,
        over=1,
        block=1,
        device=device,
    )
    assert out.tolist() == [200, 0, -1, 0, 0, 1, -2, 2**31 - 1, 0, 0, -2, 62, 25, 7, 1 << 25, 63, -2, 0x0400]


def test_floats_overflow_quietly_and_products_are_fused(device):
    @quiet_kernel
    def floats(x: In[np.float32], out: Out[np.float64]):
        out[0], out[1], out[2] = 1 / (1 + math.exp(-x[0])), math.log(x[1]), math.sqrt(x[0])
        out[3], out[4], out[5] = x[0] / x[1], max(out[2], x[0]), x[2] * x[2] - x[3]
        out[6], out[7], out[8] = math.floor(x[2]), x[0] % np.float32(7), math.isinf(out[1])
        out[9], out[10], out[11] = math.frexp(x[0])[1], math.modf(x[2])[0], math.ldexp(x[0], np.int32(2))
        out[12], out[13], out[14] = x[0] ** 2, abs(complex(3, x[1] + 4)), math.copysign(2.0, x[0])

    out = np.zeros(15)
    floats.launch(np.float32([-1000, 0, 1 + 2**-12, 1 + 2**-11]), out, over=1, block=1, device=device)
    expected = [0, -np.inf, np.nan, -np.inf, -1000, 2**-24, 1, 1, 1, 10, 2**-12, -4000, 1e6, 5, -2]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_arithmetic_rounds_each_step(device, dtype):
    @quiet_kernel
    def halves(x: In[T], y: In[T], out: Out[T], wide: Out[np.float32]):
        i = cuda.grid(1)
        out[0, i], out[1, i], out[2, i] = x[i] + y[i], x[i] * y[i], -x[i]
        out[3, i] = x[i] if x[i] > y[i] else y[i]
        out[4, i] = np.float32(x[i]) * np.float32(3)
        out[5, i] = x[i]
        for _ in range(3000 if i == 0 else 0):  # a stack that grew with each step would run out
            out[5, i] -= y[i] - y[i]
        wide[i] = np.float32(x[i])

    x, y = np.random.default_rng(0).standard_normal((2, 256)).astype(dtype)
    out, wide = np.zeros((6, 256), dtype), np.zeros(256, np.float32)
    halves.launch(x, y, out, wide, over=256, device=device)
    assert np.array_equal(out, [x + y, x * y, -x, np.maximum(x, y), (3 * wide).astype(dtype), x])
    assert np.array_equal(wide, x.astype(np.float32))


def test_a_double_is_rounded_to_float16_once(device):
    @kernel
    def narrow(x: In[np.float64], y: Out[np.float16]):
        y[cuda.grid(1)] = x[cuda.grid(1)]

    x, y = np.array([1 + 2**-11 + 2**-40, -1 - 3 * 2**-11 + 2**-40, 1e9, 1e-300]), np.zeros(4, np.float16)
    narrow.launch(x, y, grid=1, block=4, device=device)
    assert y.tolist() == [1 + 2**-10, -1 - 2**-10, np.inf, 0]


def test_atomics_hold_across_cores(device):
    @quiet_kernel
    def atomics(whole: Atomic[np.int64], unsigned: Atomic[np.uint32], real: Atomic[np.float64], lock: InOut[np.int32]):
        i = cuda.grid(1)
        cuda.atomic.add(whole, 0, i)
        cuda.atomic.max(whole, 1, i)
        cuda.atomic.xor(whole, 2, i + 1)
        cuda.atomic.inc(unsigned, 0, 99)
        cuda.atomic.add(real, 0, 0.5)
        cuda.atomic.sub(real, 1, 1.0)
        cuda.atomic.min(real, 2, -i)
        if cuda.threadIdx.x == 0:
            while cuda.atomic.cas(lock, 0, 0, 1):
                pass
            cuda.threadfence()
            cuda.atomic.exch(lock, 1, cuda.atomic.add(lock, 1, 0) + 1)
            cuda.threadfence()
            cuda.atomic.exch(lock, 0, 0)

    n, whole, unsigned, real, lock = (
        1 << 16,
        np.zeros(3, np.int64),
        np.zeros(1, np.uint32),
        np.zeros(3),
        np.int32([0, 0]),
    )
    atomics.launch(whole, unsigned, real, lock, over=n, block=256, device=device)
    assert whole.tolist() == [n * (n - 1) // 2, n - 1, n]
    assert (unsigned[0], *real, *lock) == (n % 100, n / 2, -n, 1 - n, 0, n // 256)


def test_warp_and_block_functions(device):
    @kernel
    def cooperate(out: Out[np.int64]):
        t, lane = cuda.threadIdx.x, cuda.laneid
        out[0, t], out[1, t] = cuda.shfl_down_sync(FULL, t, 3), cuda.shfl_xor_sync(FULL, np.int64(t) << 40, 5) >> 40
        out[2, t], out[3, t] = cuda.all_sync(FULL, t < 40), cuda.any_sync(FULL, t > 60)
        out[4, t], out[5, t] = cuda.eq_sync(FULL, t > 40), np.uint32(cuda.match_any_sync(FULL, lane % 4))
        out[6, t] = cuda.match_all_sync(FULL, t // 48)[1]
        out[7, t], out[8, t] = cuda.syncthreads_count(np.int32(t % 3 == 0)), cuda.syncthreads_and(np.int32(t < 63))
        out[9, t] = cuda.syncthreads_or(np.int32(t == 63))
        if lane < 8:
            out[10, t] = cuda.shfl_sync(0xFF, t, 7)
            cuda.syncwarp(0xFF)
        else:
            out[10, t] = cuda.ballot_sync(0xFFFFFF00, lane == 9)
        if lane >= 2:
            return
        out[11, t] = cuda.ballot_sync(FULL, True)  # lanes that have ended are not waited for

    t, out = np.arange(64), np.zeros((12, 64), np.int64)
    cooperate.launch(out, grid=1, block=64, device=device)
    lane = t % 32
    expected = [np.where(lane < 29, t + 3, t), t ^ 5, t < 32, t >= 32, t < 32, 0x11111111 << lane % 4, t < 32, 22, 0, 1]
    expected += [np.where(lane < 8, t - lane + 7, 1 << 9), np.where(lane < 2, 3, 0)]
    for row, wanted in enumerate(expected):
        assert (out[row] == wanted).all(), row


def test_a_thread_may_spin_until_a_later_one_has_run(device):
    @kernel
    def relay(flag: Atomic[np.int32]):
        if cuda.threadIdx.x == 0:
            for _ in range(10**8):
                if cuda.atomic.add(flag, 0, 0):
                    cuda.atomic.exch(flag, 1, 7)
                    break
        elif cuda.threadIdx.x == 63:
            cuda.atomic.exch(flag, 0, 1)

    flag = np.zeros(2, np.int32)
    relay.launch(flag, grid=1, block=64, device=device)
    assert flag.tolist() == [1, 7]


def test_constant_and_local_arrays_slices_and_every_kind_of_scalar(device):
    @quiet_kernel
    def mixed(table: Const, z: np.complex64, flag: bool, small: np.int8, x: In[np.float32], out: Out[np.float32]):
        t, own = cuda.threadIdx.x, cuda.local.array((2, 3), np.float32)
        for i, value in enumerate(x[t, 1:4]):
            own[1, i] = value * table[i]
        out[t] = own[1, t] + z.imag + flag + small + len(x[t, 9:9]) + x[..., -1][t] + x.flat[t]

    x, out = np.arange(15, dtype=np.float32).reshape(3, 5), np.zeros(3, np.float32)
    mixed.launch(np.float32([1, 10, 100]), 2 + 3j, True, -4, x, out, grid=1, block=3, device=device)
    assert out.tolist() == [1 + 4 + 0, 70 + 9 + 1, 1300 + 14 + 2]
