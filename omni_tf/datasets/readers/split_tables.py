"""Parse tables that assign images to splits, such as split.csv."""

import csv
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from omni_tf.datasets.name_lookup import NameIndex
from omni_tf.datasets.readers.coco_files import SNIFFED_BYTES
from omni_tf.datasets.readers.split_names import infer_role
from omni_tf.runtime.files import read_file_header, read_json, read_lines
from omni_tf.runtime.messages import UserError

SPLIT_HEADER = r"(?i)(data_?)?(split|subset|set|partition)"
TRUE_CELLS, FALSE_CELLS = {"1", "1.0", "true", "yes", "x"}, {"0", "0.0", "false", "no", ""}

SplitEntry = tuple[str, set[str]]  # a role, and the names of the examples that one row matches
Column = Sequence[str]


def is_split_table(path: Path) -> bool:
    """Return whether the file name contains `split`, or a split column contains role names."""
    if re.fullmatch(r"\D*split\D*", path.stem, re.IGNORECASE):
        return True
    if path.suffix.lower() not in (".csv", ".tsv"):
        return False
    # Sniffed as bytes, since an unrelated table may have any encoding.
    header, _, body = read_file_header(path, SNIFFED_BYTES).removeprefix(BOM_UTF8).partition(b"\n")
    titles = (cell.strip(b'"\r ') for cell in re.split(b"[,;\t]", header))
    if not any(re.fullmatch(SPLIT_HEADER.encode(), title) for title in titles):
        return False
    return any(infer_role(cell.decode()) for cell in re.split(b"[,;\t\n]", body) if cell.isascii())


def read_split_table(path: Path, index: NameIndex) -> list[SplitEntry]:
    """Return the table's entries. Raises UserError if it names images without a clear split."""
    if path.suffix.lower() == ".json":
        return _read_json_table(path, index)
    line_numbers, columns = read_columns(path)
    if not columns:
        return []
    name_index = index.select_name_column(columns)
    names = [index.find_by_line(cell) for cell in columns[name_index]]
    matched_rows = [row for row, matches in enumerate(names) if matches]
    role_columns = [
        column
        for column_index, column in enumerate(columns)
        if column_index != name_index and _is_role_column(column, matched_rows, index)
    ]
    role_columns = [c for c in role_columns if _has_split_header(c)] or role_columns
    assignments = {
        tuple(infer_role(column[row], allow_extra_words=True) for row in matched_rows)
        for column in role_columns
    }
    if len(assignments) > 1:
        raise UserError(
            f"{path} has several split columns. Give the one to use the heading `split`."
        )
    if not role_columns:
        entries = _read_role_headers(columns, names, index)
        if matched_rows and not entries:
            raise UserError(
                f"{path} lists images, but no column has the values train, val or test. Fill in "
                "the split of each image, or remove the file."
            )
        return entries or [
            (role, set()) for c in columns for role in map(infer_role, c[1:]) if role
        ]
    entries = []
    for line_number, cell, matches in zip(line_numbers, role_columns[0], names, strict=True):
        if role := infer_role(cell, allow_extra_words=True):
            entries.append((role, matches))
        elif matches and not re.fullmatch("(?i)(unlabell?ed)?", cell):
            raise UserError(
                f"{path}, line {line_number}: the split {cell!r} is not train, val or test."
            )
    return entries


def read_columns(path: Path) -> tuple[list[int], list[Column]]:
    """Return the line number of each row, and the cells by column."""
    line_numbers = [number for number, _ in read_lines(path)]
    # `read_lines` strips leading delimiters, which would shift the columns.
    all_lines = path.read_text(encoding="utf-8-sig").splitlines()
    lines = [all_lines[number - 1] for number in line_numbers]
    delimiter = max("\t;,", key=lambda candidate: sum(candidate in line for line in lines))
    if not any(delimiter in line for line in lines):
        delimiter = " "
    try:
        rows = [next(csv.reader([s], delimiter=delimiter, skipinitialspace=True)) for s in lines]
    except csv.Error as error:
        raise UserError(f"{path} cannot be read as a table: {error}.") from error
    columns = zip_longest(*rows, fillvalue="")
    return line_numbers, [[cell.strip() for cell in column] for column in columns]


def _has_split_header(column: Column) -> bool:
    return any(re.fullmatch(SPLIT_HEADER, cell) for cell in column[:5])  # below any title rows


def _is_role_column(column: Column, rows: Sequence[int], index: NameIndex) -> bool:
    cells = {column[row] for row in rows}
    return any(infer_role(cell) and not index.find_by_line(cell) for cell in cells)


def _read_role_headers(
    columns: Sequence[Column], names: Sequence[set[str]], index: NameIndex
) -> list[SplitEntry]:
    """Read columns with headings such as `val` or `is_test`, which contain names or booleans."""
    entries: list[SplitEntry] = []
    for header, *cells in columns:
        if role := infer_role(header.removeprefix("is")):
            flags = [cell.lower() for cell in cells]
            if {*flags} <= TRUE_CELLS | FALSE_CELLS:
                rows = zip(flags, names[1:], strict=True)
                entries += [(role, matches) for flag, matches in rows if flag in TRUE_CELLS]
            else:
                entries += [(role, index.find_by_line(cell)) for cell in cells if cell]
    # `is_train` alone does not say whether the other images are val or test.
    return entries if any(role != "train" for role, _ in entries) else []


def _read_json_table(path: Path, index: NameIndex) -> list[SplitEntry]:
    """Read an object of the form {"val": [NAME, ...]} or {NAME: "val"}."""
    content = read_json(path)
    entries = []
    for key, value in content.items() if isinstance(content, dict) else ():
        if isinstance(value, list) and (role := infer_role(key, allow_extra_words=True)):
            entries += [(role, index.find_by_line(str(name))) for name in value]
        elif isinstance(value, str) and (role := infer_role(value)):
            entries.append((role, index.find_by_line(key)))
    return entries
