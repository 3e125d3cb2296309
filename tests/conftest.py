import gc
import importlib
import os
import shutil
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from hotshoe import LLM
from tests.support import checkpoints, platforms

pytest_plugins = ["tests.support.command", "tests.support.released"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.pop("HOTSHOE_DEVICE", None)


def pytest_addoption(parser):
    parser.addoption("--kernels-folder", type=Path, help="Test the CPU kernels built there, not the installed ones.")
    parser.addoption("--modelled", action="store_true", help="Those kernels run on a software model of x86.")
    parser.addoption("--emulate-arm", action="store_true", help="Those kernels are for Arm: run them under qemu.")


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no process is left with a long one while the other has nothing to do."""
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules would report their objects as leaked


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Imports leave millions of objects that live for good, and closing an engine would search them all."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return checkpoints.save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    return checkpoints.save_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return checkpoints.save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def llm(tiny_llama):
    return LLM(tiny_llama, device="cpu", dtype="float32", additional_config={"threads": 2})


@pytest.fixture
def llama_copy(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "llama")


@pytest.fixture
def bert_copy(tiny_bert, tmp_path):
    return shutil.copytree(tiny_bert, tmp_path / "bert")


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Installs a distribution with a real entry point, for this process and its children."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(Path(__file__).parents[1])]))

    def install(package, source, entry_point=None):
        module = f"{package.replace('-', '_')}_{abs(hash(str(site)))}"
        (site / f"{module}.py").write_text(textwrap.dedent(source))
        info = site / f"{package.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[hotshoe]\n{entry_point or package} = {module}\n")
        os.utime(site, ns=(0, len(list(site.iterdir()))))  # the metadata finder caches by modification time
        importlib.invalidate_caches()

    return install


@pytest.fixture
def as_test_device(install_plugin, monkeypatch):
    """Offers a platform class that the test defines as a device, and returns that device's name."""
    install_plugin("hotshoe-test", "from tests.support.platforms import hotshoe_platforms")

    def offer(platform):
        monkeypatch.setattr(platforms, "under_test", platform)
        return "test"

    return offer


@pytest.fixture
def on_platform(as_test_device):
    return lambda platform, model, **options: LLM(
        model, device=as_test_device(platform), **{"dtype": "float32", **options}
    )
