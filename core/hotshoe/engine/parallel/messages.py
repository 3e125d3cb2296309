"""What passes between the engine and its ranks, pickled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

LOOPBACK = "127.0.0.1"


class Command(NamedTuple):
    """A call of a method of `Rank`."""

    number: int | None
    """None if no reply is wanted."""
    method: str
    arguments: tuple[Any, ...]


class Reply(NamedTuple):
    """A rank's answer to the command with the same number."""

    number: int | None
    value: Any
    error: Exception | None = None


class Logged(NamedTuple):
    """A log record that a rank forwards to the engine."""

    logger: str
    level: int
    text: str


class Placement(NamedTuple):
    """Where one rank runs."""

    device: str
    host: str
    """The address at which the other ranks reach it."""
    node: str = ""
    """The same for all ranks on one host, of whichever replica."""
    host_share: int | None = None
    """As in `PlatformConfig`."""


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """All that ranks need in order to open their devices and find each other."""

    placements: tuple[Placement, ...]
    options: Mapping[str, Any]
    store: str | int
    """The path of a file that all of them see, or a port on the first one's host."""
    log_level: int
    other_replicas: tuple[str, ...] = ()
    """The node of each of their ranks."""
