"""Read the class names and splits in a YOLO dataset's data.yaml."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omni_tf.datasets.dataset import Dataset, resolve_path_case
from omni_tf.datasets.name_lookup import NameIndex
from omni_tf.datasets.readers.shapes import normalize_class_name, report_parse_errors
from omni_tf.datasets.readers.split_lists import assign_roles
from omni_tf.runtime.files import read_lines
from omni_tf.runtime.messages import UserError, format_truncated_list

CLASS_LISTS = ("classes.txt", "obj.names", "labels/classes.txt")
ROLES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
YAML_NULLS = ("", "~", "null", "Null", "NULL")


def load_config(root: Path) -> tuple[Path, dict[str, Any]]:
    """Return the path and the content of the dataset's YAML file; the content may be empty."""
    import yaml

    configs = {}
    for file in filter(Path.is_file, sorted(root.glob("[!.]*.y*ml", case_sensitive=False))):
        try:
            # BaseLoader keeps scalars as strings, so classes such as `no` or `01` keep their names.
            content = yaml.load(file.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise UserError(f"{file} is not valid YAML: {error}") from error
        items = content.items() if isinstance(content, dict) else ()
        config = {key.strip().lower(): value for key, value in items if value not in YAML_NULLS}
        # A model's YAML has `nc` too, but no splits.
        if "names" in config or config.keys() & ROLES.keys():
            configs[file] = config
    # A training configuration has `val: true`, and no classes.
    files = [file for file, config in configs.items() if config.keys() & {"names", "nc"}]
    files = [file for file in files or configs if file.stem == "data"] or files
    if not files:
        return root / "data.yaml", {}
    if any(configs[file] != configs[files[0]] for file in files):
        raise UserError(
            f"{format_truncated_list(files)} each describe the dataset. "
            "Rename the one to use to data.yaml."
        )
    if "kpt_shape" in configs[files[0]]:
        raise UserError(f"{files[0]} describes YOLO poses. Export them as COCO keypoints.")
    return files[0], configs[files[0]]


def read_class_names(path: Path, config: Mapping[str, Any]) -> tuple[Path, dict[int, str]]:
    """Return the file that names the classes, and the names by class id."""
    class_list = _find_first_path(path.parent, CLASS_LISTS)
    with report_parse_errors(path, "YOLO's `names` and `nc`"):
        class_count = int(config.get("nc", 0))
        if "names" in config:
            origin, names = path, config["names"]
        elif class_list:
            origin, names = class_list, [line for _, line in read_lines(class_list)]
        elif class_count:
            origin, names = path, [f"class_{index}" for index in range(class_count)]
        else:
            raise UserError(
                f"{path.parent} has YOLO labels, but no data.yaml or classes.txt with their names."
            )
        if isinstance(names, str) or not names:
            raise UserError(f"{origin} must list the class names, as in `names: [leaf, stone]`.")
        if class_count not in (0, len(names)):
            raise UserError(f"{path} has nc: {class_count}, but {origin} has {len(names)} names.")
        items = names.items() if isinstance(names, dict) else enumerate(names)
        return origin, {int(class_id): normalize_class_name(name) for class_id, name in items}


def apply_splits(dataset: Dataset, path: Path, config: Mapping[str, Any]) -> None:
    """Hold out the directories and lists that `config` gives for val and test."""
    members: dict[str, set[str]] = {"train": set(), "val": set(), "test": set()}
    unresolved = []
    for key in (key for key in config if key in ROLES):
        for entry in config[key] if isinstance(config[key], list) else [config[key]]:
            names = _resolve_entry(dataset, str(config.get("path", "")), str(entry))
            members[ROLES[key]] |= names
            if not names and key != "train":
                unresolved.append(f"`{key}: {entry}`")
    for role in "val", "test":
        # Ultralytics requires `val`, so data without a split repeats `train` there.
        names = members[role]
        if members["train"] and names >= members["train"]:
            names = names - members["train"]
            dataset.notes.append(f"`{role}` in {path} repeats `train`; those images stay in train.")
        assign_roles(dataset, dict.fromkeys(names, role))
    if unresolved:
        entries = format_truncated_list(unresolved)
        message = f"{path} has {entries}, which matches no image in {dataset.root}"
        # Roboflow names all three splits, even empty ones.
        if unlisted := sorted({example.name for example in dataset.train} - members["train"]):
            dataset.problems.append(
                f"{message}, and {format_truncated_list(unlisted, 3)} are in no split. "
                f"Correct the paths in {path.name}."
            )
        else:
            dataset.notes.append(f"{message}.")


def _find_first_path(root: Path, relative_paths: Iterable[str]) -> Path | None:
    return next(filter(None, (resolve_path_case(root, path) for path in relative_paths)), None)


def _resolve_entry(dataset: Dataset, base_path: str, entry: str) -> set[str]:
    """Return the names of the examples in the directory or list file `base_path/entry`."""
    # The path may be from another machine, so its longest existing suffix counts.
    parts = [part for part in re.split(r"[\\/:]", f"{base_path}/{entry}") if part.strip(".")]
    suffixes = ["/".join(parts[start:]) for start in range(len(parts))]
    suffixes += [] if entry.strip("./\\") else ["."]
    path = _find_first_path(dataset.root, suffixes)
    if path and path.is_file():
        lines = NameIndex(dataset.examples).read_name_list(path)
        return {name for *_, names in lines for name in names}
    return {e.name for e in dataset.examples if path and e.image.is_relative_to(path)}
