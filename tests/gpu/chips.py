"""Cards as `torch.cuda.get_device_properties` describes them."""

from types import SimpleNamespace


def nvidia(major, minor, processors=40):
    return SimpleNamespace(name="Simulated card", major=major, minor=minor, multi_processor_count=processors)


def amd(architecture, processors=304):
    return SimpleNamespace(name="Simulated card", gcnArchName=architecture, multi_processor_count=processors)


PROPERTIES = {
    "sm75": nvidia(7, 5),
    "sm80": nvidia(8, 0, 108),
    "sm90": nvidia(9, 0, 132),
    "gfx942": amd("gfx942:sramecc+:xnack-"),
}


def chip(name):
    from hotshoe_cuda._platform import CudaPlatform
    from hotshoe_rocm._platform import RocmPlatform

    return (CudaPlatform if name.startswith("sm") else RocmPlatform).describe(PROPERTIES[name])
