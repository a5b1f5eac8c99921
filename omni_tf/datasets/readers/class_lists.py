"""Parse handwritten class lists."""

import re
from pathlib import Path

import numpy as np

from omni_tf.datasets.classes import (
    BACKGROUND,
    UNKNOWN_NAMES,
    UNLABELED_NAMES,
    VOID,
    ClassTable,
    Label,
    is_void_name,
    normalize_name,
)
from omni_tf.datasets.readers.class_tables import INTEGER, ClassRow, parse_integer, read_class_rows
from omni_tf.runtime.files import read_lines
from omni_tf.runtime.messages import UserError

SEPARATOR = r"[\s,;:]+"
RGB = rf"(?P<red>\d+){SEPARATOR}(?P<green>\d+){SEPARATOR}(?P<blue>\d+)"
NAME_THEN_COLOR = rf"(?P<name>.+?)(?:{SEPARATOR}[(\[]?{RGB}[)\]]?)?"
HEX = r"\"?(?:#|0x)(?P<hex>[0-9a-fA-F]{6})\"?"
COLUMN = "hex|colour|name|class|classes|label|id|index|pixel|value|color|r|g|b|red|green|blue"
TITLE = rf"({COLUMN})(_({COLUMN})s?)?"
SINGLE_TITLE = (
    r"class(es)?|names?|labels|categor(y|ies)|(class|label|category)[-_ ]?(names?|labels?|list)"
)
HEADER = rf"{TITLE}({SEPARATOR}{TITLE})+|({SINGLE_TITLE}):?"
NAME_THEN_VALUE = r"(?P<name>.*?[^\d\s,;:=]\d*)[\s,;:=]+(?P<value>-?\d+)"
NUMBERED = rf"(?P<value>-?\d+)[.)=]?{SEPARATOR}(?=[^\d\s,;])"
MANUAL_PATTERNS = [rf".+?{SEPARATOR}[(\[]?{RGB}[)\]]?", f"{NUMBERED}.+", NAME_THEN_VALUE]
CHANNELS = ("red", "green", "blue")

Lines = list[tuple[int, str]]


def read_class_list(path: Path, pattern: str = NAME_THEN_COLOR) -> ClassTable:
    """Read one class per line. Unless all lines give a mask value, it is the line's index."""
    lines = read_lines(path)  # also validates the text encoding
    rows, void_rows = read_class_rows(path) or [], list[ClassRow]()
    if not rows:
        rows, void_rows = _parse_lines(path, lines, pattern)
    has_background = any(normalize_name(row.name) == BACKGROUND for row in rows)
    labels: list[Label] = []
    for row in rows:
        location = f"{path}, line {row.line_number} ({row.text!r})"
        value = len(labels) if row.value is None else row.value
        is_void = row.is_ignored or _is_void_class(row.name, value, has_background)
        if row.color and max(row.color) > 255:
            raise UserError(f"{location} has a color above 255.")
        if labels and not is_void and bool(row.color) != bool(labels[0].color):
            raise UserError(
                f"{location} and the first line differ: give every class a color, or none, "
                "and remove any heading."
            )
        if any(
            row.name == other.name and not other.void if row.value is None else value == other.value
            for other in labels
        ):
            raise UserError(f"{location} repeats a class.")
        labels.append(Label(row.name, value, row.color, is_void))
        if len(labels) > VOID + 1:
            break  # ClassTable rejects this many classes
    for row in void_rows:
        used_values = {label.value for label in labels}
        value = (VOID if 0 in used_values else 0) if row.value is None else row.value
        if value not in used_values:
            labels.append(Label("void", value, row.color, void=True))
        elif row.value is not None:
            raise UserError(
                f"{path}, line {row.line_number} ({row.text!r}) gives void the value of a class. "
                "Give every class its number."
            )
    is_positional = pattern == NAME_THEN_COLOR and all(row.value is None for row in rows)
    table = ClassTable(labels, path, has_implicit_values=is_positional)
    table.is_text_list = True
    return table


def _is_void_class(name: str, value: int, has_background: bool) -> bool:
    """Return whether `name` means void. `unlabeled` does only if it cannot be the background."""
    is_ignore_value = value in (VOID, 65535) or value < 0
    if UNLABELED_NAMES.fullmatch(normalize_name(name)):
        return has_background or is_ignore_value
    return is_void_name(name) or (
        is_ignore_value and bool(UNKNOWN_NAMES.match(normalize_name(name)))
    )


def _parse_lines(path: Path, lines: Lines, pattern: str) -> tuple[list[ClassRow], list[ClassRow]]:
    """Return the rows of a list without columns, and the void rows that have no position in it."""
    lines = [(number, line.replace('"', "")) for number, line in _strip_comments(path, lines)]
    if _has_header([line for _, line in lines]):
        del lines[0]
    is_manual = pattern == NAME_THEN_COLOR
    format_pattern = f"{NUMBERED}.+" if "<value>" in pattern else pattern
    lines = _normalize_numbers(lines, MANUAL_PATTERNS if is_manual else [format_pattern])
    if is_manual:
        pattern = _detect_line_pattern([line for _, line in lines], path)
    is_numbered = "<value>" in pattern
    rows, void_rows = [], []
    for line_number, line in lines:
        match = re.fullmatch(pattern, line)
        void_value = _parse_void_value(line)
        if void_value is not None and not (is_numbered and match):
            if void_value not in (VOID, -1):  # those are void in any list
                void_rows.append(ClassRow(line_number, line, "void", void_value, None))
        elif match:
            parts = match.groupdict()
            value = int(parts["value"]) if is_numbered else None
            color = tuple(int(parts[c]) for c in CHANNELS) if parts.get("red") else None
            rows.append(ClassRow(line_number, line, parts["name"], value, color))
        elif is_numbered and _is_void_line(line):
            color = tuple(map(int, re.findall(r"\d+", line))) or None
            void_rows.append(ClassRow(line_number, line, "void", None, color))
        else:
            raise UserError(
                f"{path}, line {line_number} ({line!r}) does not match the class list's format."
            )
    _validate_single_column(path, rows)
    return [row._replace(name=" ".join(row.name.split())) for row in rows], void_rows


def _has_header(lines: list[str]) -> bool:
    """Return whether the first line is a header. `label` is one only above the background."""
    if len(lines) > 1 and normalize_name(lines[0]) in ("label", "type", "object", "objects"):
        return normalize_name(lines[1]) == BACKGROUND
    return bool(lines and re.fullmatch(HEADER, lines[0], re.IGNORECASE))


def _normalize_numbers(lines: Lines, patterns: list[str]) -> Lines:
    """Rewrite `1.0` and `1E+00` as `1` if they are values or colors, and not parts of names."""

    def normalize_line(line: str) -> str:
        # Beside a semicolon or a tab, a comma is a decimal mark.
        cell = r"[^\s;]+" if re.search(r"[;\t]", line) else r"[^\s,;:=()\[\]]+"
        return re.sub(cell, lambda m: m[0] if (n := parse_integer(m[0])) is None else str(n), line)

    def count_matches(candidate: Lines, line_pattern: str) -> int:
        return sum(bool(re.fullmatch(line_pattern, line)) for _, line in candidate)

    normalized = [(line_number, normalize_line(line)) for line_number, line in lines]
    class_count = sum(
        not _is_void_line(line) and _parse_void_value(line) is None for _, line in lines
    )
    for line_pattern in patterns:
        if count_matches(lines, line_pattern) >= class_count:
            break
        if count_matches(normalized, line_pattern) >= class_count:
            # Not `type 1.0` and `type 2.0`, whose numbers are part of their names.
            are_distinct = len({re.sub(r"\d+$", "", line) for _, line in normalized}) == len(lines)
            return normalized if are_distinct or line_pattern != NAME_THEN_VALUE else lines
    return lines


def _validate_single_column(path: Path, rows: list[ClassRow]) -> None:
    """Raise if the names contain further columns, whose meaning only a header can give."""
    cells = [re.split(r"\s*[,;\t]\s*", row.name) for row in rows]
    split_names = [parts for parts in cells if len(parts) > 1]
    numeric_count = sum(any(re.fullmatch(INTEGER, p) for p in parts) for parts in split_names)
    if len(rows) > 1 and (len(split_names) == len(rows) or 2 * numeric_count > len(rows)):
        raise UserError(
            f"{path}, line {rows[0].line_number} ({rows[0].text!r}) has columns of unknown "
            "meaning. Start the file with a heading for each column, such as `value,name,remark` "
            "or `name,r,g,b`."
        )


def _parse_void_value(line: str) -> int | None:
    """Return the value of a line such as `255 ignore` or `nodata = -9999`."""
    for line_pattern in NUMBERED + "(?P<name>.+)", NAME_THEN_VALUE:
        match = re.fullmatch(line_pattern, line)
        if match and _is_void_class(match["name"], int(match["value"]), has_background=False):
            return int(match["value"])
    return None


def _strip_comments(path: Path, lines: Lines) -> Lines:
    """Remove comments. `#2 bolt` is a class name, unless the class lines start with numbers."""
    lines = _convert_hex_colors(lines)
    class_lines = [line for _, line in lines if line[0] != "#" and not _is_void_line(line)]
    if class_lines and any(all(re.match(p, line) for line in class_lines) for p in (NUMBERED, RGB)):
        return [entry for entry in lines if entry[1][0] != "#"]
    result: Lines = []
    for line_number, line in lines:
        if line[0] != "#" or re.match(r"#(?!\d+[-./]\d+[-./]\d+)\d", line):
            result.append((line_number, line))
        elif result:
            raise UserError(
                f"{path}, line {line_number} ({line!r}) may be a class or a comment. Put a "
                "class name in double quotes, or a space after the # of a comment."
            )
    return result


def _convert_hex_colors(lines: Lines) -> Lines:
    """Rewrite `leaf #0AC81E` and `#0AC81E leaf` as `leaf 10 200 30`, if most lines match."""
    patterns = rf"(?P<name>.+?)[\s,;:=]+{HEX}", rf"{HEX}[\s,;:=]+(?P<name>.+)"
    for line_pattern in patterns:
        matches = [re.fullmatch(line_pattern, line) for _, line in lines]
        if sum(map(bool, matches)) > max(1, len(lines) / 2):
            return [
                (n, "{} {} {} {}".format(m["name"], *bytes.fromhex(m["hex"])) if m else line)
                for (n, line), m in zip(lines, matches, strict=True)
            ]
    return lines


def _is_void_line(line: str) -> bool:
    match = re.fullmatch(NAME_THEN_COLOR, line)
    return bool(match and is_void_name(match["name"]))


def _detect_line_pattern(lines: list[str], path: Path) -> str:
    """Return the line pattern of a handwritten list. A void line may omit its value."""
    class_lines = [
        (index, line)
        for index, line in enumerate(lines)
        if not _is_void_line(line) and _parse_void_value(line) is None
    ]
    for pattern in NUMBERED + NAME_THEN_COLOR, NAME_THEN_VALUE:
        matches = {index: m for index, line in class_lines if (m := re.fullmatch(pattern, line))}
        # Not `type 1` and `type 2`, whose numbers are part of their names.
        are_distinct = len({match["name"] for match in matches.values()}) == len(matches)
        if len(matches) == len(class_lines) and (are_distinct or pattern != NAME_THEN_VALUE):
            return pattern
        values = [int(match["value"]) for match in matches.values()]
        is_majority = len(values) > max(1, len(class_lines) / 2)
        is_consecutive = is_majority and set(np.diff(sorted(values))) == {1}
        if are_distinct and is_consecutive and values != list(matches):
            unnumbered_line = next(line for index, line in class_lines if index not in matches)
            raise UserError(
                f"{path} numbers its classes, but not {unnumbered_line!r}. Give every class its "
                "number, and name the pixels to ignore `void`."
            )
    return NAME_THEN_COLOR
