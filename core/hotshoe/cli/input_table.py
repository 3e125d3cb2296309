"""Reads an `--input` file that is a table, as spreadsheets save them."""

import csv
import logging
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hotshoe._types.errors import HotshoeError

_logger = logging.getLogger("hotshoe")

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 8
_LONGEST_CELL = 2**31 - 1


class Row(NamedTuple):
    """The cells of one prompt that are not empty, by their columns' names in lower case."""

    where: str
    cells: dict[str, str]


def read_table(name: str, lines: Sequence[str], prompt_columns: Collection[str], *, is_named_table: bool) -> list[Row]:
    """Return the rows, or none if the lines are prompts as they stand.

    Unless the file's name says that it is a table, only a first line such as `id,prompt` does.
    """
    csv.field_size_limit(_LONGEST_CELL)
    filled = [index for index, line in enumerate(lines) if line.strip()]
    for index in filled[: _MOST_TITLE_ROWS if is_named_table else 1]:
        is_first = index == filled[0]
        for delimiter in _DELIMITERS:
            columns = _column_names(next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True)))
            if not any(column in prompt_columns for column in columns):
                continue
            if (is_named_table and is_first) or _splits_like_a_table(lines[index], delimiter):
                if not is_first:
                    _logger.warning("%s has its header on line %d, so the lines above it are not used", name, index + 1)
                return _rows(name, lines, index, delimiter, columns)
    if not is_named_table:
        return []
    for delimiter in _DELIMITERS:
        if _has_columns(name, lines, delimiter):
            raise HotshoeError(
                f"{name} has several columns, and no header names one of them {' or '.join(prompt_columns)}; "
                "name the prompts' column so, or rename the file to .txt if each whole line is a prompt"
            )
    return _single_column(name, lines, next(iter(prompt_columns)))


def _column_names(cells: Sequence[str]) -> list[str]:
    return [re.sub(r"[ -]", "_", cell.strip().lower()) for cell in cells]


def _splits_like_a_table(line: str, delimiter: str) -> bool:
    """Prose puts a space after a comma, and a spreadsheet does not."""
    return delimiter in line and not re.search(rf"{re.escape(delimiter)} ", line)


def _rows(name: str, lines: Sequence[str], header: int, delimiter: str, columns: Sequence[str]) -> list[Row]:
    if repeated := [column for column in columns if column and columns.count(column) > 1]:
        raise HotshoeError(f"{name}, line {header + 1}: two columns are named {repeated[0]!r}")
    rows = []
    is_spaced = f"{delimiter} " in lines[header]
    for where, cells in _split(name, lines, header + 1, delimiter, is_spaced=is_spaced):
        if any(cell.strip() for cell in cells[len(columns) :]):
            reason = f"it has {len(cells)} cells and the header has {len(columns)}"
            raise HotshoeError(f"{where}: {reason}; put a cell that holds {delimiter!r} in double quotes")
        if _column_names(cells) != columns:  # joined files repeat their header
            rows.append(Row(where, {key: cell for key, cell in zip(columns, cells, strict=False) if cell.strip()}))
    if not rows:
        raise HotshoeError(f"{name} holds no prompts")
    return rows


def _has_columns(name: str, lines: Sequence[str], delimiter: str) -> bool:
    """Say whether most rows have the same number of cells, and more than one."""
    try:
        rows = [cells for _, cells in _split(name, lines, 0, delimiter)]
    except HotshoeError:
        return False
    width = len(rows[-1]) if rows else 0
    full = [cells for cells in rows if len(cells) == width]
    if width < 2 or 2 * len(full) <= len(rows):
        return False
    has_names_on_top = len(rows) > 2 and full == rows and all(cell.strip().isidentifier() for cell in rows[0])
    return has_names_on_top or not any(cell.startswith(" ") for cell in full[0][1:])


def _single_column(name: str, lines: Sequence[str], column: str) -> list[Row]:
    try:
        rows = _split(name, lines, 0, ",")
    except HotshoeError:
        return []
    if any(len(cells) > 1 for _, cells in rows):
        return []
    return [Row(where, {column: cell}) for where, (cell,) in rows]


def _split(
    name: str, lines: Sequence[str], first: int, delimiter: str, *, is_spaced: bool = False
) -> list[tuple[str, list[str]]]:
    """Return where each row that is not blank starts, and its cells."""
    ended = (f"{line}\n" for line in lines[first:])
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    rows = []
    where = f"{name}, line {first + 1}"
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                rows.append((where, cells))
            where = f"{name}, line {first + reader.line_num + 1}"
    except csv.Error as error:
        raise HotshoeError(f"{where}: a cell's double quotes do not pair up ({error})") from None
    return rows
