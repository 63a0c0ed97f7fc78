"""A GPU that torch cannot use, or uses badly, is explained. torch's answers are imitated, since there is no card."""

import pytest
import torch

from engine import Engine, ModelError, gpu_discovery
from engine.kernels.gpu.tiles import Card
from engine.model.loading.device import slow_card_warnings
from engine.subprocesses import allocator_defaults
from fleet.errors import UnavailableError
from worker.backends import devices


@pytest.fixture
def machine(monkeypatch):
    def imitate(built_for="13.0", driver=13, capabilities=(), maker="NVIDIA"):
        def init():
            if not (built_for and driver == 13 and capabilities):
                raise RuntimeError("No CUDA GPUs are available")

        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(gpu_discovery, "gpu_maker", lambda: maker)
        monkeypatch.setattr(devices, "gpu_maker", lambda: maker)
        monkeypatch.setattr(gpu_discovery, "_driver_cuda_major", lambda: driver)
        monkeypatch.setattr(torch.version, "cuda", built_for)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Old Card")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_100"])

    return imitate


@pytest.mark.parametrize(
    ("state", "cause", "cure"),
    [
        ({"built_for": None}, "built without CUDA", "Install a CUDA build"),
        ({"maker": "AMD"}, "built without ROCm", "Install a ROCm build"),
        ({"driver": None}, "driver is missing", "--gpus all"),
        ({"driver": 12}, "needs CUDA 13 and the driver supports only CUDA 12", "driver 580 or later"),
        ({}, "No CUDA GPUs are available", "nvidia-smi"),
        ({"capabilities": [(7, 0)]}, "no code for compute capability 7.0", "Install a build"),
        ({"capabilities": [(8, 0)]}, "no code for compute capability 8.0", "Install a build"),
    ],
)
def test_an_unusable_gpu_gets_its_cause_and_its_cure(machine, state, cause, cure):
    machine(**state)
    found = gpu_discovery.find_gpus()
    (problem,) = found.problems
    assert not found.usable
    assert cause in problem
    assert cure in problem


def test_a_gpu_that_was_hidden_on_purpose_is_no_problem_but_a_mistyped_one_is(machine, monkeypatch):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu_discovery.find_gpus() == gpu_discovery.Gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9")
    assert "CUDA_VISIBLE_DEVICES, which is '9'" in gpu_discovery.find_gpus().problems[0]


def test_a_card_without_a_driver_is_found_on_the_bus(tmp_path):
    def add(name, vendor, kind):
        folder = tmp_path / "sys/bus/pci/devices" / name
        folder.mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "class").write_text(f"{kind}\n")

    add("0000:00:02.0", "0x8086", "0x030000")  # Intel's graphics
    add("0000:01:00.1", "0x10de", "0x040300")  # NVIDIA's audio
    assert gpu_discovery.gpu_maker(tmp_path) is None
    add("0000:01:00.0", "0x10de", "0x030200")
    assert gpu_discovery.gpu_maker(tmp_path) == "NVIDIA"


def test_the_engine_warns_when_it_takes_the_cpu_and_refuses_a_gpu_that_is_named(machine, tiny, caplog):
    machine(built_for=None)
    with Engine(tiny, in_process=True, kernels="reference") as engine:
        assert engine.info.device == "cpu"
    assert "built without CUDA" in caplog.text
    assert "THE MODEL RUNS ON THE CPU" in caplog.text
    with Engine(tiny, in_process=True, kernels="reference", device="cpu") as engine:
        assert not engine.info.warnings
    with pytest.raises(ModelError, match="built without CUDA"):
        Engine(tiny, in_process=True, device="cuda:7")
    with pytest.raises(ModelError, match=r"--strict forbids.*built without CUDA"):
        Engine(tiny, in_process=True, strict=True)


def test_a_worker_stops_for_an_old_driver(machine):
    machine(driver=12, capabilities=[(9, 0)])
    with pytest.raises(UnavailableError, match=r"driver 580 or later.*TOKENMILL_DEVICE=cpu"):
        devices.list_devices()


def test_a_worker_says_why_it_takes_the_cpu(machine, caplog):
    machine(built_for=None)
    assert devices.list_devices() == ["cpu"]
    assert "THE MODEL RUNS ON THE CPU. This machine has an NVIDIA GPU" in caplog.text
    with pytest.raises(UnavailableError, match="built without CUDA"):
        devices.list_devices(strict=True)


def test_workers_take_the_usable_cards_and_name_the_other(machine, caplog):
    machine(capabilities=[(6, 1), (8, 9), (12, 0)])
    assert devices.list_devices() == ["cuda:1", "cuda:2"]
    assert "cuda:0, Old Card" in caplog.text


def test_a_card_on_which_triton_has_no_tensor_cores_gets_a_warning():
    assert "ATTENTION IS SLOW on the Tesla T4" in slow_card_warnings(Card("Tesla T4", 75, 40))[0]
    assert not slow_card_warnings(Card("A100", 80, 108))


def test_the_operators_allocator_settings_are_not_overridden_under_another_name(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    assert list(allocator_defaults().values()) == ["expandable_segments:True"]
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "backend:cudaMallocAsync")
    assert not allocator_defaults()
