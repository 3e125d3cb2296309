"""Runs a command's items together, and writes each result as soon as all before it are written."""

import json
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from hotshoe._api.request_factory import RequestFactory
from hotshoe._types.errors import InvalidRequestError
from hotshoe._util.progress import progress_bar
from hotshoe.cli.input_file import Item
from hotshoe.engine.loop import Request

MadeT = TypeVar("MadeT")
RequestT = TypeVar("RequestT", bound=Request)


def checked(items: Sequence[Item], make: Callable[[Item], MadeT]) -> list[MadeT]:
    """Make every request before any runs, naming a bad one by its line."""
    requests = []
    for item in items:
        try:
            requests.append(make(item))
        except InvalidRequestError as error:
            raise item.error(error.reason) from None
    return requests


def run_in_order(
    factory: RequestFactory, items: Sequence[Item], requests: Sequence[RequestT], write: Callable[[int, RequestT], None]
) -> None:
    """Run the requests and write each, failed or not. The first failure is raised once all the others are done."""
    written = 0
    with (
        # On a terminal the results themselves show the progress, and a bar would garble them.
        progress_bar("Running", len(requests), enabled=len(requests) > 1 and not sys.stdout.isatty()) as advance,
        closing(factory.runtime.engine.run(requests)) as steps,
    ):
        for changed in steps:
            advance(sum(request.finished for request in changed))
            while written < len(requests) and requests[written].finished:
                write(written, requests[written])
                written += 1
            sys.stdout.flush()
    failures = [(item, request.error) for item, request in zip(items, requests, strict=True) if request.error]
    if failures:
        item, reason = failures[0]
        others = f" ({len(failures) - 1} more failed)" if len(failures) > 1 else ""
        raise item.error(f"{reason}{others}")


def write_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False))
