"""A mistake in a user's formula, neuron model, hash or CPU loop is an exception, and never the end of Python."""

import math
import os
import re
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import workbench
import workbench_kernels
from workbench import mining, spiking, tensor
from workbench._runtime import pieces
from workbench.launch import Out, SimulatorError, kernel
from workbench_kernels import cpu
from workbench_kernels.compiling import safety

TABLE = np.arange(1, 9, dtype=np.float32)
STEPS = (1.0, 2.0, 3.0)
SBOX = np.arange(256, dtype=np.uint64)


def entry(i):
    return TABLE[i]


def lookup(x):
    return 2 * entry(int(x))


def factorial(n):
    return 1 if n == 1 else n * factorial(n - 1)


def wrapped(x):
    while x > 1:
        x = x - 1  # which changes nothing from 2**25 on
    return x


def applied(operation, values, device):
    return tensor.to_numpy(operation(tensor.array(values, "float32", device))).tolist()


def simulator(model, device):
    network = spiking.Network(dt_ms=1.0)
    network.population("p", 3000, model=model)
    return spiking.Simulator(network, device)


@pytest.fixture
def ctrl_c_soon():
    """Call it once the code is compiled."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    yield timer.start
    timer.cancel()
    signal.signal(signal.SIGINT, before)


def test_a_formulas_bad_index_names_the_table_and_the_line(device):
    operation = tensor.elementwise(lookup)
    for index in 8, -9, 10**9:
        message = rf"index {index} is out of bounds for TABLE, which has 8 elements.*\n.*line \d+: return TABLE\[i\]"
        with pytest.raises(IndexError, match=message):
            applied(operation, [1, index], device)
    with pytest.raises(IndexError):
        applied(operation, [0] * 600_000 + [math.inf], device)
    assert applied(operation, [0, 7, -1], device) == [2, 16, 16]


def test_a_derived_derivative_is_checked_too(device):
    x = tensor.array([1, 8], "float32", device)
    with pytest.raises(IndexError, match="index 8"):
        tensor.to_numpy(tensor.elementwise(lambda x: x * TABLE[int(x)]).backward(x, x))


def test_an_index_beyond_a_tuple_has_its_line(device):
    with pytest.raises(IndexError, match=r"tuple index out of range.*\n.*STEPS\[int"):
        applied(tensor.elementwise(lambda x: STEPS[int(x)] * x ** int(x)), [3], device)


def test_a_search_that_runs_off_its_table_ends(device):
    def first_over(x):
        i = 0
        while entry(i) <= x:
            i += 1
        return i

    with pytest.raises(IndexError, match="index 8"):
        applied(tensor.elementwise(first_over), [3, 100], device)


def test_endless_recursion_raises(device):
    operation = tensor.elementwise(lambda x: factorial(int(x)))
    with pytest.raises(RecursionError, match=r"n \* factorial"):
        applied(operation, [3, 0] * 200_000, device)
    assert applied(operation, [1, 10], device) == [1, 3628800]


@pytest.mark.gpu
def test_endless_recursion_in_a_kernel_raises():
    @kernel
    def fill(y: Out[np.int64], n: np.int64):
        y[0] = factorial(n)

    y = np.zeros(1, np.int64)
    with pytest.raises(RecursionError):
        fill.launch(y, 0, over=1, device="cuda")
    fill.launch(y, 20, over=1, device="cuda")
    assert y[0] == math.factorial(20)


def test_integer_division_by_zero_gives_zero_as_in_numpy(device):
    assert applied(tensor.elementwise(lambda x: 7 // int(x) + 7 % int(x)), [0, 2], device) == [0, 4]


def series(x):
    total = 0.0
    for k in range(3):
        total += x * 2 ** (1 - k)
    return total


POWERS = {
    "in a loop": series,
    "negated": lambda x: 2 ** -int(x),
    "computed": lambda x: 2 ** (1 - int(x)),
    "literal": lambda x: int(x) ** -1,
    "chosen": lambda x: 2 ** (-1 if x > 1 else 1),
    "pow": lambda x: pow(2, 1 - int(x)),
}


@pytest.mark.parametrize("formula", POWERS.values(), ids=POWERS)
def test_an_integer_to_a_negative_power_raises_as_in_numpy(formula, device):
    with pytest.raises(ValueError, match="make the base a float"):
        applied(tensor.elementwise(formula), [1, 2], device)


def test_so_does_numpys_power_which_only_the_cpu_has():
    with pytest.raises(ValueError, match="make the base a float"):
        applied(tensor.elementwise(lambda x: np.power(2, 1 - int(x))), [1, 2], "cpu")


def test_a_kernel_takes_whole_powers_and_refuses_fractions(device):
    @kernel(lints={"double-precision": "allow"})
    def power(n: np.int32, result: Out[np.int64]):
        result[0] = 3**n

    result = np.zeros(1, np.int64)
    power.launch(4, result, over=1, device=device)
    assert result[0] == 81
    with pytest.raises((ValueError, SimulatorError), match=r"make the base a float(.|\n)*3\*\*n"):
        power.launch(-1, result, over=1, device=device)


def test_code_that_cannot_fail_is_left_as_it_is():
    def smooth(x):
        return math.tanh(x) ** 2 if x > 0 else (1 - x) ** -0.5

    assert safety.checked(smooth) is smooth
    assert safety.checked(lookup) is safety.checked(lookup) is not lookup


@pytest.mark.compiler
@pytest.mark.parametrize("boundscheck", [True, False])
def test_only_the_users_function_is_checked_in_a_built_in_kernel(boundscheck):
    function = tensor.elementwise(lookup, boundscheck=boundscheck).on_gpu

    @kernel(boundscheck=False)
    def host(y: Out[np.float32]):
        y[1] = function(y[0])

    code = host.report(np.zeros(2, np.float32)).ptx
    assert (code.count("atom.global.cas"), "exit" in code) == (boundscheck, False)


def test_a_neurons_bad_index_raises_and_the_torn_step_is_not_continued(device):
    @spiking.neuron_model
    class Tabulated:
        v: spiking.State = 0.0

        def step(self, excitation, inhibition, dt):
            self.v = TABLE[int(self.v)]
            return False

    sim = simulator(Tabulated, device)
    sim.set_state("p", v=np.arange(3000) == 2000)
    with pytest.raises(IndexError, match=r"index 8 is out of bounds for TABLE.*\n.*self.v = TABLE"):
        sim.run(8)
    with pytest.raises(RuntimeError, match="reset"):
        sim.run(1)
    sim.reset()
    sim.run(8)
    assert set(sim.state("p", "v")) == {8}


def test_a_subclass_does_not_inherit_the_way_out():
    @spiking.neuron_model(boundscheck=False)
    class Trusted:
        def step(self, excitation, inhibition, dt):
            return TABLE[0] > dt

    class Edited(Trusted):
        def step(self, excitation, inhibition, dt):
            return TABLE[int(8 * dt)] > dt

    with pytest.raises(IndexError, match="index 8"):
        simulator(Edited, "cpu").run(1)


def test_a_hashs_bad_index_raises(device):
    def top(prepared, nonce):
        return SBOX[nonce >> np.uint64(8)] | prepared[0]

    variant = mining.Hash(top, digest=lambda header, nonce: nonce >> 8 | int.from_bytes(header))
    with pytest.raises(IndexError, match=r"out of bounds for SBOX.*\n.*return SBOX"):
        mining.Miner(device).search(mining.Job(b"my block", 1000, variant=variant), end=10**6)


def test_a_compiled_loop_is_checked_unless_it_opts_out():
    def pick(x, where):
        return x[0, where]

    x = np.arange(6).reshape(2, 3)
    with pytest.raises(IndexError, match="index 3 is out of bounds for x, whose axis 1 has length 3"):
        cpu.compiled(pick)(x, 3)
    assert cpu.compiled(boundscheck=False)(pick)(x, 3) == 3


@pytest.mark.slow
def test_an_array_of_indices_is_checked():
    with pytest.raises(IndexError):
        cpu.compiled(lambda x, where: x[where])(np.arange(3), np.array([1, 3]))


def test_every_built_in_loop_says_whether_it_is_checked():
    for package in workbench, workbench_kernels:
        for path in Path(package.__file__).parent.rglob("*.py"):
            if path != Path(cpu.__file__):
                uses = re.findall(r"(?<!`)cpu\.compiled(\([^)]*\))?", path.read_text(encoding="utf-8"))
                assert all("boundscheck" in each for each in uses), path


@pytest.mark.parametrize("endless", [slice(None), slice(-1, None)], ids=["every thread", "one thread"])
def test_ctrl_c_ends_a_formulas_loop(ctrl_c_soon, endless):
    operation, x = tensor.elementwise(wrapped), np.zeros(1 << 19, np.float32)
    operation(x)
    x[endless] = 1e9
    ctrl_c_soon()
    with pytest.raises(KeyboardInterrupt):
        operation(x)


def test_ctrl_c_reaches_a_thread_for_which_the_main_one_waits(ctrl_c_soon, monkeypatch):
    monkeypatch.setattr(pieces, "thread_count", lambda: 2)
    loop, together = cpu.compiled(wrapped), threading.Barrier(2)
    loop(0.0)

    def work(_):
        together.wait(30)
        loop(0.0 if threading.current_thread() is threading.main_thread() else math.inf)

    ctrl_c_soon()
    with pytest.raises(KeyboardInterrupt):
        pieces.in_threads(work, range(2))


def test_ctrl_c_ends_a_neurons_loop(ctrl_c_soon):
    @spiking.neuron_model
    class Wrapping:
        v: spiking.State = 0.0

        def step(self, excitation, inhibition, dt):
            self.v = wrapped(self.v)
            return False

    sim = simulator(Wrapping, "cpu")
    sim.run(1)
    sim.set_state("p", v=1e9)
    ctrl_c_soon()
    with pytest.raises(KeyboardInterrupt):
        sim.run(1)
    with pytest.raises(RuntimeError, match="reset"):
        sim.run(1)


@pytest.mark.slow
def test_ctrl_c_ends_a_hashs_threads(ctrl_c_soon):
    def top(prepared, nonce):
        return prepared[0] + np.uint64(wrapped(math.inf if nonce == 5000 else 0.0))

    job, miner = mining.Job(b"my block", 10**9, variant=mining.Hash(top)), mining.Miner("cpu")
    miner.search(job, end=100)
    ctrl_c_soon()
    with pytest.raises(KeyboardInterrupt):
        miner.search(job)
    for thread in threading.enumerate():
        if thread.name.startswith("miner"):
            thread.join(30)
            assert not thread.is_alive()


def test_an_error_inside_one_of_numbas_functions_does_not_end_a_thread_in_silence(device):
    @kernel
    def largest(y: Out[np.float32], count: np.int64):
        y[0] = y[:count].max()

    with pytest.raises(ValueError, match=r"largest: .*\n.*max\(\)"):
        largest.launch(np.zeros(2, np.float32), 0, over=1, device=device)
