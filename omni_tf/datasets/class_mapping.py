"""The union of several sources' classes, and what each source's classes stand for in it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from omni_tf.datasets.classes import BACKGROUND, VOID, ClassTable, Label, normalize_name
from omni_tf.datasets.label_sets import ClassSet, join_sets, list_members
from omni_tf.runtime.files import read_lines
from omni_tf.runtime.messages import UserError, format_truncated_list

MAPPING_FILE = "class_mapping.txt"


def read_class_mapping(path: Path, classes: ClassTable) -> dict[str, list[str]]:
    """Return the names that each mapped class stands for, from lines like `vehicle: car, bus`."""
    mapping: dict[str, list[str]] = {}
    for line_number, line in read_lines(path):
        location = f"{path}, line {line_number} ({line!r})"
        name, *targets = (cell.strip(' \t\xa0"') for cell in re.split(r"->|[:=,;\t]", line))
        (index,), targets = classes.find_indices([name]), list(filter(None, targets))
        if index is None and line[0] == "#":
            continue
        if index is None or index == VOID or not targets:
            raise UserError(
                f"{location} must give one of this source's classes "
                f"({format_truncated_list(classes.names)}), and then the classes that it stands "
                "for, as in `vehicle: car, truck`."
            )
        if mapping.setdefault(classes.names[index], targets) != targets:
            raise UserError(f"{location} maps {name} a second time.")
    return mapping


def build_union(tables: Sequence[ClassTable]) -> ClassTable:
    """Return the classes of all `tables` in order, without mapped ones and later backgrounds."""
    first, labels = tables[0], dict[str, Label]()
    for table in (table for table in tables if table is first or not table.is_assumed):
        for label in (label for label in table.labels if not label.void):
            key = normalize_name(label.name)
            if label.name not in table.mapping and (table is first or key != BACKGROUND):
                # Two names of the first table may differ only in case.
                labels.setdefault(label.name if table is first else _find_key(labels, key), label)
    for table in tables:
        for name in (name for names in table.mapping.values() for name in names):
            labels.setdefault(_find_key(labels, normalize_name(name)), Label(name, 0))
    if first.is_assumed or [label.name for label in labels.values()] == first.names:
        return first
    numbered = [replace(label, value=index) for index, label in enumerate(labels.values())]
    return ClassTable(numbered, "the union of the sources' classes")


def _find_key(labels: Mapping[str, Label], normalized_name: str) -> str:
    return next((key for key in labels if normalize_name(key) == normalized_name), normalized_name)


def map_classes(source: ClassTable, classes: ClassTable) -> list[ClassSet | None]:
    """Return the set of `classes` for each class of `source`, or None if `classes` lacks it.

    A background also stands for all classes that `source` does not list. The empty set is void.
    """
    class_sets: list[ClassSet | None] = []
    for name in source.names:
        indices = classes.find_indices(source.mapping.get(name, [name]))
        members = (1 << index for index in indices if index is not None and index != VOID)
        class_sets.append(None if None in indices else join_sets(members))
    background_set = class_sets[source.background]
    if _has_inclusive_background(source) and background_set is not None:
        class_sets[source.background] = background_set | _find_unlisted(class_sets, classes)
    return class_sets


def _has_inclusive_background(table: ClassTable) -> bool:
    return not table.is_exhaustive and table.has_named_background


def _find_unlisted(class_sets: Sequence[ClassSet | None], classes: ClassTable) -> ClassSet:
    return (1 << len(classes)) - 1 & ~join_sets(filter(None, class_sets))


def describe_background(source: ClassTable, classes: ClassTable) -> list[str]:
    """Return a note if the background of `source` stands for other classes too."""
    members = list_members(map_classes(source, classes)[source.background] or 0)
    names = [classes.names[n] for n in members if normalize_name(classes.names[n]) != BACKGROUND]
    if not (names and _has_inclusive_background(source)):
        return []
    return [
        f"{source.origin} lacks {format_truncated_list(names)}, so its background may be any of "
        f"these. If it has such a class under another name, map it in {MAPPING_FILE}."
    ]
