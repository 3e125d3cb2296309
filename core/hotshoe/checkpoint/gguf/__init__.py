"""GGUF, llama.cpp's file format. It registers through the same hook as anyone else's container."""

from hotshoe.plugin import ContainerSpec, hookimpl


@hookimpl
def hotshoe_containers() -> list[ContainerSpec]:
    return [ContainerSpec(name="gguf", suffix=".gguf", magic=b"GGUF", container=f"{__name__}.container:Gguf")]
