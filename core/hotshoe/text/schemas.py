"""JSON schemas: those that force a tool call, and rewritings of what libraries write into what llguidance takes."""

from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, Any]
_Object = dict[str, Any]

# The keywords under which other schemas stand. The rest, such as `const` and `default`, hold plain data.
_ONE_OR_LIST = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_DEFINITIONS = ("$defs", "definitions")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")

_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# These say what a value is for, and any value of its type will do.
_DESCRIPTIVE_FORMATS = ("path", "file-path", "directory-path", "password", "binary", "float", "double")
_UUID = "^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-[89ab][0-9a-f]{{3}}-[0-9a-f]{{12}}$"
_FORMAT_PATTERNS = {f"uuid{version}": _UUID.format(version=version) for version in range(1, 9)}


def _with_parts(schema: Schema, change: Callable[[str, Any], Any]) -> _Object:
    """Copy a schema, changing each that stands directly inside it. `change` is also told under which keyword."""
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: change(keyword, each) for name, each in value.items()}
        elif keyword in _ONE_OR_LIST and isinstance(value, list):
            copy[keyword] = [change(keyword, each) for each in value]
        elif keyword in _ONE_OR_LIST:
            copy[keyword] = change(keyword, value)
    return copy


def enforceable(schema: Any) -> Any:
    """Drop the keywords that rule nothing out, and restate some others. What fits the result fits the original."""
    if not isinstance(schema, dict):
        return schema
    schema = _with_parts(schema, lambda _, part: enforceable(part))
    if schema.get("uniqueItems") is False:
        del schema["uniqueItems"]
    if schema.get("propertyNames") in (True, {}, {"type": "string"}):
        del schema["propertyNames"]

    name = schema.get("format")
    if isinstance(name, str) and name not in _ENFORCED_FORMATS:
        if name in _FORMAT_PATTERNS:
            schema.setdefault("pattern", _FORMAT_PATTERNS[name])
        if name in _DESCRIPTIVE_FORMATS or "pattern" in schema:  # zod gives each of its own formats a pattern
            del schema["format"]

    # A tag with a default is not required, and only with their tags are the alternatives known to be distinct.
    match schema:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(alternatives)} if "anyOf" not in schema:
            schema["anyOf"] = [{"allOf": [each, {"required": [tag]}]} for each in alternatives]
            del schema["oneOf"], schema["discriminator"]
    return schema


def arguments_schema(parameters: Schema | None) -> _Object:
    """Describe a tool's arguments. An object that lists its keys gets no others, unless it says that it may."""
    schema = {"type": "object", **(parameters or {"properties": {}})}
    if schema.get("properties") == {} and not _is_combined(schema):
        schema = _without_other_keys(schema)
    # A definition may be one of the parts that together describe an object.
    closed: _Object = _closed(schema, is_part=False, shares_definitions=_combines_references(schema))
    return closed


def _closed(schema: Any, *, is_part: bool, shares_definitions: bool) -> Any:
    """`is_part` says that another schema may list more keys of the same object."""
    if not isinstance(schema, dict):
        return schema

    def close(keyword: str, inner: Any) -> Any:
        if keyword in _COMBINATIONS:
            inner_is_part = is_part or _joins_parts(schema)
        else:
            inner_is_part = shares_definitions and keyword in _DEFINITIONS
        return _closed(inner, is_part=inner_is_part, shares_definitions=shares_definitions)

    closed = _with_parts(schema, close)
    if schema.get("properties") and not is_part and not _is_combined(schema):
        return _without_other_keys(closed)
    return closed


def _is_combined(schema: Schema) -> bool:
    return any(keyword in schema for keyword in (*_COMBINATIONS, "$ref"))


def _joins_parts(schema: Schema) -> bool:
    """Say whether several schemas here describe one value."""
    parts = schema.get("allOf")
    count = len(parts) if isinstance(parts, list) else 0
    return count + sum(keyword in schema for keyword in ("properties", "anyOf", "oneOf", "$ref")) > 1


def _combines_references(schema: Any) -> bool:
    if isinstance(schema, list):
        return any(map(_combines_references, schema))
    return isinstance(schema, dict) and (_joins_parts(schema) or _combines_references(list(schema.values())))


def _without_other_keys(schema: _Object) -> _Object:
    properties = schema["properties"]
    required = schema.get("required", [])
    if "additionalProperties" in schema or not isinstance(properties, dict) or not isinstance(required, list):
        return schema
    unlisted: _Object = {key: {} for key in required if isinstance(key, str) and key not in properties}
    return {**schema, "properties": properties | unlisted, "additionalProperties": False}


def calls_schema(tools: Mapping[str, Schema | None], *, several: bool) -> _Object:
    """Describe a list of at least one call, in the format `FORCED_LIST`."""
    definitions = {
        f"tool{index}": _moved(arguments_schema(parameters), f"#/$defs/tool{index}")
        for index, parameters in enumerate(tools.values())
    }
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": name}, "arguments": {"$ref": f"#/$defs/{key}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for name, key in zip(tools, definitions, strict=True)
    ]
    most = {} if several else {"maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most, "$defs": definitions}


def _moved(schema: Any, root: str) -> Any:
    """Keep a schema's references to its own parts true once it is a part of another."""
    if isinstance(schema, list):
        return [_moved(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items() if not (key == "$id" and isinstance(value, str))}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = root + target[1:]
    return moved


def argument_types(parameters: Schema | None, key: str) -> set[str]:
    """Return the JSON types that a tool's schema names for one argument."""
    types: set[str] = set()
    followed: set[str] = set()
    unread = [_at(parameters, ["properties", key])]
    while unread:
        schema = unread.pop()
        if not isinstance(schema, dict):
            continue
        types.update(each for each in _listed(schema.get("type")) if isinstance(each, str))
        if any(isinstance(each, str) for each in (*_listed(schema.get("enum")), schema.get("const"))):
            types.add("string")
        for keyword in _COMBINATIONS:
            unread += _listed(schema.get(keyword))
        target = schema.get("$ref")
        if isinstance(target, str) and target not in followed:
            followed.add(target)
            unread.append(_at(parameters, target.split("/")[1:]))
    return types


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _at(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value
