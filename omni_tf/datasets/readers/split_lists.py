"""Find and apply split lists and split tables, such as val.txt and split.csv."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from omni_tf.datasets.dataset import Dataset, list_visible_files, resolve_path_case
from omni_tf.datasets.name_lookup import NameIndex
from omni_tf.datasets.readers.layouts import OUTPUT_MARKERS
from omni_tf.datasets.readers.split_names import infer_role
from omni_tf.datasets.readers.split_tables import SplitEntry, is_split_table, read_split_table
from omni_tf.runtime.files import read_file_header
from omni_tf.runtime.messages import UserError, format_truncated_list

LIST_DIRECTORIES = (".", "splits", "split", "lists", "ImageSets", "ImageSets/Segmentation")
LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
TABLE_SUFFIXES = (*LIST_SUFFIXES, ".json")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")
YOLO_LINE = re.compile(rb"\d+( [01]\.\d+){4}")
ROLES, HELD_OUT_ROLES = ("train", "val", "test", "unlabeled"), ("val", "test")


class SplitFile(NamedTuple):
    path: Path
    entries: list[SplitEntry]


def apply_split_lists(dataset: Dataset) -> None:
    """Move the images in lists such as val.txt to their splits. Unlisted images keep theirs."""
    index = NameIndex(dataset.examples)
    # On a case-insensitive file system, two names may locate one directory.
    resolved_paths = (resolve_path_case(dataset.root, name) for name in LIST_DIRECTORIES)
    directories = dict.fromkeys(filter(None, resolved_paths))
    files = [
        file
        for directory in directories
        for file in _read_directory(dataset, sorted(directory.glob("[!.]*")), index)
    ]
    if not _collect_held_out(files):
        files += _search_subdirectories(dataset, index, {*directories})
    current_roles = {e.name: role for role in HELD_OUT_ROLES for e in getattr(dataset, role)}
    has_matches = any(names for file in files for _, names in file.entries)
    roles: dict[str, str] = {}
    for path, entries in files:
        held_out = [(role, names) for role, names in entries if role != "train"]
        missing_count = sum(not names for _, names in held_out)
        if missing_count and dataset.examples and not (has_matches or current_roles):
            dataset.problems.append(
                f"None of the {missing_count:,} val or test entries of {path} matches an image. "
                f"List names such as {dataset.examples[0].name}, or remove the file."
            )
        elif missing_count:
            dataset.notes.append(f"{path} lists {missing_count:,} images that are not there.")
        conflicts = set()
        for role, names in held_out:
            # If several splits have an image of that name, the entry refers to the list's split.
            if not any(current_roles.get(name) == role for name in names):
                conflicts |= {name for name in names if roles.get(name, role) != role}
                roles |= dict.fromkeys(names, role)
        if conflicts:
            dataset.notes.append(
                f"{format_truncated_list(sorted(conflicts), 3)} are listed for both val and test. "
                f"The last entry, in {path}, applies."
            )
    assign_roles(dataset, roles)


def assign_roles(dataset: Dataset, roles: Mapping[str, str]) -> None:
    """Move the examples that `roles` names to those splits."""
    groups = defaultdict(list)
    for role in ROLES:
        for example in getattr(dataset, role):
            groups[roles.get(example.name, role)].append(example)
    for role in ROLES:
        setattr(dataset, role, groups[role])


def _read_directory(dataset: Dataset, paths: Sequence[Path], index: NameIndex) -> list[SplitFile]:
    """Read the lists and tables among `paths`, which are the files of one directory."""
    suffixes = (*TABLE_SUFFIXES, *SPREADSHEET_SUFFIXES)
    paths = [path for path in paths if path.suffix.lower() in suffixes and path.is_file()]
    paths = [path for path in paths if not _is_sidecar(path, index)]
    lists = {
        p: infer_role(p.stem, allow_extra_words=True)
        for p in paths
        if p.suffix.lower() in LIST_SUFFIXES
    }
    files = []
    for path in paths:
        is_loose = "train" in lists.values() and "fold" not in path.stem.lower()
        role = infer_role(path.stem, allow_extra_words=is_loose) if path in lists else None
        if path.suffix.lower() in SPREADSHEET_SUFFIXES:
            is_exported = any(other.stem == path.stem for other in lists)
            if (infer_role(path.stem) or is_split_table(path)) and not is_exported:
                dataset.notes.append(f"{path} is not read. To use its split, save it as CSV.")
        elif role in HELD_OUT_ROLES:
            files.append(SplitFile(path, _read_list(path, role, index)))
            if not files[-1].entries:
                dataset.notes.append(f"{path} is empty, so it holds no image out of training.")
        elif is_split_table(path) and not infer_role(path.stem):
            try:
                files.append(SplitFile(path, _read_table_or_list(path, lists.get(path), index)))
            except UserError as error:
                dataset.problems.append(str(error))
                continue
            if not files[-1].entries:
                dataset.notes.append(f"{path} assigns no image to a split, so it is not used.")
        elif role == "train" and {*lists.values()} & {*HELD_OUT_ROLES}:
            files.append(SplitFile(path, _read_list(path, role, index)))
        elif lists.get(path) in HELD_OUT_ROLES:
            dataset.notes.append(
                f"{path} is not used as a split list. To hold its images out, name it "
                f"{lists[path]}{path.suffix}."
            )
    return files


def _is_sidecar(path: Path, index: NameIndex) -> bool:
    """Return whether the file is named after an image, as a YOLO label is."""
    # An image called test.png must not hide a list test.txt.
    if path.stem.lower() in (*ROLES, "split"):
        return bool(index.find_by_path(path.stem) and YOLO_LINE.match(read_file_header(path, 200)))
    return bool(index.find_by_path(path.stem))


def _read_table_or_list(path: Path, role: str | None, index: NameIndex) -> list[SplitEntry]:
    """Read a table such as train_test_split.csv, or a list such as my_train_split.txt."""
    if role == "train" and not re.search("(?i)val|test", path.stem):
        return _read_list(path, role, index)
    return read_split_table(path, index)


def _read_list(path: Path, role: str, index: NameIndex) -> list[SplitEntry]:
    """Return the entries, without a table's header row."""
    lines = index.read_name_list(path)
    return [(role, names) for n, _, names in lines if names or n > 1 or path.suffix == ".txt"]


def _collect_held_out(files: Sequence[SplitFile]) -> frozenset[tuple[str, str]]:
    entries = (entry for file in files for entry in file.entries if entry[0] != "train")
    return frozenset((role, name) for role, names in entries for name in names)


def _search_subdirectories(
    dataset: Dataset, index: NameIndex, skipped: set[Path]
) -> list[SplitFile]:
    """Return the lists in other directories, for the splits that `dataset` still lacks."""
    roles = {"train", *(role for role in HELD_OUT_ROLES if not getattr(dataset, role))}
    if roles == {"train"}:
        return []
    file_names = list_visible_files(dataset.root)
    names = [PurePosixPath(name) for name in file_names if name.lower().endswith(TABLE_SUFFIXES)]
    outputs = {name.parent for name in names if name.name in OUTPUT_MARKERS} - {PurePosixPath()}
    directories = defaultdict(list)
    for name in names:
        if outputs.isdisjoint(name.parents) and dataset.root / name.parent not in skipped:
            directories[f"{name.parent}/"].append(dataset.root / name)
    candidates = {}
    for directory, paths in directories.items():
        # These files may be unrelated, so only those that hold images out are reported.
        scratch_dataset = Dataset(dataset.root, dataset.layout, dataset.classes)
        files = [
            SplitFile(path, [entry for entry in entries if entry[0] in roles])
            for path, entries in _read_directory(scratch_dataset, paths, index)
        ]
        dataset.problems += scratch_dataset.problems
        if _collect_held_out(files):
            candidates[directory] = files
            dataset.notes += scratch_dataset.notes
    if len({_collect_held_out(files) for files in candidates.values()}) > 1:
        dataset.problems.append(
            f"{format_truncated_list(list(candidates), 3)} list different splits. "
            f"Copy the lists to use to {dataset.root}."
        )
        return []
    return next(iter(candidates.values()), [])
