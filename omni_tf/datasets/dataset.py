"""A data set as lists of paired files, before decoding."""

import os
import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image

from omni_tf.datasets.classes import ClassTable
from omni_tf.datasets.weak_labels import WeakLabels
from omni_tf.runtime.messages import format_truncated_list

# Any other file counts as an image, so that an unsupported format is reported.
NON_IMAGE_SUFFIXES = frozenset(
    f".{suffix}"
    for suffix in "txt md json jsonl xml csv tsv yaml yml toml ini db log html pdf py ipynb sh zip "  # noqa: SIM905
    "gz tar xmp aae tfw jgw pgw prj xlsx docx lnk url bak identifier xcf kra names cache "
    # GIS sidecars: overviews, validity masks, statistics, world files, attribute tables, styles.
    "ovr rrd msk aux stx wld tifw tiffw pngw jpgw jpw j2w bpw gfw dbf cpg clr qml qmd sld rpb "
    "imd".split()
)

MAX_LISTED_DIRECTORIES = 4
NO_WEAK_LABELS = WeakLabels()


@dataclass(frozen=True, slots=True)
class Example:
    name: str  # a relative path that is unique in a run
    image: Path
    mask: Path | None = None  # or the file that holds its joints
    joints: tuple[tuple[float, float], ...] | None = None  # x and y; NaN where not annotated
    source_image: Path | None = None  # from which the image was cropped
    source_classes: ClassTable | None = None  # the class list of its mask, if not the data set's
    annotation_path: Path | None = None  # the user's file, if `mask` was generated from it
    weak_labels: WeakLabels = NO_WEAK_LABELS

    @property
    def mask_image(self) -> Path | None:
        """Return `mask`, unless that is only the table with the image's clicks."""
        return None if self.mask == self.annotation_path else self.mask


def resolve_path_case(root: Path, relative_path: str) -> Path | None:
    """Return `root / relative_path` in the case that it has on disk, or None if it is missing."""
    path = root
    for component in Path(relative_path).parts:
        if not (path / component).exists():
            names = sorted(child.name for child in path.iterdir()) if path.is_dir() else []
            matches = (name for name in names if name.casefold() == component.casefold())
            component = next(matches, "")
            if not component:
                return None
        path /= component
    return path if path.is_file() or path.is_dir() else None  # reading a pipe would block


def list_image_files(
    directory: Path, excluded_directories: re.Pattern[str] | None = None
) -> list[str]:
    """Return `list_visible_files` without documents and sidecar files."""
    names = list_visible_files(directory, excluded_directories)
    return [name for name in names if split_suffix(name)[1] not in NON_IMAGE_SUFFIXES]


def list_visible_files(
    directory: Path, excluded_directories: re.Pattern[str] | None = None
) -> list[str]:
    """Return sorted relative paths, without hidden files, pipes and devices.

    A symlink to a directory is followed, unless that directory contains it or is already listed.
    """
    paths: list[str] = []
    pending = deque([(directory, "")] if directory.is_dir() else [])
    visited = {
        *directory.resolve().parents,
        *(parent.resolve() for parent in directory.absolute().parents),
    }
    while pending:
        parent, prefix = pending.popleft()
        if (real_path := parent.resolve()) in visited and prefix:
            continue
        visited.add(real_path)
        with os.scandir(parent) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in (e for e in entries if not e.name.startswith((".", "__MACOSX", "Icon\r"))):
            path = parent / entry.name if entry.is_symlink() else entry
            if path.is_dir():
                is_cycle = entry.is_symlink() and real_path.is_relative_to(Path(entry).resolve())
                is_excluded = excluded_directories and excluded_directories.fullmatch(entry.name)
                if not (is_cycle or is_excluded):
                    enqueue = pending.append if entry.is_symlink() else pending.appendleft
                    enqueue((parent / entry.name, f"{prefix}{entry.name}/"))
            elif path.is_file() or not (parent / entry.name).exists():  # report broken symlinks
                paths.append(prefix + entry.name)
    return sorted(paths)


def split_suffix(name: str) -> tuple[str, str]:
    """Return the stem and the suffix of `name`, case-folded and in Unicode NFC."""
    return os.path.splitext(unicodedata.normalize("NFC", name).casefold())  # noqa: PTH122


def pair_by_name(
    images: Iterable[tuple[str, Path]],
    masks: Iterable[tuple[str, Path]],
    mask_suffixes: Sequence[str],
) -> tuple[dict[Path, Path], list[str]]:
    """Return the mask of each image and the pairing problems, from (stem, path) tuples."""
    images_by_stem = defaultdict(list)
    for stem, path in images:
        images_by_stem[stem].append(path)
    readable_suffixes = Image.registered_extensions()
    pairs: dict[Path, Path] = {}
    problems = []
    for stem, mask in masks:
        stems = [stem, *(stem.removesuffix(mask_suffix) for mask_suffix in mask_suffixes)]
        matches = next((images_by_stem[s] for s in stems if s in images_by_stem), [])
        if not matches:  # a.jpg.png
            inner_stem, suffix = split_suffix(stem)
            matches = [p for p in images_by_stem.get(inner_stem, []) if p.suffix.lower() == suffix]
        # Prefer a readable image to a raw file or video with the same stem.
        matches = [path for path in matches if path.suffix.lower() in readable_suffixes] or matches
        if not matches:
            problems.append(f"{mask} has no image with its name. Add one or remove the mask.")
        elif len(matches) > 1:
            problems.append(
                f"{format_truncated_list(matches)} all match the mask {mask}. Rename or remove one."
            )
        elif pairs.setdefault(matches[0], mask) != mask:
            problems.append(f"{matches[0]} has two masks, {pairs[matches[0]]} and {mask}.")
    return pairs, problems


MASK_DIRECTORY_PATTERN = re.compile(
    r"masks|gtFine|gtCoarse|Segmentation(Class|Object).*", re.IGNORECASE
)


def list_unlabeled_examples(directory: Path, name: str) -> list[Example]:
    files = list_image_files(directory, MASK_DIRECTORY_PATTERN)
    return [Example(f"{name}/{file}", directory / file) for file in files]


@dataclass
class Dataset:
    root: Path
    layout: str
    classes: ClassTable
    train: list[Example] = field(default_factory=list)  # all have masks
    val: list[Example] = field(default_factory=list)  # these and test may lack masks
    test: list[Example] = field(default_factory=list)
    unlabeled: list[Example] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)  # the --data values that reopen it
    selects_in_order: bool = False  # `--labeled 100` takes the first 100, as published results do
    patterns: list[list[str]] | None = None  # of --images and --masks, for the first source

    @property
    def source(self) -> str:
        return " + ".join(self.sources)

    def add_example(
        self,
        role: str,
        image: Path,
        mask: Path | None,
        annotation_path: Path | None = None,
        weak_labels: WeakLabels = NO_WEAK_LABELS,
    ) -> None:
        group = "unlabeled" if role == "train" and not mask else role
        name = self._get_relative_name(image)
        getattr(self, group).append(
            Example(name, image, mask, annotation_path=annotation_path, weak_labels=weak_labels)
        )

    def _get_relative_name(self, path: Path) -> str:
        return str(path).removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")

    def describe_pairs(self) -> list[str]:
        """Return a line for each image directory, with its first pair and the count of others."""
        examples_by_directory = defaultdict(list)
        for example in self.labeled_examples:
            examples_by_directory[example.name.rpartition("/")[0]].append(example)
        lines = []
        for first, *rest in examples_by_directory.values():
            image = self._get_relative_name(first.image)
            mask = self._get_relative_name(first.annotation_path or first.mask or Path())
            lines.append(f"{image} with {mask}" + f", and {len(rest):,} more there" * bool(rest))
        omitted_count = len(lines) - MAX_LISTED_DIRECTORIES
        if omitted_count <= 1:
            return lines
        return [*lines[:MAX_LISTED_DIRECTORIES], f"and pairs in {omitted_count:,} more directories"]

    @property
    def examples(self) -> list[Example]:
        return self.train + self.val + self.test + self.unlabeled

    @property
    def labeled_examples(self) -> list[Example]:
        return [example for example in self.examples if example.mask]

    @property
    def is_cityscapes(self) -> bool:
        return self.layout == "Cityscapes"
