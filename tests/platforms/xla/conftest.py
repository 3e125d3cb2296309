"""The plugin on XLA's CPU device."""

import os

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"  # or JAX would look for a TPU


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    """An XDG_CACHE_HOME, whose compiled programs this process shares with the servers that it starts."""
    import jax

    folder = tmp_path_factory.mktemp("cache")
    jax.config.update("jax_compilation_cache_dir", str(folder / "hotshoe/xla"))
    return folder


@pytest.fixture
def quick_compiles(cache_home):
    """Save a third of the time, for slower machine code. The servers' is optimised as a user's is."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def traced_in_steps(monkeypatch):
    """Lists the functions that warm-up has left for an engine's steps to trace and compile."""
    from hotshoe.engine.worker import Worker
    from hotshoe.portable._launcher import Launcher

    build, submit = Launcher._build, Worker.submit
    traced, late = [], []

    def noting_build(self, function, arguments):
        traced.append(function)
        return build(self, function, arguments)

    def noting_submit(self, step, swaps):
        traced.clear()
        handle = submit(self, step, swaps)
        late.extend(traced)
        return handle

    monkeypatch.setattr(Launcher, "_build", noting_build)
    monkeypatch.setattr(Worker, "submit", noting_submit)
    return late


@pytest.fixture(autouse=True)
def plugin(install_plugin):
    install_plugin("hotshoe-xla", "from hotshoe_xla import hotshoe_platforms")
