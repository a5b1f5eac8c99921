"""Read the clicks in points.csv and the tags in tags.csv."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from omni_tf.datasets.classes import BACKGROUND, VOID, ClassTable, Label, normalize_name
from omni_tf.datasets.dataset import Dataset, list_image_files, resolve_path_case
from omni_tf.datasets.name_lookup import NameIndex
from omni_tf.datasets.readers.class_lists import read_class_list
from omni_tf.datasets.readers.split_names import infer_roles
from omni_tf.datasets.readers.split_tables import read_columns
from omni_tf.datasets.weak_labels import Click, Tag
from omni_tf.runtime.messages import UserError, format_truncated_list

POINTS_FILE, TAGS_FILE = "points.csv", "tags.csv"
COLUMNS = {POINTS_FILE: ("image", "x", "y", "class"), TAGS_FILE: ("image", "class")}
DIGIT_GROUPS = re.compile(r"[1-9]\d?[.,]\d{3}")

Row = tuple[str, list[str]]  # the file and row number, and the cells in the order of COLUMNS


def read_rows(root: Path, file_name: str) -> list[Row]:
    """Return the rows of a table in `root`, or none if there is no such file."""
    if not (path := resolve_path_case(root, file_name)):
        return []
    line_numbers, columns = read_columns(path)
    rows, expected = list(zip(line_numbers, *columns, strict=True)), COLUMNS[file_name]
    for header_index, (_, *cells) in enumerate(rows):  # below any title rows
        titles = [cell.casefold() for cell in cells]
        if all(titles.count(title) == 1 for title in expected):
            indices = list(map(titles.index, expected))
            body = rows[header_index + 1 :]
            return [(f"{path}, row {n}", [row[i] for i in indices]) for n, *row in body]
    raise UserError(f"{path} must start with the headings {','.join(expected)}.")


def read_image_directory(root: Path) -> Dataset | None:
    """Return the images in `root` without masks, or None if no table annotates them."""
    if not (rows := read_rows(root, POINTS_FILE) + read_rows(root, TAGS_FILE)):
        return None
    if class_list := resolve_path_case(root, "classes.txt"):
        classes = read_class_list(class_list)
    else:
        by_key = {normalize_name(cells[-1]): cells[-1] for _, cells in reversed(rows) if cells[-1]}
        if not resolve_path_case(root, POINTS_FILE):  # tags leave the background out
            by_key.setdefault(BACKGROUND, BACKGROUND)
        keys = sorted(by_key, key=lambda key: (key != BACKGROUND, key))
        if len(keys) < 2:
            raise UserError(f"{rows[0][0]} and the others have one class. Click on background too.")
        labels = [Label(by_key[key], value) for value, key in enumerate(keys)]
        classes = ClassTable(labels, rows[0][0].rpartition(",")[0])
    dataset, names = Dataset(root, "images", classes), list_image_files(root)
    roles = infer_roles({name.rpartition("/")[0] for name in names}, dataset.notes)
    for name in names:
        dataset.add_example(roles[name.rpartition("/")[0]], root / name, None)
    return dataset


def apply_annotation_tables(dataset: Dataset) -> None:
    """Add the clicks and tags in the tables of `dataset.root` to its examples."""
    clicks: dict[str, dict[tuple[int, int], Click]] = defaultdict(dict)
    point_rows = list(_resolve_rows(dataset, POINTS_FILE))
    _reject_digit_groups([(location, cell) for *_, location, cells in point_rows for cell in cells])
    for name, class_name, location, cells in point_rows:
        try:
            x, y = (math.floor(float(cell.replace(",", "."))) for cell in cells)
        except (ValueError, OverflowError):
            dataset.problems.append(f"{location}: x and y must be numbers; got {cells}.")
            continue
        first = clicks[name].setdefault((x, y), Click(x, y, class_name, location))
        if first.name != class_name:
            dataset.problems.append(
                f"{location} marks {class_name} where {first.location} marks {first.name}."
            )
    tags: dict[str, dict[str, Tag]] = defaultdict(dict)
    for name, class_name, location, _ in _resolve_rows(dataset, TAGS_FILE):
        tags[name].setdefault(class_name, Tag(class_name, location))

    points_path = resolve_path_case(dataset.root, POINTS_FILE)
    for role in "train", "val", "test", "unlabeled":
        examples = getattr(dataset, role)
        for index, example in enumerate(examples):
            if example.name in clicks or example.name in tags:
                weak = example.weak_labels._replace(
                    clicks=(*example.weak_labels.clicks, *clicks[example.name].values()),
                    tags=tuple(tags[example.name].values()),
                )
                examples[index] = replace(example, weak_labels=weak)
                if weak.clicks and not example.mask:
                    examples[index] = replace(
                        examples[index], mask=points_path, annotation_path=points_path
                    )
    dataset.train += [example for example in dataset.unlabeled if example.mask]
    dataset.unlabeled = [example for example in dataset.unlabeled if not example.mask]


def _reject_digit_groups(cells: Sequence[tuple[str, str]]) -> None:
    """Raise if, among integers, the only other numbers may have a thousands separator."""
    others = [(location, cell) for location, cell in cells if not cell.isdigit()]
    if 0 < len(others) < len(cells) and all(DIGIT_GROUPS.fullmatch(cell) for _, cell in others):
        raise UserError(
            "{}: {} may have a thousands separator or decimals. Write it as a whole number "
            "without one.".format(*others[0])
        )


def _resolve_rows(
    dataset: Dataset, file_name: str
) -> Iterator[tuple[str, str, str, Sequence[str]]]:
    """Yield each valid row's example name, class name, location and remaining cells."""
    if not (rows := read_rows(dataset.root, file_name)):
        return
    index, classes = NameIndex(dataset.examples), dataset.classes
    cells_by_key = list(dict.fromkeys(cells[-1] for _, cells in rows))
    class_indices = dict(zip(cells_by_key, classes.find_indices(cells_by_key), strict=True))
    for location, (image, *cells, class_cell) in rows:
        names = sorted(index.find_by_path(image.replace("\\", "/")))
        class_index = class_indices[class_cell]
        if not names:
            dataset.problems.append(f"{location}: {image!r} is no image in {dataset.root}.")
        elif len(names) > 1:
            matches = format_truncated_list(names)
            dataset.problems.append(f"{location}: {image} matches {matches}. Add its directory.")
        elif class_index is None or class_index == VOID:
            dataset.problems.append(
                f"{location}: {class_cell!r} is not a class of {classes.origin}, which has "
                f"{format_truncated_list(classes.names, 12)}."
            )
        else:
            yield names[0], classes.names[class_index], location, cells
