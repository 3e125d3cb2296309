"""Reads an `--input` file that is a table, as spreadsheets save them."""

import csv
import logging
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from hotshoe._types.errors import HotshoeError

_logger = logging.getLogger("hotshoe")

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 8
_LONGEST_CELL = 2**31 - 1
_NAME = re.compile(r"([^\W\d][\w.-]*( [\w.-]+){0,2})?")
_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*)([.,]\d+)?")
_USUAL_NAMES = frozenset(
    ("id", "index", "name", "title", "label", "category", "question", "answer", "query", "instruction", "content")
)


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
            cells = next(csv.reader([lines[index]], delimiter=delimiter, skipinitialspace=True))
            columns = _column_names(cells)
            if not any(column in prompt_columns for column in columns):
                continue
            has_names = all(_NAME.fullmatch(cell.strip()) for cell in cells)
            signs = (is_named_table and is_first, has_names, _splits_like_a_table(lines[index], delimiter))
            if sum(signs) >= 2:  # any one of them may be chance
                if not is_first:
                    _logger.warning("%s has its header on line %d, so the lines above it are not used", name, index + 1)
                return _rows(name, lines, index, delimiter, columns)
    if not is_named_table:
        return []
    advice = f"name the prompts' column {' or '.join(prompt_columns)}, or rename the file to .txt"
    for delimiter in _DELIMITERS:
        rows = _full_rows(name, lines, delimiter)
        if rows and _names_columns(rows[0], rows[1:]):
            raise HotshoeError(f"{name} has a header, but no column of prompts; {advice} if each line is a prompt")
        if rows and not any(cell.startswith(" ") for cell in rows[0][1:]):
            _logger.warning(
                "%s splits into columns but has no header, so each whole line is a prompt; %s", name, advice
            )
            return []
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


def _full_rows(name: str, lines: Sequence[str], delimiter: str) -> list[list[str]]:
    """Return the rows that have the same number of cells, if that is more than one and most rows do."""
    try:
        rows = [cells for _, cells in _split(name, lines, 0, delimiter)]
    except HotshoeError:
        return []
    width = len(rows[-1]) if rows else 0
    full = [cells for cells in rows if len(cells) == width]
    return full if width > 1 and 2 * len(full) > len(rows) else []


def _names_columns(top: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Say whether a row is a header: names, which are usual ones or are unlike the cells below them."""
    names = [cell.strip() for cell in top]
    if not below or not all(map(_NAME.fullmatch, names)):
        return False
    if _USUAL_NAMES.intersection(_column_names(names)):
        return True
    columns = list(zip(*below, strict=True))
    if any(all(_NUMBER.fullmatch(cell.strip()) for cell in column) for column in columns):
        return True
    if any(cell.startswith(" ") for cell in top):  # as in prose
        return False
    styles = (str.islower, str.istitle, str.isupper)
    return any(_is_in_style(names, style) and not any(_is_in_style(row, style) for row in below) for style in styles)


def _is_in_style(cells: Sequence[str], style: Callable[[str], bool]) -> bool:
    return all(_NAME.fullmatch(cell) and style(cell) for cell in cells if cell)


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
