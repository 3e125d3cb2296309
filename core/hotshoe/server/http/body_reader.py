"""Parses a request's body into its schema, or into an error that names the field."""

import itertools
import logging
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from pydantic import ValidationError

from hotshoe._types.errors import InvalidRequestError
from hotshoe._util.validation import did_you_mean, refuse_options
from hotshoe.server import limits
from hotshoe.server.http.json_parser import UNKNOWN_FIELDS_KEPT, parse, parse_apart
from hotshoe.server.routes.schemas import Body, BodyT, Object
from hotshoe.server.serving.costs import count_bytes

_logger = logging.getLogger("hotshoe")


class BodyReader:
    """Reads request bodies, and logs each unknown field once."""

    def __init__(self) -> None:
        self._unknown_fields: set[str] = set()

    def validate(self, document: Object, shape: type[BodyT]) -> BodyT:
        lacking = {name: document[name] for name in shape.lacking if name in document}
        refuse_options(lacking, (), shape.lacking, InvalidRequestError)
        try:
            body = shape.model_validate(document)
        except ValidationError as error:
            raise _name_the_field(error, document) from None
        # Clients send fields that are meant for other servers, so these cannot be refused.
        unknown = (name for name in document if name not in shape.model_fields and name not in lacking)
        for name in itertools.islice(unknown, UNKNOWN_FIELDS_KEPT):
            if len(self._unknown_fields) >= UNKNOWN_FIELDS_KEPT:
                break
            if (shown := name[:64]) not in self._unknown_fields:
                self._unknown_fields.add(shown)
                _logger.warning("dropping the unknown field %a%s", shown, did_you_mean(shown, shape.model_fields))
        return body


def parse_body(raw: bytes | bytearray, shapes: Iterable[type[Body]]) -> Object:
    """The fields that none of `shapes` knows may be left out."""
    containers = count_bytes(raw, b"[{")
    if containers > limits.CONTAINERS:
        raise InvalidRequestError(f"the body has more than {limits.CONTAINERS} opening brackets")
    try:
        if len(raw) > limits.SMALL_BODY_BYTES and containers + count_bytes(raw, b",") > limits.VALUES_INLINE:
            document = parse_apart(raw, {name for shape in shapes for name in (*shape.model_fields, *shape.lacking)})
        else:
            document = parse(raw)
    except ValueError as error:
        fault = "is nested too deeply" if "recursion limit" in str(error) else "is not valid JSON"
        raise InvalidRequestError(f"the body {fault}: {error}") from None
    if not isinstance(document, dict):
        raise InvalidRequestError(f"the body must be a JSON object, not {reprlib.repr(document)}")
    return document


class _Problem(NamedTuple):
    """One of pydantic's complaints."""

    path: list[int | str]
    has_right_type: bool
    message: str


def _name_the_field(error: ValidationError, document: Object) -> InvalidRequestError:
    """Return an error about the first bad field.

    A union fails once for each of its forms. The forms that got furthest into the value say the most.
    """
    details = error.errors(include_url=False, include_context=False, include_input=False)
    param = details[0]["loc"][0]
    problems = []
    for each in details:
        if each["loc"][0] == param:
            path = _path(document, each["loc"], missing=each["type"] == "missing")
            problems.append(_Problem(path, not each["type"].endswith("_type"), each["msg"]))

    best = max(problems, key=lambda each: (each.has_right_type, len(each.path)))
    messages = [
        each.message for each in problems if each.path == best.path and each.has_right_type == best.has_right_type
    ]
    reason = " or ".join(dict.fromkeys(messages))
    reason = reason.replace(" or Input should be", " or").replace(" after validation", "")
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in best.path)
    return InvalidRequestError(f"{where.removeprefix('.')}: {reason}", str(param))


def _path(value: Any, location: tuple[int | str, ...], *, missing: bool) -> list[int | str]:
    """Keep the steps that lead into the document, dropping pydantic's labels for a union's forms."""
    path = []
    for step in location:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    return [*path, location[-1]] if missing else path
