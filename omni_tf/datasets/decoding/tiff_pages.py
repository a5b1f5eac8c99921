"""Classify the pages of a tifffile.TiffFile: image data, previews and validity masks."""

import re
from pathlib import Path
from typing import Any

import numpy as np

MAX_SAMPLE_VALUE_TAG = 281
MASK_PHOTOMETRIC = 4


def _is_mask(page: Any) -> bool:
    return page.is_mask or page.photometric == MASK_PHOTOMETRIC


def find_image_series(file: Any) -> list[Any]:
    """Return the series that hold image data, without masks, overviews and thumbnails.

    Each page that was appended to a file is a separate series. Not every writer flags its
    thumbnails, so a later series with fewer pixels than the first counts as one.
    """

    def count_pixels(series: Any) -> int:
        return series.keyframe.imagelength * series.keyframe.imagewidth

    images = [series for series in file.series if not _is_mask(series.keyframe)] or file.series
    images = [series for series in images if not series.keyframe.is_reduced] or images[:1]
    return [series for series in images if count_pixels(series) >= count_pixels(images[0])]


def find_mask_sidecar(path: Path) -> Path | None:
    """Return the external validity mask that GDAL has stored beside a TIFF, if any."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return None
    sidecar = path.with_name(f"{path.name}.msk")
    return sidecar if sidecar.exists() else None


def read_invalid_pixels(file: Any, path: Path, shape: tuple[int, int]) -> np.ndarray | None:
    """Return where GDAL's validity mask is 0. An internal mask precedes a sidecar, as in GDAL."""
    import tifffile

    masks = (series.keyframe for series in file.series if _is_mask(series.keyframe))
    if (page := next((page for page in masks if page.shape == shape), None)) is not None:
        return page.asarray() == 0
    if sidecar := find_mask_sidecar(path):
        valid = tifffile.imread(sidecar, key=0)
        if valid.shape == shape:
            return valid == 0
    return None


def get_declared_bit_depth(page: Any) -> int | None:
    """Return the number of significant bits, unless the page only declares its storage type."""
    significant_bits = re.search(r'SignificantBits="(\d+)"', page.description)  # OME-XML
    depths = (
        page.bitspersample,
        int(np.max(page.tags.valueof(MAX_SAMPLE_VALUE_TAG, 0))).bit_length(),
        int(significant_bits[1]) if significant_bits else 0,
    )
    return min((depth for depth in depths if 0 < depth < 16), default=None)
