import json
import logging
import subprocess
import sys

import pytest
import torch

from hotshoe import LLM, DeviceError
from hotshoe._discovery import Plugins
from hotshoe.plugin import Capabilities
from tests.support.platforms import HostPlatform
from tests.support.reference import assert_matches_reference, greedy, random_prompts


def platform_source(name, priority=10, probe="return Availability(True, 'found one')", api_version=1):
    return f"""
        import os, sys
        from hotshoe.plugin import Availability, PlatformSpec, hookimpl

        def probe():
            {probe}

        @hookimpl
        def hotshoe_platforms():
            return [PlatformSpec(name={name!r}, api_version={api_version}, probe=probe, priority={priority},
                                 platform="tests.support.platforms:HostPlatform")]
    """


def chosen(requested=None):
    choice = Plugins().choose(requested)
    return choice.spec.name, choice.index


def hotshoe(*arguments):
    return subprocess.run([sys.executable, "-m", "hotshoe", *arguments], capture_output=True, text=True)


def test_the_argument_beats_the_environment_which_beats_priority(install_plugin, monkeypatch):
    assert chosen() == ("cpu", None)
    install_plugin("hotshoe-acme", platform_source("acme"))
    install_plugin("hotshoe-absent", platform_source("absent", 99, "return Availability(False, 'no card')"))
    install_plugin("hotshoe-toy", platform_source("toy", -1))
    assert chosen() == ("acme", None)
    monkeypatch.setenv("HOTSHOE_DEVICE", " CPU ")
    assert chosen() == ("cpu", None)
    assert chosen(" Acme : 1\n") == ("acme", 1)
    assert chosen("toy") == ("toy", None)
    monkeypatch.setenv("HOTSHOE_DEVICE", "")
    assert chosen() == ("acme", None)


@pytest.mark.parametrize("name", ["hpu", "cuda", "rocm"])
def test_a_missing_vendor_plugin_is_named_and_nothing_takes_its_place(name, tiny_llama, monkeypatch):
    with pytest.raises(DeviceError, match=f"pip install hotshoe-{name}"):
        LLM(tiny_llama, device=f"{name}:0")
    monkeypatch.setenv("HOTSHOE_DEVICE", name)
    with pytest.raises(DeviceError, match=f"HOTSHOE_DEVICE.*pip install hotshoe-{name}"):
        LLM(tiny_llama)


@pytest.mark.parametrize(("name", "message"), [("cppu", "did you mean 'cpu'"), ("cpu:x", "NAME:INDEX"), (":1", "NAME")])
def test_a_mistyped_device_is_explained(name, message):
    with pytest.raises(DeviceError, match=message):
        chosen(name)


BROKEN = {
    "import": ("raise ImportError('libacme.so\\nis missing')", "ImportError: libacme.so is missing"),
    "exit": ("import sys; sys.exit('no driver')", "SystemExit: no driver"),
    "probe": (platform_source("acme", probe="raise OSError('no driver')"), "OSError: no driver"),
    "version": (platform_source("acme", api_version=7), "API version 7, and this Hotshoe has version 1"),
    "misspelt hook": (platform_source("acme").replace("hotshoe_platforms", "hotshoe_platform"), "unknown hook"),
    "no hook": ("x = 1", "no function marked"),
    "hook raises": (platform_source("acme").replace("return [", "return 1 / 0, ["), "ZeroDivisionError"),
    "wrong result": (platform_source("acme").replace("return [", "return [3, "), "where a PlatformSpec belongs"),
}


@pytest.mark.parametrize(("source", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_reported_and_harms_nothing_else(install_plugin, caplog, source, reason):
    install_plugin("hotshoe-acme", source, "acme")
    assert chosen() == ("cpu", None)
    assert [reason in message and "\n" not in message for message in caplog.messages] == [True]
    with pytest.raises(DeviceError, match=reason):
        chosen("acme")


def test_an_unusable_device_gives_its_own_reason(install_plugin):
    install_plugin("hotshoe-acme", platform_source("acme", probe="return Availability(False, 'no card in the slot')"))
    with pytest.raises(DeviceError, match="no card in the slot"):
        chosen("acme")


def test_two_plugins_that_claim_one_device_are_both_named(install_plugin):
    install_plugin("acme-one", platform_source("acme"))
    install_plugin("acme-two", platform_source("acme"))
    for requested in (None, "acme"):
        with pytest.raises(DeviceError, match="acme-one and acme-two both claim"):
            chosen(requested)
    assert chosen("cpu") == ("cpu", None)


def test_a_tie_between_two_devices_is_not_silent(install_plugin, caplog):
    install_plugin("hotshoe-zeta", platform_source("zeta"))
    install_plugin("hotshoe-acme", platform_source("acme"))
    assert chosen() == ("acme", None)
    assert "'acme' and 'zeta' are both usable" in caplog.text


def test_an_accelerator_with_no_plugin_gets_a_warning(tiny_llama, monkeypatch, caplog):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    Plugins().open(None, {})
    assert "pip install hotshoe-cuda" in caplog.text


def test_the_devices_command_lists_everything(install_plugin):
    install_plugin("hotshoe-absent", platform_source("absent", probe="return Availability(False, 'no card')"))
    install_plugin("hotshoe-broken", "raise ImportError('no library')", "broken")
    done = hotshoe("devices", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["chosen"]) == (0, "cpu")
    assert [(each["name"], each["usable"], each["chosen"]) for each in report["devices"]] == [
        ("absent", False, False),
        ("cpu", True, True),
        ("sim", True, False),
        ("broken", False, False),
    ]
    assert done.stderr == "warning: the plugin 'broken' from hotshoe-broken failed to load: ImportError: no library\n"

    done = hotshoe("devices", "--device", "hpu")
    assert done.returncode == 1
    assert done.stdout.splitlines()[1].split() == [
        "absent",
        "unusable",
        "hotshoe-absent",
        "not",
        "stated",
        "no",
        "card",
    ]
    assert "pip install hotshoe-hpu" in done.stderr


def test_nothing_imports_torch_before_the_chosen_platforms_probe(install_plugin):
    probe = "print(sorted({'torch', 'transformers'} & set(sys.modules)), flush=True); os._exit(0)"
    install_plugin("hotshoe-acme", platform_source("acme", probe=probe))
    assert hotshoe("generate", "any", "text").stdout == "[]\n"


def test_the_server_can_listen_before_it_imports_torch():
    script = "import sys, hotshoe.server.main; print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(("version", "usable"), [(0, False), (1, True), (2, True), (3, True), (4, False), ("1", False)])
def test_a_later_core_accepts_every_version_up_to_its_own(install_plugin, monkeypatch, version, usable):
    monkeypatch.setattr("hotshoe._discovery.API_VERSION", 3)
    install_plugin("hotshoe-acme", platform_source("acme", api_version=repr(version)), "acme")
    (device,) = Plugins().devices("acme")
    assert device.availability.usable == usable
    assert usable or "accepts 1 to 3" in device.availability.detail


def test_a_platform_of_two_members_runs_a_model_and_says_what_is_portable(on_platform, tiny_llama, caplog):
    with caplog.at_level(logging.INFO, "hotshoe"):
        llm = on_platform(HostPlatform, tiny_llama)
    assert_matches_reference(tiny_llama, llm.generate(random_prompts(30), greedy())[0])
    assert "running on portable code: activation, add," in caplog.text


def test_what_a_device_cannot_do_is_refused_at_start_up(on_platform, tiny_llama, tiny_bert):
    class Limited(HostPlatform):
        def capabilities(self):
            return Capabilities(tasks=("generate",), dtypes=("float32",))

    with pytest.raises(DeviceError, match="'test' cannot embed; it can generate"):
        on_platform(Limited, tiny_bert)
    with pytest.raises(ValueError, match="has no bfloat16; it has float32"):
        on_platform(Limited, tiny_llama, dtype="bfloat16")
