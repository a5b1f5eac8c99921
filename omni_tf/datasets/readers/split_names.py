"""Infer the split (train, val or test) from directory and file names."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

ROLE_WORDS = {
    "train": "train|training|trainval",
    "test": "test|testing",
    "val": "val|valid|validation|eval|evaluation",
}
STOP_WORDS = {"set", "data", "images", "split", "list", "files", "ids", "names", "filenames"}
STOP_WORDS |= {"instances", "annotations", "coco", "person", "keypoints"}
ABBREVIATIONS = {"tr": "train", "te": "test", "ts": "test", "vd": "val", "va": "val"}


def infer_role(name: str, allow_extra_words: bool = False) -> str | None:
    """Return the split in a name such as `Test set` or `val2017`, or None.

    `allow_extra_words` also accepts `test_night`, at the cost of false positives like `test_tubes`.
    """
    words = {*_split_words(name)} - STOP_WORDS
    for role, pattern in ROLE_WORDS.items():
        matches = [re.fullmatch(f"({pattern})({'|'.join(STOP_WORDS)})?", word) for word in words]
        if any(matches) and (allow_extra_words or all(matches)):
            return role
    return None


def _infer_abbreviated_role(name: str) -> str | None:
    """Return the role in names such as DUTS-TE and imagesTs, valid only with a `TR` sibling."""
    return ABBREVIATIONS.get("".join(_split_words(name)[-1:]))


def _split_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def infer_roles(paths: Iterable[str], notes: list[str]) -> dict[str, str]:
    """Return the role of each relative directory, which any of its components may determine.

    A name with extra words is a split if a sibling unambiguously is one, such as `train`. A name
    that ends in its role, such as `fish_test`, is also a split if a sibling has no role.
    """
    parts = {path: PurePosixPath(path).parts for path in paths}
    siblings = defaultdict(set)
    for components in parts.values():
        for depth, name in enumerate(components):
            siblings[components[:depth]].add(name)
    role_by_path = {}
    for parent, names in siblings.items():
        inferred_roles = {name: infer_role(name, allow_extra_words=True) for name in sorted(names)}
        abbreviated_roles = {name: _infer_abbreviated_role(name) for name in names}
        if "train" in abbreviated_roles.values():
            inferred_roles = {
                name: role or abbreviated_roles[name] for name, role in inferred_roles.items()
            }
        has_splits = "train" in inferred_roles.values() or any(map(infer_role, names))
        has_others = None in inferred_roles.values()
        for name, role in inferred_roles.items():
            if has_splits or (has_others and infer_role(re.split("[-_. ]", name)[-1])):
                role_by_path[*parent, name] = role
            elif role in ("val", "test"):
                notes.append(
                    f"{'/'.join([*parent, name])} is not recognized as a split, so its images are "
                    f"used for training. To hold them out, name it `{role}`."
                )
    roles = {}
    for path, components in parts.items():
        path_roles = {role_by_path.get(components[: depth + 1]) for depth in range(len(components))}
        roles[path] = next((role for role in ("test", "val") if role in path_roles), "train")
    return roles
