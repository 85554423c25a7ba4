"""Spike files that hold times, files from other simulators, and tables that could be misread."""

import numpy as np
import pytest

from tests.interruptions import assert_old_or_new
from workbench import spiking

h5py = pytest.importorskip("h5py")

STEPS = np.arange(20_000)
ROWS = np.column_stack([STEPS, STEPS % 7])
# What NEST 3.10's spike_recorder gives for two neurons at a resolution of 0.1 ms, in its two forms.
NEST_TITLE = "# NEST version: 3.10.0\n# RecordingBackendASCII version: 2\n"
NEST_SPIKES = [[53, 2], [127, 2], [277, 1]]


def read(tmp_path, text, name="spikes.csv", **options):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return spiking.read_spikes(tmp_path / name, **options).values.tolist()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("group", "offset"), [("spikes", 0), ("spikes/thalamus", 1)], ids=["KNP", "SONATA"])
@pytest.mark.parametrize("per_ms", [10, 1000, 3])
def test_a_multiple_of_the_step_lands_on_its_own_step(tmp_path, group, offset, per_ms, dtype):
    counts = STEPS + offset
    for times in counts / per_ms, counts * (1 / per_ms), np.cumsum(np.diff(counts, prepend=0) / per_ms):
        with h5py.File(tmp_path / "spikes.h5", "w") as file:
            file.attrs["magic"] = 2682
            file[f"{group}/timestamps"], file[f"{group}/node_ids"] = times.astype(dtype), ROWS[:, 1]
        assert np.array_equal(spiking.read_spikes(tmp_path / "spikes.h5", time_per_step=1 / per_ms), ROWS)


@pytest.mark.parametrize("time_per_step", [0.1, 0.001, 0.3])
def test_knps_own_reader_gets_our_steps_back(tmp_path, time_per_step):
    spiking.write_spikes(tmp_path / "spikes.h5", ROWS, time_per_step=time_per_step)
    with h5py.File(tmp_path / "spikes.h5") as file:
        assert np.array_equal((file["spikes/timestamps"][()] / np.float32(time_per_step)).astype(int), STEPS)


def test_sonata_files_hold_the_end_of_each_step_in_ms(tmp_path):
    path = tmp_path / "spikes.h5"
    spiking.write_spikes(path, {"e": [[9, 1], [0, 4]], "internal": [[2, 0]], "silent": []}, time_per_step=0.5)
    with h5py.File(path, "r+") as file:
        assert file["spikes/e/timestamps"][()].tolist() == [0.5, 5.0]
        file["spikes/e/timestamps"][:] = 30.66, 0.3
    found = {
        name: spiking.read_spikes(path, time_per_step=0.1, population=name) for name in ("e", "internal", "silent")
    }
    assert [each.values.tolist() for each in found.values()] == [[[2, 1], [306, 4]], [[14, 0]], []]
    with pytest.raises(ValueError, match="'e', 'internal', 'silent'; say which"):
        spiking.read_spikes(path)
    with pytest.raises(ValueError, match="without a slash"):
        spiking.write_spikes(path, [[0, 0]], time_per_step=1, population="L2/3")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.dat", NEST_TITLE + "sender\ttime_ms\n2\t5.400\n2\t12.800\n1\t27.800\n"),
        ("a.dat", NEST_TITLE + "sender\ttime_step\ttime_offset\n2\t54\t0.000\n2\t128\t0.000\n1\t278\t0.000\n"),
        ("a.gdf", "2\t5.400\t\n2\t12.800\t\n1\t27.800\t\n"),
        ("a.csv", "timestamps population node_ids\n5.4 v1 2\n12.75 v1 2\n27.8 v1 1\n"),
        ("a.csv", "Neuron;Time (s)\n2;0,0054\n2;0,0128\n1;0,0278\n"),
        ("a.csv", "neuron_idx,time in seconds\n2,0.0054\n2,0.0128\n1,0.0278\n"),
        ("a.csv", "neuron;time (µs)\n2;5 400\n2;12 800,0\n1;27 800\n"),
        ("a.csv", "neuron;time_ms\n2;5,375\n2;12,8\n1;27,750\n"),
        ("a.csv", "timestamp [ms],neuron\n5.4,2\n12.8,2\n27.8,1\n"),
    ],
)
def test_tables_of_times(tmp_path, name, text):
    assert read(tmp_path, text, name, time_per_step=0.1) == NEST_SPIKES


@pytest.mark.parametrize(
    ("group", "ids", "magic", "unit", "per_ms"),
    [
        ("spikes", "gids", None, None, 1),
        ("spikes", "gids", np.uint32(2682), None, 1),
        ("spikes", "gids", np.int64(2682), None, 1),
        ("spikes", "node_ids", np.uint32(2682), None, 1),
        ("spikes/internal", "node_ids", np.uint32(2682), None, 1),
        ("spikes/internal", "node_ids", None, None, 1),
        ("spikes", "node_ids", np.int32(2682), "milliseconds", 1),
        ("spikes/v1", "node_ids", None, np.bytes_("Milliseconds"), 1),
        ("spikes/v1", "node_ids", None, "s", 0.001),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sonata_of_any_age_and_unit_gives_the_same_steps(tmp_path, group, ids, magic, unit, per_ms, dtype):
    with h5py.File(tmp_path / "spikes.h5", "w") as file:
        file[f"{group}/{ids}"] = np.uint64([2, 2, 1])
        file[f"{group}/timestamps"] = (np.array([5.4, 12.8, 27.8]) * per_ms).astype(dtype)
        if magic is not None:
            file.attrs["magic"] = magic
        if unit is not None:
            file[f"{group}/timestamps"].attrs["units"] = unit
    assert spiking.read_spikes(tmp_path / "spikes.h5", time_per_step=0.1).values.tolist() == NEST_SPIKES


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("V_m", ("-70.000", "-70.000")),
        ("count", ("3", "")),
        ("repetition", ("0", "1")),
        ("试次", ("0", "1")),
        ("condition", ("light", "dark")),
        ("spiked", ("True", "False")),
    ],
)
def test_a_column_that_may_change_what_a_row_means_is_refused_until_it_is_named(tmp_path, heading, cells):
    text = NEST_TITLE + f"sender\ttime_ms\t{heading}\n2\t5.400\t{cells[0]}\n2\t12.800\t{cells[1]}\n"
    with pytest.raises(ValueError, match=f"line 3: the column '{heading}'"):
        read(tmp_path, text, "a.dat", time_per_step=0.1)
    assert read(tmp_path, text, "a.dat", time_per_step=0.1, ignore_columns=[heading]) == NEST_SPIKES[:2]


def test_columns_that_describe_spikes_or_neurons_are_passed_over(tmp_path):
    header = "#,Unnamed: 0,trial_idx,step,neuron,type,Notiz,amplitude (µV),note,\n"
    assert read(tmp_path, header + "1,4,0,5,2,E,gut,-80,a,\n2,9,1,5,2,E,,-75,b,\n") == [[0, 5, 2], [1, 5, 2]]
    with pytest.raises(ValueError, match="may change what a row means"):  # pandas.concat(trials, keys=...)
        read(tmp_path, ",,step,neuron\n0,0,5,2\n1,0,5,2\n")


def test_nests_three_decimals_do_not_move_a_spike(tmp_path):
    text = "sender\ttime_ms\n" + "".join(f"1\t{(step + 1) / 16:.3f}\n" for step in range(40))
    assert read(tmp_path, text, "a.dat", time_per_step=1 / 16) == [[step, 1] for step in range(40)]


def test_steps_win_over_times_and_a_spike_at_time_zero_is_kept(tmp_path):
    assert read(tmp_path, "step,neuron,time_ms\n4,1,0.5\n") == [[4, 1]]
    assert read(tmp_path, "neuron,time_ms\n1,0\n", time_per_step=0.1) == [[0, 1]]


@pytest.mark.parametrize("steps", [[10, 13, 25], [10, 20], [9, 19]])
@pytest.mark.parametrize("population", [None, "e"])
def test_a_file_of_times_needs_the_length_of_a_step(tmp_path, population, steps):
    path = tmp_path / "spikes.h5"
    spiking.write_spikes(path, [[step, 0] for step in steps], time_per_step=0.1, population=population)
    with pytest.raises(ValueError, match="as time_per_step"):
        spiking.read_spikes(path)
    assert spiking.read_spikes(path, time_per_step=0.1).step.tolist() == steps


def test_no_other_times_are_read_or_written_without_it(tmp_path):
    with h5py.File(tmp_path / "knp.h5", "w") as file:
        file.attrs["magic"] = np.int32(2682)
        file["spikes/node_ids"], file["spikes/timestamps"] = [0, 0], np.float32([1, 1.3])
        file["spikes/timestamps"].attrs["units"] = "step"
    for use in (
        lambda: spiking.read_spikes(tmp_path / "knp.h5"),
        lambda: read(tmp_path, "neuron,time_ms\n1,2\n"),
        lambda: read(tmp_path, "1\t2.000\n", "a.gdf"),
        lambda: spiking.write_spikes(tmp_path / "sonata.h5", [[0, 0]], population="e"),
    ):
        with pytest.raises(ValueError, match="as time_per_step"):
            use()


def test_a_note_may_span_lines_and_a_population_can_be_chosen(tmp_path):
    assert read(tmp_path, 'step,neuron,note\n1,2,"a long\nburst"\n# 9,9,\n2,3,\n') == [[1, 2], [2, 3]]
    assert read(tmp_path, "population,step,neuron\ne,1,2\ni,2,3\n", population="i") == [[2, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# neuron,time\n3,0\n4,1\n", "line 1: 'time' may hold steps or times"),
        ("# i,t\n3,0\n4,1\n", "line 1 may name the columns"),
        ("# neuron step\n3,0\n4,1\n", "line 1 may name the columns"),
        ('step,neuron,note\n1,2,"burst\n2,3,ok\n3,4,ok\n', "line 2 opens a quote"),
        ('step,neuron,note\n1,2,"burst\n2,3,ok\n3,4,ok"\n', "line 2 opens a quote"),
        ("1,2\nstep,neuron\n2,3\n", "line 1 looks like a spike"),
        ("note,step,neuron\n# 1,1,2\n", "line 2 may be a comment or a spike"),
        (",1,2\n0,1,2\n", "line 2 does not have the table's 2 columns"),
        ("population,step,neuron\ne,1,2\ni,2,3\n", "'e', 'i'; say which"),
        ("neuron;time_ms\n1;1.500\n", "line 2: .*thousands or decimals"),
        ("neuron,time_ms\n1,-2\n", "line 2: times are numbers from 0"),
        ("neuron,timestamp (ticks)\n1,2\n", "may hold steps or times"),
        ("neuron,time (0.1 ms)\n1,2\n", "may hold steps or times"),
        ("neuron;time_ms\n1;2,5\n1;1.500\n", "line 3: .*thousands or decimals"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(15),
)
def test_what_could_be_misread_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("population", [None, "e"])
def test_a_flipped_bit_never_changes_the_spikes(tmp_path, population):
    path, rows = tmp_path / "spikes.h5", ROWS[:300]
    spiking.write_spikes(path, rows, time_per_step=1, population=population)
    whole, refused = path.read_bytes(), 0
    for at in range(len(whole) - 3000, len(whole), 97):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            assert np.array_equal(spiking.read_spikes(path, time_per_step=1), rows)
        except ValueError:
            refused += 1
    assert refused


@pytest.mark.parametrize("name", ["spikes.h5", "spikes.csv"])
def test_an_interrupted_write_leaves_the_old_or_the_new(tmp_path, name):
    old, new = (lambda path, rows=rows: spiking.write_spikes(path, rows) for rows in (ROWS[:3], ROWS[:5]))
    assert_old_or_new(old, new, lambda path: spiking.read_spikes(path).values.tolist(), tmp_path, name)


def test_a_full_disk_is_an_os_error(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            spiking.write_spikes(tmp_path / "spikes.h5", ROWS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_more_input_spikes_than_memory_holds_are_refused_at_once():
    with pytest.raises(ValueError, match="500,000,000,000 spikes"):
        spiking.poisson_spikes(np.full(10**6, 0.5), 10**6, seed=1)
