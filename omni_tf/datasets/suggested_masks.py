"""Detect the masks that `suggest` exported and that were imported again without corrections.

Each file name contains a hash of the suggested mask, which identifies an unedited one. CVAT
converts masks to polygons by default, and those must be compared with the stored suggestion.
"""

import hashlib
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from omni_tf.datasets.classes import BACKGROUND, VOID, ClassTable, normalize_name
from omni_tf.datasets.samples import Sample
from omni_tf.runtime.files import ZIP_ERRORS, compute_file_digest, get_cache_root, write_atomically
from omni_tf.runtime.messages import format_truncated_list

LABELMAP_NAME, MASK_DIRECTORY = "labelmap.txt", "SegmentationClass/"  # in the zip for CVAT
SUGGESTIONS_DIRECTORY = ".guesses"  # in the run directory
# Polygons shift about a quarter of the pixels along the outlines, by up to three pixels.
MIN_SHIFTED_FRACTION, MAX_SHIFT, MAX_ARTIFACT_AREA = 0.1, 3, 8
TAG_PATTERN = re.compile(r"_guess-([0-9a-f]{10})")


def compute_suggestion_tag(labels: np.ndarray, names: Sequence[str]) -> str:
    """Return a file name tag with a digest of `labels` that is invariant to class order."""
    digest = hashlib.sha256()
    present = [n for n in np.unique(labels).tolist() if n < len(names)]
    for name, index in sorted((normalize_name(names[n]), n) for n in present):
        digest.update(name.encode() + np.packbits(labels == index).tobytes())
    return f"_guess-{digest.hexdigest()[:10]}"


def is_suggested(name: str) -> bool:
    return bool(TAG_PATTERN.search(name))


def store_suggested_masks(archive: Path, run_directory: Path) -> None:
    """Copy the masks of `archive` to the run and the cache, since the user may delete it."""
    for directory in run_directory / SUGGESTIONS_DIRECTORY, get_cache_root() / "guesses":
        with (
            write_atomically(directory / f"{compute_file_digest(archive)}.zip") as temporary_path,
            zipfile.ZipFile(archive) as source,
            zipfile.ZipFile(temporary_path, "w") as destination,
        ):
            for name in source.namelist():
                if name.startswith((LABELMAP_NAME, MASK_DIRECTORY)):
                    destination.writestr(name, source.read(name))


class SuggestedMasks:
    """The masks that `suggest` has exported, in the cache or in `archives`.

    `is_unedited` holds the results of previous comparisons, by the digest of the mask file.
    """

    def __init__(
        self, archives: Iterable[Path] = (), is_unedited: Mapping[str, bool] | None = None
    ) -> None:
        self._archives, self._is_unedited = archives, is_unedited or {}

    @cached_property
    def _members(self) -> dict[str, tuple[Path, str]]:
        members = {}
        for path in [*self._archives, *get_cache_root().glob("guesses/*.zip")]:
            with suppress(*ZIP_ERRORS), zipfile.ZipFile(path) as archive:
                for name in archive.namelist():
                    if name.startswith(MASK_DIRECTORY) and (match := TAG_PATTERN.search(name)):
                        members[match[0]] = path, name
        return members

    def find_unedited(
        self, samples: Iterable[Sample], classes: ClassTable, notes: list[str], problems: list[str]
    ) -> list[Sample]:
        """Return the samples with unedited masks, and add undecidable ones to `problems`."""
        unedited, unresolved, background = [], [], classes.find_indices([BACKGROUND])[0] or 0
        for sample in samples:
            if not (sample.ground_truth and (match := TAG_PATTERN.search(sample.name))):
                continue
            is_unedited = self._is_unedited.get(sample.ground_truth.digests[0])
            if is_unedited is None:
                labels = sample.ground_truth.read_full_size()
                if compute_suggestion_tag(labels, classes.names) == match[0]:
                    is_unedited = True
                elif (suggested := self._read_mask(match[0], classes)) is None:
                    unresolved.append(sample.name)
                elif suggested.shape == labels.shape:
                    is_unedited = _is_polygonized(suggested, labels, background)
            if is_unedited:
                unedited.append(sample)
        if unedited:
            names = format_truncated_list([sample.name for sample in unedited], 3)
            notes.append(
                f"{len(unedited)} masks came back unchanged from `suggest`. They are a model's "
                f"predictions, so their images count as unlabeled: {names}"
            )
        if unresolved:
            problems.append(
                f"Cannot tell whether the masks of {format_truncated_list(unresolved, 3)} were "
                "corrected, since the masks that `suggest` exported are not found. Give the run "
                "that suggested them as --from, or put its to_label.zip in this run's directory. "
                "To confirm that a mask is correct, remove _guess- from its name and from its "
                "image's."
            )
        return unedited

    def _read_mask(self, tag: str, classes: ClassTable) -> np.ndarray | None:
        with suppress(*ZIP_ERRORS):
            path, member = self._members[tag]
            with zipfile.ZipFile(path) as archive, archive.open(member) as file:
                lines = archive.read(LABELMAP_NAME).decode().splitlines()[1:]
                indices = classes.find_indices([line.split(":")[0] for line in lines])
                table = np.array([VOID if index is None else index for index in indices], np.uint8)
                suggested = table[np.asarray(Image.open(file))]
            return suggested if compute_suggestion_tag(suggested, classes.names) == tag else None
        return None


def _is_polygonized(suggested: np.ndarray, labels: np.ndarray, background: int) -> bool:
    """Return whether `labels` is `suggested` with each region redrawn as a polygon.

    That moves the outlines by a pixel or so, drops specks and thin lines, and fills holes.
    """
    from scipy import ndimage

    changed = suggested != labels
    boundaries = ndimage.maximum_filter(suggested, 3) != ndimage.minimum_filter(suggested, 3)
    if boundaries.any() and changed[boundaries].mean() < MIN_SHIFTED_FRACTION:
        return False  # the outlines are exact, so any difference is a correction

    def dilate_mask(pixels: np.ndarray) -> np.ndarray:
        return ndimage.maximum_filter(pixels, 2 * MAX_SHIFT + 1)

    unexplained, filled = np.zeros_like(changed), np.zeros_like(changed)
    for index in np.setdiff1d(np.union1d(suggested[changed], labels[changed]), background):
        before, after = suggested == index, labels == index
        filled |= after & ndimage.binary_fill_holes(before)
        eroded = ndimage.minimum_filter(before, MAX_SHIFT + 1)
        unexplained |= (after & ~dilate_mask(before)) | (eroded & ~dilate_mask(after))
    unexplained &= ~filled
    components = ndimage.label(unexplained, np.ones((3, 3)))[0]
    return int(np.bincount(components[unexplained], minlength=1).max()) <= MAX_ARTIFACT_AREA
