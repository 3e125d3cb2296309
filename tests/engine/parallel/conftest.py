import pytest


@pytest.fixture(scope="module")
def rigged_devices(tmp_path_factory):
    """Workers get this process's `sys.path`, and so find the plugin too."""
    info = tmp_path_factory.mktemp("site") / "hotshoe_rigged-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: hotshoe-rigged\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[hotshoe]\nrigged = tests.engine.parallel.rigged\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(info.parent)
        yield
