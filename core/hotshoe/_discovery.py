"""Finds plugins and chooses a device. Nothing here imports torch before the chosen platform's probe has run."""

import logging
import os
import pkgutil
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any, TypeVar

import pluggy

from hotshoe._types.errors import ConfigurationError, DeviceError, HotshoeError, one_line
from hotshoe._util.validation import did_you_mean
from hotshoe._util.vendor_packages import PACKAGES, torchs_accelerator, unclaimed_accelerator
from hotshoe.plugin import (
    API_VERSION,
    Availability,
    ContainerSpec,
    ModelSpec,
    Platform,
    PlatformConfig,
    PlatformSpec,
    WeightFormatSpec,
)
from hotshoe.plugin._hooks import Hooks

DEVICE_VARIABLE = "HOTSHOE_DEVICE"

_logger = logging.getLogger("hotshoe")
_OLDEST_API_VERSION = 1
# The platform for whatever torch reports. Its probe imports torch, so it runs only for a name that no other has.
_ANY_ACCELERATOR = "accelerator"
_DEVICE_PATTERN = re.compile(r"([a-z][a-z0-9_-]*)(?:\s*:\s*([0-9]{1,6}))?")
# Vendor libraries are known to call exit() when they miss their driver.
_PLUGIN_FAULTS = (Exception, SystemExit)

SpecT = TypeVar("SpecT")


@dataclass(frozen=True)
class Device:
    """A platform on offer, or a plugin that broke before it could say what it offers."""

    name: str
    package: str
    availability: Availability
    spec: PlatformSpec | None = None


@dataclass(frozen=True)
class Choice:
    spec: PlatformSpec
    index: int | None


class Plugins:
    """Everything in the `hotshoe` entry-point group. A plugin that fails is reported and contributes nothing."""

    def __init__(self) -> None:
        self.models: dict[str, ModelSpec] = {}
        self.formats: dict[str, WeightFormatSpec] = {}
        self.containers: dict[str, ContainerSpec] = {}
        self.broken: list[Device] = []
        self._platforms: list[tuple[PlatformSpec, str]] = []
        # Ours first, so that another package's model for the same architecture takes its place.
        found = sorted(metadata.entry_points(group="hotshoe"), key=lambda e: (_package(e) != "hotshoe", e.name))
        for entry_point in found:
            try:
                self._load(entry_point)
            except _PLUGIN_FAULTS as error:
                package = _package(entry_point)
                reason = f"failed to load: {one_line(error)}"
                _logger.warning("the plugin %r from %s %s", entry_point.name, package, reason)
                self.broken.append(Device(entry_point.name, package, Availability(False, reason)))

    def _load(self, entry_point: metadata.EntryPoint) -> None:
        # A manager for each plugin, because pluggy's calls stop at the first implementation that raises.
        manager = pluggy.PluginManager("hotshoe")
        manager.add_hookspecs(Hooks)
        manager.register(entry_point.load(), entry_point.name)
        manager.check_pending()
        platforms = _specs(manager.hook.hotshoe_platforms(), PlatformSpec)
        models = _specs(manager.hook.hotshoe_models(), ModelSpec)
        formats = _specs(manager.hook.hotshoe_weight_formats(), WeightFormatSpec)
        containers = _specs(manager.hook.hotshoe_containers(), ContainerSpec)
        if not any(manager.get_hookcallers(plugin) for plugin in manager.get_plugins()):
            raise ValueError(f"{entry_point.value} has no function marked with hotshoe.plugin.hookimpl")
        self._platforms += [(spec, _package(entry_point)) for spec in platforms]
        self.models.update({spec.architecture: spec for spec in models})
        self.formats.update({spec.method: spec for spec in formats})
        self.containers.update({spec.name: spec for spec in containers})

    def devices(self, name: str | None = None) -> list[Device]:
        """Probe every platform, or those of one name. The most preferred come first."""
        offered = sorted(self._platforms, key=lambda entry: (-entry[0].priority, entry[0].name))
        if name is None:
            offered = [(spec, package) for spec, package in offered if spec.name != _ANY_ACCELERATOR]
        probed = [
            Device(spec.name, package, _probe(spec), spec) for spec, package in offered if name in (None, spec.name)
        ]
        return probed + [device for device in self.broken if name in (None, device.name)]

    def choose(self, requested: str | None, probed: list[Device] | None = None) -> Choice:
        """Pick `requested`, else the environment's device, else the best usable one. `probed` saves probing again."""
        wanted = (requested or "").strip()
        origin = "the device"
        if not wanted:
            wanted = os.environ.get(DEVICE_VARIABLE, "").strip()
            origin = f"{DEVICE_VARIABLE}'s device"
        if wanted.lower() in ("", "auto"):
            return Choice(_best(probed or self.devices()), None)
        match = _DEVICE_PATTERN.fullmatch(wanted.lower())
        if not match:
            raise DeviceError(f"{origin} {wanted!r} is not of the form NAME or NAME:INDEX")

        name = match[1]
        candidates = [device for device in probed or self.devices(name) if device.name == name]
        if not candidates and name not in PACKAGES:
            candidates = self._as_any_accelerator(name)
        usable = [device for device in candidates if device.availability.usable]
        if len(usable) > 1:
            packages = " and ".join(device.package for device in usable)
            raise DeviceError(f"{packages} both claim the device {name!r}; uninstall one of them")
        if not usable or usable[0].spec is None:
            raise DeviceError(f"{origin} {name!r} is not available: {self._why_not(name, candidates)}")
        return Choice(usable[0].spec, None if match[2] is None else int(match[2]))

    def _as_any_accelerator(self, name: str) -> list[Device]:
        if name not in (_ANY_ACCELERATOR, torchs_accelerator()):
            return []
        devices = self.devices(_ANY_ACCELERATOR)
        return [replace(each, name=name, spec=each.spec and replace(each.spec, name=name)) for each in devices]

    def _why_not(self, name: str, candidates: list[Device]) -> str:
        if candidates:
            return "; ".join(f"{device.availability.detail} ({device.package})" for device in candidates)
        names = sorted({spec.name for spec, _ in self._platforms} - {_ANY_ACCELERATOR})
        broken = "".join(f"; {device.package} {device.availability.detail}" for device in self.broken)
        if name in PACKAGES:
            return f"its plugin is not installed (pip install {PACKAGES[name]}){broken}"
        installed = f"installed: {', '.join(names)}; torch's own accelerator: {torchs_accelerator() or 'none'}"
        return f"no plugin provides it{did_you_mean(name, [*names, *PACKAGES])}; {installed}{broken}"

    def open(
        self,
        requested: str | None,
        options: Mapping[str, Any],
        *,
        ranks: int = 1,
        host_ranks: int = 1,
        host_share: int | None = None,
        under_test: bool = False,
    ) -> tuple[str, Platform]:
        """Choose a device and construct its platform."""
        choice = self.choose(requested)
        name = choice.spec.name
        try:
            platform_class: type[Platform] = pkgutil.resolve_name(choice.spec.platform)
            if unknown := [key for key in options if key not in platform_class.option_names]:
                known = ", ".join(platform_class.option_names) or "none"
                raise ConfigurationError(f"the device {name!r} has no option {unknown[0]!r}; its options: {known}")
            platform = platform_class(
                PlatformConfig(
                    index=choice.index,
                    options=options,
                    ranks=ranks,
                    host_ranks=host_ranks,
                    host_share=host_share,
                    under_test=under_test,
                )
            )
        except HotshoeError:
            raise
        except _PLUGIN_FAULTS as error:
            raise DeviceError(f"the device {name!r} failed to start: {one_line(error)}") from error
        if not (requested or os.environ.get(DEVICE_VARIABLE)):
            self.warn_of_unclaimed_accelerator()
        return name, platform

    def warn_of_unclaimed_accelerator(self) -> None:
        name = unclaimed_accelerator({spec.name for spec, _ in self._platforms})
        if name:
            _logger.warning("torch sees a %s device, but no plugin drives it: pip install %s", name, PACKAGES[name])


def _best(devices: Iterable[Device]) -> PlatformSpec:
    usable = [(each.spec, each) for each in devices if each.spec and each.availability.usable]
    usable = [(spec, device) for spec, device in usable if spec.priority >= 0]
    if not usable:
        raise DeviceError("no device is usable; `hotshoe devices` says why")
    best, first = usable[0]
    for spec, device in usable[1:]:
        if spec.name == best.name:
            raise DeviceError(
                f"{first.package} and {device.package} both claim the device {best.name!r}; uninstall one"
            )
        if spec.priority == best.priority:
            _logger.warning("%r and %r are both usable; set %s to choose", best.name, spec.name, DEVICE_VARIABLE)
    return best


def _probe(spec: PlatformSpec) -> Availability:
    if spec.api_version not in range(_OLDEST_API_VERSION, API_VERSION + 1):
        reason = f"was written for plugin API version {spec.api_version}, and this Hotshoe has version {API_VERSION}"
        reason += f" (it accepts {_OLDEST_API_VERSION} to {API_VERSION})"
    else:
        try:
            availability = spec.probe()
            return Availability(bool(availability.usable), str(availability.detail))
        except _PLUGIN_FAULTS as error:
            reason = f"failed while looking for its device: {one_line(error)}"
    _logger.warning("the plugin for %r %s", spec.name, reason)
    return Availability(False, f"its plugin {reason}")


def _specs(results: Iterable[Iterable[object]], kind: type[SpecT]) -> list[SpecT]:
    specs = []
    for spec in (spec for result in results for spec in result):
        if not isinstance(spec, kind):
            raise TypeError(f"a hook returned {spec!r} where a {kind.__name__} belongs")
        specs.append(spec)
    return specs


def _package(entry_point: metadata.EntryPoint) -> str:
    return entry_point.dist.name if entry_point.dist else entry_point.module
