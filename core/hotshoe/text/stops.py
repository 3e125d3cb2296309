"""Stop strings. Text that may yet turn out to start one is held back, so a stream never has to unsay anything."""

from collections.abc import Sequence


class StopStrings:
    """Watches one sequence's text for its stop strings."""

    def __init__(self, stops: Sequence[str], *, include_match: bool) -> None:
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self._include_match = include_match
        self._held = ""
        self.matched: str | None = None

    def push(self, new: str, *, may_stop: bool = True) -> str:
        """Return the text that is now safe to show. After a match that is all there will be."""
        if not self._held and self._first_characters.isdisjoint(new):
            return new
        text = self._held + new
        found = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in self._stops)
        matches = [(start + len(stop), start, stop) for start, stop in found if start >= 0]
        if matches and may_stop:
            # The first to be completed wins, however the text was cut into tokens.
            end, start, self.matched = min(matches)
            self._held = ""
            return text[:end] if self._include_match else text[:start]
        safe = min(_start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Release the held text, once no more will come."""
        held = self._held
        self._held = ""
        return held


def _start_of_partial_match(text: str, stop: str) -> int:
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
