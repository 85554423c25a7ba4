import ctypes
import sys
from types import SimpleNamespace

import pytest

import workbench
from tests.launch.samples import run_python
from workbench import _driver, _extras, device, doctor

H100 = {"model": "H100", "memory_bytes": 80 << 30, "processors": 132, "capability": 90, "max_shared_bytes": 232448}


@pytest.fixture
def machine(monkeypatch):
    """Sets what the driver and the CUDA extra report."""

    def install(gpus, cuda=(13, 0), software_problem=None):
        monkeypatch.setattr(_driver, "version", lambda: cuda)
        monkeypatch.setattr(_driver, "describe_gpus", lambda: gpus)
        monkeypatch.setattr(device, "_software_problem", lambda: software_problem)
        forget()

    def forget():
        device._survey.cache_clear()
        device.gpu_problem.cache_clear()
        device.assembled_for.cache_clear()

    monkeypatch.delenv("WORKBENCH_DEVICE", raising=False)
    monkeypatch.delenv("WORKBENCH_TEST_ARCH", raising=False)
    yield install
    forget()


def test_importing_is_light():
    heavy = "{'numba', 'cupy', 'pandas', 'matplotlib', 'torch'}"
    assert run_python(f"import sys, workbench; print({heavy} & set(sys.modules))").strip() == "set()"


def test_auto_takes_the_first_usable_gpu(machine, monkeypatch):
    machine([H100 | {"model": "V100", "capability": 70}, H100])
    assert [each.name for each in workbench.devices()] == ["cpu", "cuda:1"]
    assert device.resolve() == device.resolve("CUDA") == device.resolve(workbench.devices()[1])
    monkeypatch.setenv("WORKBENCH_DEVICE", "cpu")
    assert device.resolve().name == "cpu"
    assert device.resolve("cuda").name == "cuda:1"


@pytest.mark.parametrize(
    ("setting", "name", "cause"),
    [
        (([],), "cuda", "no GPU"),
        (([H100],), "cuda:1", "shows only cuda:0"),
        (([H100 | {"capability": 70}],), "cuda", "need sm_75"),
        (([H100], (11, 8)), "cuda", "update it"),
        (([H100], (13, 0), "CuPy does not start"), "cuda:0", "CuPy does not start"),
    ],
)
def test_an_unusable_gpu_never_falls_back(machine, monkeypatch, setting, name, cause):
    machine(*setting)
    with pytest.raises(workbench.DeviceError, match=cause):
        device.resolve(name)
    monkeypatch.setenv("WORKBENCH_DEVICE", name)
    with pytest.raises(workbench.DeviceError, match=cause):
        device.resolve()


def test_a_t4_is_usable(machine):
    machine([H100 | {"model": "T4", "capability": 75}])
    assert device.resolve().capability == device.assembled_for(75) == 75


def test_a_card_can_be_treated_as_an_older_one(machine, monkeypatch):
    monkeypatch.setenv("WORKBENCH_TEST_ARCH", "sm_75")
    machine([H100])
    card = device.resolve("cuda")
    assert (card.model, card.capability, card.max_shared_bytes) == ("H100 as sm_75", 75, 65536)
    assert (device.assembled_for(75), device.assembled_for(80)) == (90, 80)
    for setting, card, cause in [("sm_70", H100, "must be one of"), ("sm_86", H100 | {"capability": 80}, "newer than")]:
        monkeypatch.setenv("WORKBENCH_TEST_ARCH", setting)
        machine([card])
        with pytest.raises(ValueError, match=cause):
            device.resolve("cuda")


def test_wrong_names_say_where_they_came_from(monkeypatch):
    with pytest.raises(ValueError, match=r"device must be .*'gpu'"):
        device.resolve("gpu")
    with pytest.raises(TypeError, match="device must be"):
        device.resolve(0)
    monkeypatch.setenv("WORKBENCH_DEVICE", "cuda:-1")
    with pytest.raises(ValueError, match="WORKBENCH_DEVICE"):
        device.resolve()


def test_the_doctor_launches_on_every_device(capsys):
    assert doctor.main() == 0
    assert capsys.readouterr().out.count("test launch: correct") == len(workbench.devices())


def test_the_doctor_explains_an_unusable_gpu(machine, capsys):
    machine([H100], software_problem="CuPy does not start")
    assert doctor.main() == 1
    assert "cuda:0 cannot be used: CuPy does not start" in capsys.readouterr().out


@pytest.mark.compiler
def test_cuda_libraries_that_are_newer_than_the_driver_are_named(monkeypatch):
    """As after `pip install torch` on a machine with a CUDA 12 driver."""
    from cuda.bindings import nvjitlink

    major = nvjitlink.version()[0]
    assert not device._libraries_newer_than(major)
    monkeypatch.setattr(_driver, "version", lambda: (major - 1, 8))
    assert f"nvJitLink is from CUDA {major}" in device._software_problem.__wrapped__()


def test_the_compiler_extra_is_advised_only_where_it_installs_something(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "pip" not in device.compiler_advice()


def test_windows_is_asked_for_its_memory(monkeypatch):
    def fill(status):
        assert status[0] == ctypes.sizeof(status)
        status[1] = 16 << 30

    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=SimpleNamespace(GlobalMemoryStatusEx=fill)), False)
    assert device._memory_bytes() == 16 << 30


def test_a_missing_extra_gives_the_command():
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[spiking\]"):
        _extras.require("not_installed_anywhere.part", "spiking")
