"""KNP's network and spike files, and tables of spikes."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

from tests.spiking import reference
from workbench import spiking

h5py = pytest.importorskip("h5py")

SPIKES = [[0, 3], [2, 1], [2, 1], [1500, 0]]


@pytest.fixture
def knp(reference_data):
    return reference_data / "vectors" / "spiking" / "saved_network"


@pytest.fixture
def saved(tmp_path):
    reference.build(reference.random_case(3)).save(tmp_path / "net")
    return tmp_path / "net"


def contents(path):
    """Every dataset and attribute, with its type."""
    found = {}

    def note(name, item):
        found[name] = (item.dtype, item[()].tolist()) if isinstance(item, h5py.Dataset) else None
        found.update({(name, key): (type(value), np.asarray(value).tolist()) for key, value in item.attrs.items()})

    with h5py.File(path) as file:
        file.visititems(note)
    return found


def replace(folder, file, path, change):
    with h5py.File(folder / "network" / f"{file}.h5", "r+") as opened:
        group = next(iter(opened["nodes" if file == "populations" else "edges"].values()))
        values = change(group.pop(path)[()] if path in group else np.zeros(len(group["node_id"])))
        if values is not None:
            group[path] = values


def test_knps_saved_network_reproduces_its_spikes(knp, device):
    (case,) = reference.read_cases(knp.with_suffix(".json"))
    net = spiking.load(knp)
    (name,) = net.inputs
    sim = spiking.Simulator(net, device)
    recording = sim.run(case["steps"], {name: case["inputs"][0]["spikes"]})
    assert reference.outcome(case, sim, recording) == case["expected"]
    for file in ("spikes.h5", "spikes.json"):
        assert spiking.read_spikes(knp / file).equals(recording.spikes(max(net.populations)))


def test_we_write_what_knp_writes(knp, tmp_path):
    spiking.load(knp).save(tmp_path)
    spiking.write_spikes(tmp_path / "spikes.h5", spiking.read_spikes(knp / "spikes.h5"))
    for file in ("network/populations.h5", "spikes.h5"):
        assert contents(tmp_path / file) == contents(knp / file)
    ours, theirs = (contents(each / "network/projections.h5") for each in (tmp_path, knp))
    assert sorted(map(repr, ours.values())) == sorted(map(repr, theirs.values()))


def test_a_saved_network_loads_whole(tmp_path):
    case = reference.random_case(3)
    net = reference.build(case)
    net.population("nobody / 名", 0)
    net.input("unused", 7)
    net.connect("in", "p0", sources=[], targets=[], weights=0)
    net.save(tmp_path)
    loaded = spiking.load(tmp_path)
    assert repr(loaded) == repr(net) and len(loaded.projections) == len(net.projections)
    sim = spiking.Simulator(loaded, "cpu")
    assert reference.outcome(case, sim, sim.run(40, reference.inputs_of(case))) == reference.expected(case)[0]
    with h5py.File(tmp_path / "network" / "populations.h5") as file:
        assert len(file["nodes"]) == 2


def test_the_first_names_format_still_loads(tmp_path):
    net = spiking.Network()
    net.input("in", 5)
    net.population("p", 2)
    net.connect("in", "p", sources=0, targets=1, weights=0)
    net.save(tmp_path)
    shutil.copy(reference.DATA / "workbench_v1.json", tmp_path / "workbench.json")
    loaded = spiking.load(tmp_path)
    assert dict(loaded.inputs) == {"retina": 9}
    assert loaded.populations["cortex"].parameters["activity_time"].tolist() == [-4, 0]


def test_without_names_each_input_projection_is_an_input(saved):
    names = json.loads((saved / "workbench.json").read_text())
    (saved / "workbench.json").write_text(json.dumps(names | {"version": 2}))
    with pytest.raises(ValueError, match="version 2"):
        spiking.load(saved)
    (saved / "workbench.json").unlink()
    net = spiking.load(saved)
    assert set(net.populations) == {each["uuid"] for each in names["populations"]}
    assert dict(net.inputs) == {each["uuid"]: 5 for each in names["projections"] if each["pre"] == "in"}


@pytest.mark.parametrize(
    ("file", "path", "change", "message"),
    [
        ("populations", "node_type_id", lambda ids: ids - 2, "BLIFAT"),
        ("populations", "node_type_id", lambda ids: ids + 1, "AltAILIF with resource STDP"),
        ("populations", "0/additional_threshold_", lambda zeros: zeros + 0.5, "additional_threshold"),
        ("populations", "0/dynamics_params/potential_", lambda values: values + 0.5, "potential"),
        ("populations", "0/potential_leak_", lambda values: values[1:], "entries"),
        ("populations", "node_id", lambda _: None, "node_id is missing"),
        ("populations", "0/potential_leak_", lambda _: None, "potential_leak_ is missing"),
        ("projections", "0/syn_weight", lambda _: None, "syn_weight is missing"),
        ("projections", "0/delay", lambda _: None, "delay is missing"),
        ("projections", "edge_type_id", lambda ids: ids + 1, "additive STDP"),
        ("projections", "0/output_type_", lambda kinds: kinds * 0 + 3, "dopamine"),
        ("projections", "0/delay", lambda delays: delays * 0, "delays"),
        ("projections", "0/syn_weight", lambda weights: weights / 7, "weights"),
    ],
)
def test_unsupported_networks_are_refused_by_name(saved, file, path, change, message):
    replace(saved, file, path, change)
    with pytest.raises(ValueError, match=message):
        spiking.load(saved)


def test_flags_stored_as_numbers_are_read(saved):
    before = {name: each.parameters["is_diff"].tolist() for name, each in spiking.load(saved).populations.items()}
    replace(saved, "populations", "0/is_diff_", lambda flags: flags.astype(np.uint8))
    assert {
        name: each.parameters["is_diff"].tolist() for name, each in spiking.load(saved).populations.items()
    } == before


def test_a_wrong_folder_or_a_cut_file(saved):
    with pytest.raises(FileNotFoundError, match="holds config"):
        spiking.load(saved / "network")
    path = saved / "network" / "projections.h5"
    with pytest.raises(NotADirectoryError, match=r"Simulator\.resume"):
        spiking.load(path)
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match="not a whole HDF5"):
        spiking.load(saved)


@pytest.mark.parametrize("signature", [b"OHDR", b"GCOL"])
def test_damage_inside_a_file_names_it(saved, signature):
    path = saved / "network" / "projections.h5"
    path.write_bytes(path.read_bytes().replace(signature, b"????"))
    with pytest.raises(ValueError, match=r"projections\.h5: "):
        spiking.load(saved)


def test_saving_replaces_only_a_network(saved, tmp_path):
    spiking.Network().save(saved)
    assert not spiking.load(saved).populations
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match="another folder"):
        spiking.Network().save(tmp_path)
    assert (tmp_path / "config.json").read_text() == "mine"


def test_a_network_loaded_without_names_saves_again(tmp_path):
    net = spiking.Network()
    net.input("in", 1)
    net.population("p", 3)
    for i in range(3):
        net.connect("in", "p", sources=0, targets=i, weights=0)
        net.connect("p", "p", sources=0, targets=i, weights=0)
    net.save(tmp_path)
    for _ in range(2):
        (tmp_path / "workbench.json").unlink()
        loaded = spiking.load(tmp_path)
        loaded.save(tmp_path)
    assert (len(loaded.inputs), len(loaded.projections)) == (3, 6)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda nodes, edges: edges.append(edges[0]), "twice"),
        (lambda nodes, edges: nodes[0].pop("activity_time"), "missing required field `activity_time`"),
        (lambda nodes, edges: nodes.append(nodes[0] | {"name": "other"}), "twice"),
        (lambda nodes, edges: edges[0].update(uuid=nodes[0]["uuid"]), "HDF5 files lack"),
        (lambda nodes, edges: [each.update(pre="p0") for each in edges], "no input in workbench.json named 'p0'"),
    ],
)
def test_edited_names_cannot_change_the_wiring(saved, edit, message):
    names = json.loads((saved / "workbench.json").read_text())
    edit(names["populations"], names["projections"])
    (saved / "workbench.json").write_text(json.dumps(names))
    with pytest.raises(ValueError, match=message):
        spiking.load(saved)


@pytest.mark.parametrize("rows", [SPIKES, []])
@pytest.mark.parametrize("suffix", [".h5", ".json", ".CSV"])
def test_spikes_come_back_sorted_with_their_repeats(rows, suffix, tmp_path):
    spiking.write_spikes(tmp_path / f"spikes{suffix}", rows[::-1])
    assert spiking.read_spikes(tmp_path / f"spikes{suffix}").values.tolist() == rows


def test_timestamps_lose_no_step(tmp_path):
    path, rows = tmp_path / "spikes.h5", [[step, 0] for step in range(3000)]
    spiking.write_spikes(path, rows, time_per_step=0.1)
    assert spiking.read_spikes(path, time_per_step=0.1).values.tolist() == rows
    spiking.write_spikes(path, [[2**24, 0]])
    with pytest.raises(ValueError, match="16,777,217"):
        spiking.write_spikes(path, [[2**24 + 1, 0]])
    assert spiking.read_spikes(path).values.tolist() == [[2**24, 0]]


def test_the_other_forms_that_knp_reads(tmp_path):
    with h5py.File(tmp_path / "spikes.h5", "w") as file:
        file["spikes/internal/gids"], file["spikes/internal/timestamps"] = [4, 2], [7.9, 1.0]
    with pytest.raises(ValueError, match="magic"):
        spiking.read_spikes(tmp_path / "spikes.h5", format="hdf5")
    with h5py.File(tmp_path / "spikes.h5", "r+") as file:
        file.attrs["magic"] = 2682
    assert spiking.read_spikes(tmp_path / "spikes.h5", time_per_step=1).values.tolist() == [[1, 2], [7, 4]]
    (tmp_path / "spikes.txt").write_text("1,2\n\n0, 5\n")
    assert spiking.read_spikes(tmp_path / "spikes.txt", format="text").values.tolist() == [
        [0, 1],
        [0, 2],
        [2, 0],
        [2, 5],
    ]
    with pytest.raises(ValueError, match='format="text"'):
        spiking.read_spikes(tmp_path / "spikes.txt")


@pytest.mark.parametrize(
    "data",
    [
        b"0,3\n2,1\n2,1\n1500,0",
        b"sep=;\nSpikes of 3 May;\n\n0;3\n2;1\n2;1\n1500;0",
        b'\xef\xbb\xbf"Step";"Line"\r\n0;3\r\n;\r\n2;1\r\n2,0;1,0\r\n1 500;0\r\n\r\n',
        "Input by step and neuron\n\nNeuron ID\tTime step\n3\t0\n1\t2\n1\t2\n0\t1.5E+03\n".encode("utf-16"),
        b'sep=,\n,step,neuron,note\n0,0,3,\n1,2.0,1,"a, b"\n2, 2 ,1,\n3,1500,0,\n',
        "Entrée, 10 µs\r\nStep;Line\r\n0;3\r\n2;1\r\n2;1\r\n1\xa0500;0\r\n".encode("cp1252"),
        b"# step neuron\n0  3\n2  1\n2  1\n1.500000000000000000e+03  0\n",
    ],
)
def test_tables_as_people_save_them(data, tmp_path):
    (tmp_path / "spikes.csv").write_bytes(data)
    assert spiking.read_spikes(tmp_path / "spikes.csv").values.tolist() == SPIKES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step;line\n1,500;0\n", "line 2: .*thousands or decimals"),
        ("step,line\n0,1\n2.5,0\n", "line 3: .*'2.5'"),
        ("step,line\n-1,0\n", "line 2"),
        ("step,line\n#N/A,0\n", "line 2: .*#N/A"),
        ("step,line\n1,\n", "line 2"),
        ("step,line\n1,500,0\n", "line 2 .*2 columns"),
        ("step,line,neuron\n1,2,3\n", "'line' and 'neuron'"),
        ("time (ms),cell\n1,2\n", "header"),
        ("", "empty"),
    ],
)
def test_unclear_tables_are_refused_with_the_line(text, message, tmp_path):
    (tmp_path / "spikes.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        spiking.read_spikes(tmp_path / "spikes.csv")


def test_damaged_json_is_not_taken_for_a_table(tmp_path):
    (tmp_path / "spikes.json").write_text("// edited\n{}")
    with pytest.raises(ValueError, match=r"not valid JSON .*line 1"):
        spiking.read_spikes(tmp_path / "spikes.json")


def test_a_table_with_trials_is_the_input_of_a_batch(tmp_path):
    table = pd.DataFrame({"neuron": [1, 0], "trial": [1, 0], "step": [0, 2]})
    spiking.write_spikes(tmp_path / "spikes.csv", table)
    with pytest.raises(ValueError, match="one trial"):
        spiking.write_spikes(tmp_path / "spikes.h5", table)
    net = spiking.Network()
    net.input("in", 2)
    net.population("p", 2)
    net.connect("in", "p", rule=spiking.OneToOne(), weights=1)
    recording = spiking.Simulator(net, "cpu", batch=2).run(4, {"in": spiking.read_spikes(tmp_path / "spikes.csv")})
    assert recording.spikes("p").values.tolist() == [[0, 3, 0], [1, 1, 1]]
