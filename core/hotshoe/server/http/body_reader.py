"""Parses a request's body into its schema, or into an error that names the field."""

import itertools
import logging
import reprlib
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import from_json

from hotshoe._types.errors import InvalidRequestError
from hotshoe._util.validation import did_you_mean, refuse_options
from hotshoe.server import limits
from hotshoe.server.routes.schemas import BodyT, Object

_logger = logging.getLogger("hotshoe")
_MOST_UNKNOWN_FIELDS_LOGGED = 64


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
        for name in itertools.islice(unknown, _MOST_UNKNOWN_FIELDS_LOGGED):
            if len(self._unknown_fields) >= _MOST_UNKNOWN_FIELDS_LOGGED:
                break
            if (shown := name[:64]) not in self._unknown_fields:
                self._unknown_fields.add(shown)
                _logger.warning("dropping the unknown field %a%s", shown, did_you_mean(shown, shape.model_fields))
        return body


def parse_body(raw: bytes | bytearray) -> Object:
    if raw.count(b"[") + raw.count(b"{") > limits.CONTAINERS:
        raise InvalidRequestError(f"the body has more than {limits.CONTAINERS} opening brackets")
    if raw.count(b":") > limits.KEYS and _count_keys(raw) > limits.KEYS:
        raise InvalidRequestError(f"the body has more than {limits.KEYS} keys")
    try:
        document = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        fault = "is nested too deeply" if "recursion limit" in str(error) else "is not valid JSON"
        raise InvalidRequestError(f"the body {fault}: {error}") from None
    if not isinstance(document, dict):
        raise InvalidRequestError(f"the body must be a JSON object, not {reprlib.repr(document)}")
    return document


def _count_keys(raw: bytes | bytearray) -> int:
    """Count the colons that follow a quote which is not escaped, and so not those in text."""
    unescaped = raw.replace(b"\\\\", b"_").replace(b'\\"', b"_")
    return unescaped.translate(None, b" \t\r\n").count(b'":')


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
