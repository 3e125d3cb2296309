"""`hotshoe devices`: lists the device plugins."""

import json
from typing import Annotated, Any

import typer

from hotshoe._discovery import Plugins
from hotshoe._types.errors import DeviceError
from hotshoe.cli import options

_TESTED = {"hardware": "on real hardware", "simulation": "only in simulation", None: "not stated"}


def devices(
    device: Annotated[str | None, typer.Option(help="Say whether this one could be chosen.")] = None,
    as_json: options.AsJson = False,
) -> None:
    """List every device plugin, whether it is usable, why not, and which would be chosen."""
    plugins = Plugins()
    found = plugins.devices()
    chosen = failure = None
    try:
        chosen = plugins.choose(device, found).spec
    except DeviceError as error:
        failure = error
    rows = [
        {
            "name": each.name,
            "package": each.package,
            "usable": each.availability.usable,
            "chosen": chosen is not None and each.spec is chosen,
            "priority": each.spec.priority if each.spec else None,
            "tested_on": each.spec.tested_on if each.spec else None,
            "detail": each.availability.detail,
        }
        for each in found
    ]
    if as_json:
        report = {"chosen": chosen.name if chosen else None, "error": str(failure) if failure else None}
        print(json.dumps({**report, "devices": rows}, indent=2))
    else:
        _print_table(rows)
    if failure:
        raise failure


def _print_table(rows: list[dict[str, Any]]) -> None:
    table = [("DEVICE", "STATUS", "PACKAGE", "TESTED", "DETAIL")]
    for row in rows:
        table.append((row["name"], _status(row), row["package"], _TESTED[row["tested_on"]], row["detail"]))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        cells = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        print("  ".join(cells).rstrip())


def _status(row: dict[str, Any]) -> str:
    if row["chosen"]:
        return "chosen"
    return "usable" if row["usable"] else "unusable"
