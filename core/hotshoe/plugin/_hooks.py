"""What a module in the `hotshoe` entry-point group can contribute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import pluggy

if TYPE_CHECKING:
    from hotshoe.plugin._platform import Task

API_VERSION = 1
"""The newest version of the plugin API. Plugins written for any version from 1 up to it are accepted."""

hookimpl = pluggy.HookimplMarker("hotshoe")
_hookspec = pluggy.HookspecMarker("hotshoe")


@dataclass(frozen=True)
class Availability:
    """Whether a device can be used. `detail` says what was found, or why not and what to install."""

    usable: bool
    detail: str


@dataclass(frozen=True, kw_only=True)
class PlatformSpec:
    """Announces a device without importing torch or the vendor's library."""

    name: str
    """What users put in `HOTSHOE_DEVICE`, in lower case."""
    api_version: int
    """The version that the plugin was written for, as a literal."""
    platform: str
    """`module:Class` of the `Platform`, imported only once the device is chosen."""
    probe: Callable[[], Availability]
    """Looks for the device. An engine calls it before importing torch, so it may set the vendor's environment."""
    priority: int = 0
    """The usable platform with the highest is the default. The host is 0; a negative one runs only by name."""
    tested_on: Literal["hardware", "simulation"] | None = None
    """Where this release of the plugin has passed the conformance suite. `hotshoe devices` shows it."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Announces a model file for one entry of `architectures` in config.json."""

    architecture: str
    model: str
    """`module:Class` of the `Model`, imported only when a checkpoint needs it."""
    tasks: tuple[Task, ...]
    """What checkpoints of this architecture can do. The first is the default."""
    config_type: str | None = None
    """The `model_type` as which transformers reads config.json, if it does not know the checkpoint's own."""
    fallback: bool = False
    """Whether it is also tried for every architecture that nothing implements. It must refuse what it cannot run."""


@dataclass(frozen=True, kw_only=True)
class WeightFormatSpec:
    """Announces a reader for checkpoints whose `quantization_config` has this `quant_method`."""

    method: str
    format: str
    """`module:Class` of the `WeightFormat`, imported only when a checkpoint needs it."""


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    """Announces a reader for models that are one file, or one split into parts named as `-00001-of-00003`."""

    name: str
    suffix: str
    """How the files' names end, with the dot and in lower case."""
    container: str
    """`module:Class` of the `Container`, imported only when a checkpoint needs it."""
    magic: bytes = b""
    """How the files begin, by which one with another name is known."""


class Hooks:
    @_hookspec
    def hotshoe_platforms(self) -> Sequence[PlatformSpec]:
        """Return the devices that this plugin drives."""
        raise NotImplementedError

    @_hookspec
    def hotshoe_models(self) -> Sequence[ModelSpec]:
        """Return the architectures that this plugin implements."""
        raise NotImplementedError

    @_hookspec
    def hotshoe_weight_formats(self) -> Sequence[WeightFormatSpec]:
        """Return the quantised formats that this plugin reads."""
        raise NotImplementedError

    @_hookspec
    def hotshoe_containers(self) -> Sequence[ContainerSpec]:
        """Return the file formats for whole checkpoints that this plugin reads."""
        raise NotImplementedError
