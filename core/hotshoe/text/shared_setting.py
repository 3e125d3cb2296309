"""Lets threads use an object side by side for as long as they want the same setting of it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class SharedSetting:
    """A lock that any number of threads can hold, as long as they want the same setting."""

    def __init__(self) -> None:
        self._value: object = object()
        self._users = 0
        self._left = threading.Condition()
        # Held while a change waits for the users to leave, so that newcomers cannot keep it waiting for ever.
        self._entrance = threading.Lock()

    @contextmanager
    def at(self, value: object, apply: Callable[[], object]) -> Iterator[None]:
        """Hold the setting at `value`.

        If the setting is another, `apply` is called first, while nobody uses the object.
        """
        with self._entrance, self._left:
            if value != self._value:
                self._left.wait_for(lambda: not self._users)
                self._value = object()  # unknown, should `apply` fail
                apply()
                self._value = value
            self._users += 1
        try:
            yield
        finally:
            with self._left:
                self._users -= 1
                self._left.notify()
