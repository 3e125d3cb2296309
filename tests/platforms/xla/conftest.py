"""The plugin on XLA's CPU device."""

import os

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"  # or JAX would look for a TPU


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    import jax

    folder = tmp_path_factory.mktemp("cache")
    jax.config.update("jax_compilation_cache_dir", str(folder / "of the tests"))
    return folder


@pytest.fixture(autouse=True)
def plugin(install_plugin):
    install_plugin("hotshoe-xla", "from hotshoe_xla import hotshoe_platforms")
