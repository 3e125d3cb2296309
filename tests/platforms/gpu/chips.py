"""Cards by the name of their architecture, such as sm90 or gfx942."""

from types import SimpleNamespace


def properties(name):
    """What `torch.cuda.get_device_properties` would say."""
    if name.startswith("sm"):
        fields = dict(major=int(name[2:-1]), minor=int(name[-1]))
    else:
        fields = dict(gcnArchName=f"{name}:sramecc+:xnack-")
    return SimpleNamespace(
        name="Simulated card", multi_processor_count=132, total_memory=16 << 30, is_integrated=False, **fields
    )


def chip(name):
    # These import triton, which conftest.py must do without.
    from hotshoe_cuda._platform import CudaPlatform
    from hotshoe_rocm._platform import RocmPlatform

    return (CudaPlatform if name.startswith("sm") else RocmPlatform).describe(properties(name))
