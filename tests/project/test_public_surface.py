"""Programs and plugins written against a release must keep working, so the public surface is pinned.

To add to it, run `python -m tests.project.test_public_surface`. That only adds lines, and lists any break.
"""

import abc
import sys
import tempfile
from pathlib import Path
from typing import Literal, NamedTuple

import pytest

from tests.project.http_surface import describe_metrics, describe_requests, http_surface, reply_fields
from tests.project.python_surface import describe, python_surface

PINNED = Path(__file__).with_name("public_surface.txt")
HTTP_METHODS = ("GET ", "POST ", "PUT ", "PATCH ", "DELETE ")


def require_as_pinned(lines, *, http):
    pinned = {line for line in PINNED.read_text().splitlines() if line.startswith(HTTP_METHODS) == http}
    present = set(lines)
    assert not sorted(pinned - present), "these no longer hold, which breaks programs that rely on them"
    assert not sorted(present - pinned), "these become public for good; pin them if that is meant"


def test_the_python_names_and_flags_are_as_pinned():
    require_as_pinned(python_surface(), http=False)


def test_the_routes_replies_and_metrics_are_as_pinned(tmp_path):
    require_as_pinned(http_surface(tmp_path), http=True)


def run(x, kind: Literal["a", "b"] = "a"): ...
def with_an_option(x, kind: Literal["a", "b"] = "a", y=0): ...
def with_a_value(x, kind: 'Literal["a", "b", "c"]' = "a"): ...
def without_a_value(x, kind: Literal["a"] = "a"): ...
def without_an_option(x): ...
def with_the_option_required(x, kind: Literal["a", "b"]): ...
def with_a_required_argument(x, kind: Literal["a", "b"] = "a", *, y): ...


def part(**members):
    def set_up(self):
        self.size = 1

    return abc.ABCMeta("Part", (), {"__init__": set_up, **members})


def request(*fields, required=()):
    schema = {"properties": {name: {} for name in fields}, "required": required}
    operation = {"requestBody": {"content": {"application/json": {"schema": schema}}}}
    return describe_requests({"paths": {"/a": {"post": operation}}, "components": {"schemas": {}}})


def abstract():
    @abc.abstractmethod
    def method(self): ...

    return method


def do_nothing(self): ...


class Pair(NamedTuple):
    x: int


class LongerPair(NamedTuple):
    x: int
    y: int = 0


CHANGES = {
    "an optional argument": (describe("f", run), describe("f", with_an_option), True),
    "a Literal value": (describe("f", run), describe("f", with_a_value), True),
    "a method with a default": (describe("C", part()), describe("C", part(new=do_nothing)), True),
    "an optional request field": (request("a"), request("a", "b"), True),
    "a reply field": (reply_fields("", {"a": [{"b": 1}]}), reply_fields("", {"a": [{"b": 1, "c": 2}]}), True),
    "a metric": (describe_metrics("a 1\n"), describe_metrics("a 1\nb 1\n"), True),
    "a lost Literal value": (describe("f", run), describe("f", without_a_value), False),
    "a lost argument": (describe("f", run), describe("f", without_an_option), False),
    "a lost default": (describe("f", run), describe("f", with_the_option_required), False),
    "a required argument": (describe("f", run), describe("f", with_a_required_argument), False),
    "an abstract method": (describe("C", part()), describe("C", part(new=abstract())), False),
    "a lost attribute": (describe("C", part()), describe("C", part(__init__=do_nothing)), False),
    "a longer tuple": (describe("T", Pair), describe("T", LongerPair), False),
    "a required request field": (request("a"), request("a", required=["a"]), False),
    "a lost reply field": (reply_fields("", {"a": [{"b": 1}]}), reply_fields("", {"a": [{}]}), False),
    "a lost label": (describe_metrics('a{b="c"} 1\n'), describe_metrics("a 1\n"), False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_compatible_change_only_adds_lines_and_a_break_loses_one(change):
    before, after, is_compatible = CHANGES[change]
    before, after = set(before), set(after)
    assert before != after
    assert (before < after) == is_compatible


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        present = {*python_surface(), *http_surface(Path(folder))}
    pinned = set(PINNED.read_text().splitlines())
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned | present)))
    if broken := sorted(pinned - present):
        sys.exit("\n".join(["These lines no longer hold:", *broken]))
