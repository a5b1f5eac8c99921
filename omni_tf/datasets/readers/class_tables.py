"""Parse class lists that are delimited tables with a header row, as spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from omni_tf.datasets.classes import Color, normalize_name
from omni_tf.runtime.messages import UserError

DELIMITERS = "\t;,|"
MAX_HEADER_ROW = 5  # title rows and Excel's `sep=` line may precede the header
INTEGER = r"-?\d+(?:[.,]0*)?|-?\d(?:[.,]\d+)?[eE]\+?\d{1,2}"

_QUALIFIER = "(?:(?:class|label|category|pixel|mask|gr[ae]y|train) ?)?"
_CHANNEL_QUALIFIER = "(?:(?:colou?r|rgb) )?"
# Column titles by role. For a role with several patterns, the first that matches applies.
NAME_TITLES = (rf"{_QUALIFIER}names?", r"class(es)?|labels?|class ?label", "category|object")
VALUE_TITLES = (
    rf"{_QUALIFIER}(values?|level|intensity)|pixel|gr[ae]y",
    rf"{_QUALIFIER}(ids?|idx|index|code|number)|class|label|category",
)
CHANNEL_TITLES = tuple(
    f"{_CHANNEL_QUALIFIER}{title}" for title in ("r(ed)?", "g(reen)?", "b(lue)?")
)
COLOR_TITLE = rf"{_QUALIFIER}((colou?r|hex|rgb) ?)+(code|values?)?"
IGNORE_TITLE = r"(is ?)?(ignored?|void)( ?in ?eval)?"


class ClassRow(NamedTuple):
    line_number: int
    text: str
    name: str
    value: int | None
    color: Color | None
    is_ignored: bool = False


def parse_integer(text: str) -> int | None:
    """Return the integer in `1`, `1.0`, `1,00` or `1E+00`, or None for any other text."""
    if not re.fullmatch(INTEGER, text):
        return None
    number = float(text.replace(",", "."))
    return int(number) if number.is_integer() else None


def read_class_rows(path: Path) -> list[ClassRow] | None:
    """Return the rows below the header, or None if the file has no header with several columns."""
    text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8-sig"))
    for delimiter in (delimiter for delimiter in DELIMITERS if delimiter in text):
        rows = _split_rows(path, text, delimiter)
        for index, (_, cells) in enumerate(rows[:MAX_HEADER_ROW]):
            titles, body = [normalize_name(cell) for cell in cells], rows[index + 1 :]
            if body and _is_header(titles, [cells for _, cells in body], is_first_row=index == 0):
                if _find_columns(titles, *NAME_TITLES) == [len(titles) - 1]:
                    body = _join_last_cells(body, text.split("\n"), len(titles), delimiter)
                return _parse_rows(path, titles, body, delimiter)
    return None


def _split_rows(path: Path, text: str, delimiter: str) -> list[tuple[int, list[str]]]:
    """Return the cells of each row by line number, without blanks, comments and code fences."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [
            (reader.line_num, [" ".join(cell.split()).strip(",;") for cell in row])
            for row in reader
        ]
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num} is not valid CSV: {error}.") from error
    return [(n, cells) for n, cells in rows if any(cells) and not re.match(r"#+ |```", cells[0])]


def _join_last_cells(
    body: Sequence[tuple[int, list[str]]], lines: Sequence[str], column_count: int, delimiter: str
) -> list[tuple[int, list[str]]]:
    """Restore names in the last column that contain the delimiter. Roboflow does not quote them."""
    rows = []
    for line_number, cells in body:
        line = lines[line_number - 1]
        if any(cells[column_count:]) and '"' not in line:
            name = line.split(delimiter, column_count - 1)[-1]
            cells = [*cells[: column_count - 1], " ".join(name.split())]
        rows.append((line_number, cells))
    return rows


def _find_columns(titles: Sequence[str], *patterns: str) -> list[int]:
    return [i for i, title in enumerate(titles) if any(re.fullmatch(p, title) for p in patterns)]


def _is_header(titles: Sequence[str], body: Sequence[Sequence[str]], is_first_row: bool) -> bool:
    known_columns = _find_columns(titles, *NAME_TITLES, *VALUE_TITLES, *CHANNEL_TITLES, COLOR_TITLE)
    if len(titles) < 2 or not known_columns or any(parse_integer(t) is not None for t in titles):
        return False
    if len(known_columns) > 1:  # a handwritten list may mix separators below its header
        return len(known_columns) < len(titles) or all(len(cells) > 1 for cells in body)
    # `label, paper` and `red, ripe` could be class names.
    if titles[known_columns[0]] == "name" or 2 * sum(len(cells) > 1 for cells in body) > len(body):
        return is_first_row and bool(_find_columns(titles, *NAME_TITLES))
    return False


def _parse_rows(
    path: Path, titles: Sequence[str], body: Sequence[tuple[int, list[str]]], delimiter: str
) -> list[ClassRow]:
    padded_rows = [cells + [""] * len(titles) for _, cells in body]
    columns = [[cells[index] for cells in padded_rows] for index in range(len(titles))]
    numeric_columns = [
        index
        for index, column in enumerate(columns)
        if 2 * sum(parse_integer(cell) is not None for cell in column) > len(column)
    ]
    name_columns = [i for pattern in NAME_TITLES for i in _find_columns(titles, pattern)]
    name_column = next((i for i in name_columns if i not in numeric_columns), None)
    if name_column is None:
        raise UserError(f"{path} has no column of class names. Give that column the title `name`.")
    color_columns = [i for pattern in CHANNEL_TITLES for i in _find_columns(titles, pattern)[:1]]
    if 0 < len(color_columns) < 3:
        raise UserError(f"{path} must have all of the color columns r, g and b, or none.")
    if not color_columns:  # a column of words such as `green` is only a remark
        candidates = _find_columns(titles, COLOR_TITLE)
        color_columns = [i for i in candidates if any(map(_parse_color, columns[i]))][:1]
    candidates = [i for i in numeric_columns if i not in color_columns]
    value_column = _choose_value_column(path, titles, columns, candidates, bool(color_columns))
    ignore_columns = _find_columns(titles, IGNORE_TITLE)

    rows = []
    for (line_number, cells), padded in zip(body, padded_rows, strict=True):
        text = delimiter.join(cells)
        value = None if value_column is None else parse_integer(padded[value_column])
        color = _parse_color(*(padded[i] for i in color_columns)) if color_columns else None
        problem = ""
        if any(cells[len(titles) :]):
            problem = f"has more cells than the header. Put a cell with {delimiter!r} in quotes"
        elif not padded[name_column]:
            problem = f"needs a class name in the column `{titles[name_column]}`"
        elif value_column is not None and value is None:
            problem = f"needs an integer in the column `{titles[value_column]}`"
        elif color_columns and not color:
            problem = "needs a color: three integers from 0 to 255, or a code such as #0AC81E"
        if problem:
            raise UserError(f"{path}, line {line_number} ({text!r}) {problem}.")
        is_ignored = any(padded[i].lower() in ("true", "yes", "1") for i in ignore_columns)
        rows.append(ClassRow(line_number, text, padded[name_column], value, color, is_ignored))
    return rows


def _choose_value_column(
    path: Path,
    titles: Sequence[str],
    columns: Sequence[Sequence[str]],
    numeric_columns: Sequence[int],
    has_colors: bool,
) -> int | None:
    """Return the index of the column of mask values, or None if the row order gives them."""
    values = {index: tuple(map(parse_integer, columns[index])) for index in numeric_columns}
    for pattern in VALUE_TITLES:
        matches = [index for index in _find_columns(titles, pattern) if index in values]
        if len({values[index] for index in matches}) > 1:
            raise UserError(
                f"{path} has several columns that may hold the mask values: "
                f"{', '.join(titles[index] for index in matches)}. Give the correct one the "
                "title `value`."
            )
        if matches:
            return matches[0]
    for index, column in values.items():
        is_row_index = column == tuple(range(len(column)))
        if not (has_colors or is_row_index) and len(set(column)) == len(column):
            raise UserError(
                f"The column `{titles[index]}` of {path} may hold the mask values. If it does, "
                "give it the title `value`. If not, remove it or add a `value` column."
            )
    return None


def _parse_color(*cells: str) -> Color | None:
    """Return the color in three cells, or in one such as `#0AC81E` or `(10, 200, 30)`."""
    if len(cells) == 1:
        if match := re.fullmatch(r"(?:#|0x)?([0-9a-f]{6})", cells[0], re.IGNORECASE):
            return tuple(bytes.fromhex(match[1]))
        cells = tuple(re.split(r"[\s,;]+", cells[0].lower().strip("rgb()[] ")))
    channels = tuple(n for n in map(parse_integer, cells) if n is not None and n >= 0)
    return channels if len(channels) == len(cells) == 3 else None
