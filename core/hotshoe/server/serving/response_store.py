"""Keeps recent responses in memory, for `previous_response_id`."""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

from pydantic_core import to_json

from hotshoe.server import limits
from hotshoe.server.serving.calls import Object


class StoredResponse(NamedTuple):
    """A response, and all the input that led to it, that of earlier responses included."""

    response: Object
    input_items: list[Object]


class ResponseStore:
    """Holds responses as JSON, whose size is known, and drops the least recently used. Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, stored: StoredResponse) -> None:
        entry = to_json(stored)
        if len(entry) > limits.STORED_RESPONSE_BYTES:
            return
        with self._lock:
            self._entries[stored.response["id"]] = entry
            self._bytes += len(entry)
            while self._bytes > limits.STORED_RESPONSE_BYTES:
                _, oldest = self._entries.popitem(last=False)
                self._bytes -= len(oldest)

    def get(self, response_id: str) -> StoredResponse | None:
        with self._lock:
            entry = self._entries.get(response_id)
            if entry is None:
                return None
            self._entries.move_to_end(response_id)
        return StoredResponse(*json.loads(entry))  # it may be nested more deeply than a body may

    def json_of(self, response_id: str | None) -> bytes:
        """Return an entry as it is held, or nothing."""
        return self._entries.get(response_id or "", b"")

    def delete(self, response_id: str) -> bool:
        """Return whether it was there."""
        with self._lock:
            entry = self._entries.pop(response_id, b"")
            self._bytes -= len(entry)
        return bool(entry)
