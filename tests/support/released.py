"""The example plugin as it was released in 0.1.0: a platform that knows nothing of what the core has gained since."""

from pathlib import Path

import pytest

FROZEN = Path(__file__).parents[1] / "compatibility/frozen"


@pytest.fixture
def released_device(install_plugin):
    """Installs that plugin, for this process and its children, and gives the name for `LLM(model, device=...)`."""
    source = f"""
        import sys

        sys.path.insert(0, {str(FROZEN / "acme")!r})
        try:
            from hotshoe_acme import hotshoe_models, hotshoe_platforms, hotshoe_weight_formats
        finally:
            del sys.path[0]
    """
    install_plugin("hotshoe-acme", source, "acme")
    return "acme"
