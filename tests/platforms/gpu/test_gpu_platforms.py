"""Finding cards and describing them, against stand-ins."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from hotshoe._discovery import Plugins
from hotshoe.checkpoint.auto_dtype import resolve_dtype
from hotshoe.plugin import ConfigurationError, DeviceError
from hotshoe_triton import probe
from tests.platforms.gpu.chips import chip
from tests.platforms.gpu.simulated_cuda import MEMORY

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
VENDORS = pytest.mark.parametrize(("name", "card"), [("cuda", "sm80"), ("rocm", "gfx942")])


def availability(name):
    (device,) = Plugins().devices(name)
    return device.availability


def opened(device):
    return Plugins().open(device, {})[1]


@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs a torch without GPU support")
def test_a_host_only_torch_is_recognised_without_importing_it(vendor_plugins):
    script = (
        "import sys, hotshoe_cuda, hotshoe_rocm\n"
        "for plugin in hotshoe_cuda, hotshoe_rocm: print(plugin.hotshoe_platforms()[0].probe())\n"
        "assert not {'torch', 'triton'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path!r}\n{script}"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("usable=False, detail='this torch was built without GPU support") == 2


def test_without_cards_the_cpu_is_chosen(vendor_plugins):
    assert Plugins().choose(None).spec.name == "cpu"


@VENDORS
def test_a_card_is_preferred_and_probing_does_not_open_it(simulate, monkeypatch, name, card):
    simulate(card, count=2)
    monkeypatch.delattr(torch.cuda, "get_device_properties")
    spec = Plugins().choose(None).spec
    assert (spec.name, spec.tested_on) == (name, "simulation")
    assert availability(name).detail == "2 cards"


@pytest.mark.parametrize(
    ("name", "card", "reason"),
    [("cuda", "gfx942", "built for ROCm; install a CUDA build"), ("rocm", "sm80", "built for CUDA; install a ROCm")],
)
def test_the_other_vendors_torch(simulate, name, card, reason):
    simulate(card)
    with pytest.raises(DeviceError, match=reason):
        opened(name)


@VENDORS
def test_no_card(simulate, monkeypatch, name, card):
    simulate(card, count=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(DeviceError, match="driver or no card, with CUDA_VISIBLE_DEVICES=''"):
        opened(name)


@VENDORS
def test_no_triton(simulate, monkeypatch, name, card):
    simulate(card)
    monkeypatch.setattr(probe, "find_spec", lambda _: None)
    with pytest.raises(DeviceError, match="triton is not installed"):
        opened(name)


@pytest.mark.parametrize(
    ("lacking", "advice"), [("compiler", "apt install gcc"), ("CC", "CC='cc9'"), ("headers", "-dev")]
)
def test_what_triton_builds_with_is_asked_for_by_name(simulate, monkeypatch, tmp_path, caplog, lacking, advice):
    simulate("sm80")
    monkeypatch.delenv("CC", raising=False)
    if lacking == "compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif lacking == "CC":
        monkeypatch.setenv("CC", "cc9")
    else:
        monkeypatch.setattr(probe.sysconfig, "get_path", lambda *_: str(tmp_path))
    with pytest.raises(DeviceError, match=advice):
        opened("cuda")
    assert advice in caplog.text


def test_rocms_variables_are_set_unless_the_user_has(simulate, monkeypatch):
    simulate("gfx942")
    monkeypatch.setenv("NCCL_RAS_ENABLE", "1")
    availability("rocm")
    assert (os.environ["GPU_PINNED_MIN_XFER_SIZE"], os.environ["NCCL_RAS_ENABLE"]) == ("4194304", "1")


@pytest.mark.parametrize(
    ("card", "family", "stored", "task", "expected"),
    [
        ("sm75", "gemma3_text", "bfloat16", "generate", torch.float32),
        ("sm75", "llama", "bfloat16", "generate", torch.float16),
        ("sm80", "gemma2", "float16", "generate", torch.bfloat16),
        ("sm80", "llama", "float16", "generate", torch.float16),
        ("sm80", "gpt2", None, "generate", torch.bfloat16),
        ("sm80", "bert", "float32", "embed", torch.float16),
    ],
)
def test_auto_respects_the_model(simulate, card, family, stored, task, expected):
    simulate(card)
    platform, config = opened("cuda"), SimpleNamespace(fields={"model_type": family, "dtype": stored}, task=task)
    assert platform.precision(resolve_dtype("auto", config, platform.capabilities())).activations == expected


def test_a_large_card_takes_larger_steps(simulate):
    properties = simulate("sm90").properties
    assert opened("cuda").capabilities().step_tokens == 2048
    properties.total_memory = 79 << 30
    assert opened("cuda").capabilities().step_tokens == 8192


@pytest.mark.parametrize(("kernel", "available"), [("6.8.0", MEMORY - 10), ("5.15.0-microsoft-standard-WSL2", 100)])
def test_an_integrated_card_can_have_the_page_cache(simulate, monkeypatch, kernel, available):
    simulate("sm121").properties.is_integrated = True
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100, MEMORY))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MEMORY - 10))
    monkeypatch.setattr("platform.release", lambda: kernel)
    assert opened("cuda").memory().available == available


@pytest.mark.parametrize(
    "options", [{"portable_kernels": "attention"}, {"portable_kernels": ["x"]}, {"check_kernels": 0}]
)
def test_bad_options_are_refused_by_name(simulate, options):
    simulate("sm80")
    with pytest.raises(ConfigurationError, match=f"{next(iter(options))} must be"):
        Plugins().open("cuda", options)


@VENDORS
def test_indices(simulate, name, card):
    simulate(card, count=2)
    assert opened(f"{name}:1").device == torch.device("cuda", 1)
    assert opened(name).capabilities().collectives == "nccl"
    with pytest.raises(DeviceError, match=f"no device {name}:2; visible cards: {name}:0, {name}:1"):
        opened(f"{name}:2")


@pytest.mark.parametrize(
    "visible", ["MIG-5c89852c-d268-5c3e-8b1f-0a1b2c3d4e5f", "GPU-8932f937", "MIG-GPU-8932f937/1/0"]
)
def test_visible_devices_may_be_ids(simulate, monkeypatch, visible):
    simulate("sm90")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert visible in availability("cuda").detail
    assert opened("cuda").device == torch.device("cuda", 0)


@pytest.mark.parametrize(("hip", "cuda", "usable"), [("0,1", "0, 1", True), ("1", "", True), ("1", "0", False)])
def test_rocm_refuses_variables_that_disagree(simulate, monkeypatch, hip, cuda, usable):
    simulate("gfx942")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", hip)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", cuda)
    found = availability("rocm")
    assert (found.usable, "disagree" in found.detail) == (usable, not usable)


@pytest.mark.parametrize(("card", "dtype"), [("sm75", torch.float16), ("sm80", torch.bfloat16)])
def test_float16_where_there_is_no_bfloat16(simulate, card, dtype):
    simulate(card)
    platform = opened("cuda")
    assert platform.precision("auto").activations == dtype
    assert ("bfloat16" in platform.capabilities().dtypes) == (dtype == torch.bfloat16)


@pytest.mark.parametrize(("name", "fp8"), [("sm75", None), ("sm86", None), ("sm89", FN), ("sm120", FN)])
def test_nvidia_fp8(name, fp8):
    assert chip(name).fp8 == fp8


@pytest.mark.parametrize(("name", "reason"), [("sm61", r"capability 6\.1"), ("gfx1030", "is a gfx1030,")])
def test_an_old_card_is_refused(name, reason):
    with pytest.raises(DeviceError, match=reason):
        chip(name)


@pytest.mark.parametrize(
    ("architecture", "lanes", "fp8"),
    [("gfx90a", 64, None), ("gfx942", 64, FNUZ), ("gfx950", 64, FN), ("gfx1100", 32, None), ("gfx1201", 32, FN)],
)
def test_amd_architectures(architecture, lanes, fp8):
    assert (chip(architecture).lanes, chip(architecture).fp8) == (lanes, fp8)


def test_memory_counts_what_torch_has_cached_as_free(simulate):
    cuda = simulate("sm80", count=2)
    platform, cuda.cached = opened("cuda:1"), 5000
    held = [torch.empty(size, dtype=torch.uint8, device=device) for size, device in ((300, "cuda:1"), (7, "cuda:0"))]
    memory = platform.memory()
    assert (memory.total, memory.available) == (MEMORY, MEMORY - len(held[0]))


def test_peak_bytes_is_the_works_own(simulate):
    simulate("sm80", count=2)
    platform = opened("cuda:1")

    def take(size):
        return torch.empty(size, dtype=torch.uint8, device=platform.device)

    take(9000)
    _held = take(500)
    assert platform.peak_bytes(lambda: len(take(300)) + len(take(200))) == 300


@VENDORS
@pytest.mark.parametrize(("interface", "expected"), [("lo", "lo"), (None, "eth7")])
def test_a_rank_joins_on_its_own_card_and_one_host_stays_on_loopback(
    simulate, monkeypatch, name, card, interface, expected
):
    simulate(card, count=2)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "eth7")
    platform = opened(f"{name}:1")
    platform.join_ranks(interface)
    assert (torch.cuda.current_stream().card, os.environ["NCCL_SOCKET_IFNAME"]) == (1, expected)
    assert (platform.capabilities().collectives, platform.ray_resource) == ("nccl", "GPU")
