import pytest

from hotshoe.server.serving.registry import Models


@pytest.fixture
def serve(hotshoe, monkeypatch, tmp_path):
    """Returns the settings that the server would be started with, or the error."""
    for name in ("HOTSHOE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def run(line, config=None):
        started = []
        monkeypatch.setattr(
            "hotshoe.server.main.serve",
            lambda server, models: started.extend([server, Models(models, server) and models]),
        )
        (tmp_path / "c.yaml").write_bytes(config.encode() if isinstance(config, str) else config or b"")
        arguments = line.split()
        if config is not None:
            arguments += ["--config", tmp_path / "c.yaml"]
        outcome = hotshoe("serve", *arguments)
        assert (outcome.status == 0) == bool(started)
        return started or outcome.err

    return run
