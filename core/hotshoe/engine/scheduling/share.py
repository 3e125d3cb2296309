"""What the requests of one call have in common when the engine divides its time."""

from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Share:
    """One call's claim on an engine. Requests with the same share run in order, and different shares take turns."""

    priority: int = 0
    """Lower goes first."""
    weight: float = 1.0
    """What one of its samples adds to a step, counted in plain decodes."""


COMMON_SHARE = Share()
"""That of requests which were given none, as when a single caller drives the engine."""
