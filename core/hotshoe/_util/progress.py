"""Progress bars. They go to stderr, and only when a person is there to see them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

ItemT = TypeVar("ItemT")


@contextmanager
def progress_bar(description: str, total: int, *, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar. The bar is erased at the end."""
    if enabled:
        from rich import console, progress

        stderr = console.Console(stderr=True)
        if stderr.is_terminal or stderr.is_jupyter:
            columns = (*progress.Progress.get_default_columns(), progress.TimeElapsedColumn())
            with progress.Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as bar:
                task = bar.add_task(description, total=total)
                yield lambda amount: bar.advance(task, amount)
            return
    yield lambda amount: None


def with_progress(description: str, items: Collection[ItemT], *, enabled: bool) -> Iterator[ItemT]:
    with progress_bar(description, len(items), enabled=enabled) as advance:
        for item in items:
            yield item
            advance(1)
