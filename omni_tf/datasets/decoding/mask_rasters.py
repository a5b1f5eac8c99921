"""Decode the masks whose values, bands or nodata pixels Pillow would lose."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from omni_tf.datasets.decoding.bands import (
    MAX_PIXELS,
    MIN_IS_WHITE,
    PALETTE,
    RGB,
    TIFF_SIGNATURES,
    YCBCR,
    TooLargeError,
    read_nodata,
    read_stored_values,
    read_tiff_size,
    validate_dtype,
    wrap_codec_errors,
)
from omni_tf.datasets.decoding.tiff_pages import read_invalid_pixels
from omni_tf.runtime.files import read_file_header

INT32_MAX = 2**31 - 1
JPEG_COMPRESSION = 7
PILLOW_COMPRESSIONS = (2, 3, 4, 6)  # CCITT and old-style JPEG
SCALE_8_TO_16_BITS = 257


class MaskRaster(NamedTuple):
    values: np.ndarray  # of shape (H, W, bands), as stored
    orientation: int = 1  # EXIF
    has_alpha: bool = False
    nodata: float | None = None
    is_invalid: np.ndarray | None = None  # of shape (H, W), from a validity mask
    palette: bytes = b""
    page_count: int = 1
    is_min_white: bool = False
    is_lossy: bool = False


def read_mask_raster(path: Path) -> MaskRaster | None:
    """Read a TIFF or a file with several 16-bit bands. Return None if Pillow must decode it."""
    if read_file_header(path, 4) in TIFF_SIGNATURES:
        with wrap_codec_errors():
            return _read_mask_tiff(path)
    stored = read_stored_values(path, all_bands=True, apply_nodata=False)
    if not stored or stored[0].itemsize == 1:
        return None
    return MaskRaster(stored[0], stored[1], has_alpha=stored[0].shape[2] in (2, 4))


def _read_mask_tiff(path: Path) -> MaskRaster | None:
    """Read the pages as bands, ignoring the axis metadata that an image TIFF must follow."""
    import tifffile

    size, orientation = read_tiff_size(path)
    with tifffile.TiffFile(path, is_ome=False, is_mmstack=False, is_ndtiff=False) as file:
        all_pages: list[Any] = [page.aspage() for page in file.pages]
        first = all_pages[0]
        is_jpeg = first.compression == JPEG_COMPRESSION
        is_supported = first.photometric <= PALETTE or (first.photometric == YCBCR and is_jpeg)
        if not is_supported or first.compression in PILLOW_COMPRESSIONS:
            return None
        pages = [first] + [
            page
            for page in all_pages[1:]
            if page.shape == first.shape and not (page.is_mask or page.is_reduced)
        ]
        if len(pages) * first.size > 4 * MAX_PIXELS:
            raise TooLargeError
        values = np.stack([page.asarray() for page in pages])
        # tifffile saves an array of shape (H, W, bands) as H pages.
        is_bands_last = values.shape[:2] == size != (first.imagelength, first.imagewidth)
        if not is_bands_last:
            values = np.moveaxis(values, [1 + first.axes.index(axis) for axis in "YX"], (0, 1))
        has_palette = first.photometric == PALETTE and first.bitspersample <= 8
        return MaskRaster(
            values.reshape(*size, -1),
            orientation,
            has_alpha=bool(first.extrasamples and first.extrasamples[-1])
            or (first.photometric == RGB and first.samplesperpixel == 4),
            nodata=read_nodata(first),
            is_invalid=read_invalid_pixels(file, path, size),
            palette=(first.colormap.T >> 8).astype(np.uint8).tobytes() if has_palette else b"",
            page_count=1 if is_bands_last else len(pages),
            is_min_white=first.photometric == MIN_IS_WHITE,
            is_lossy=is_jpeg,
        )


def extract_invalid_pixels(raster: MaskRaster) -> tuple[np.ndarray, np.ndarray]:
    """Return the values with 0 at the pixels that cannot be a class, and where those pixels are.

    A nodata value that could be a class remains, since only the class list can decide that.
    """
    values, nodata = raster.values, raster.nodata
    validate_dtype(values.dtype)
    is_float = values.dtype.kind == "f"
    is_invalid = np.isnan(values).any(axis=2) if is_float else np.zeros(values.shape[:2], bool)
    if raster.is_invalid is not None:
        is_invalid |= raster.is_invalid
    if nodata is not None and not math.isnan(nodata):
        max_class_value = INT32_MAX - 1 if values.shape[2] in (1, 3) else 1
        if not (0 <= nodata <= max_class_value and nodata.is_integer()):
            # GDAL may write the lowest float32 with fewer digits than it has.
            is_extreme = is_float and abs(nodata) > 1e38
            is_nodata = np.abs(values) > 1e38 if is_extreme else values == nodata
            is_invalid |= is_nodata.all(axis=2)
    if is_invalid.any():
        values = np.where(is_invalid[..., None], values.dtype.type(0), values)
    if is_float and not np.all(np.isfinite(values) & (values == np.rint(values))):
        raise ValueError("it holds fractions; a mask holds whole numbers or colors")
    return values, is_invalid


def decode_one_hot(values: np.ndarray, has_alpha: bool) -> np.ndarray | None:
    """Return each pixel's active band from 1, or 0 for none. Return None if it is not one-hot.

    Three bands are left to be decoded as RGB, since only the class list distinguishes the two.
    """
    band_count, active_value = values.shape[2], values.max()
    if band_count in (1, 3) or active_value not in (0, 1, 255):
        return None
    if has_alpha and active_value != 1 and not values[..., :-1].any():
        return None  # black with an alpha band
    indices = np.zeros(values.shape[:2], np.int32)
    for index, band in enumerate(np.moveaxis(values, 2, 0), 1):
        is_active = band != 0
        if np.any(is_active & ((band != active_value) | (indices != 0))):
            return None
        indices[is_active] = index
    return indices


def convert_to_image(raster: MaskRaster) -> Image.Image:
    """Return a raster that is not one-hot as a Pillow image with the same labels."""
    values, alpha = raster.values, None
    if raster.page_count > 1 and (values.shape[2] != 3 or values.sum(axis=2).max() > 1):
        raise ValueError(f"it is a stack of {raster.page_count} pages; save each as a file")
    is_last_constant = values.shape[2] in (2, 4) and values[..., -1].min() == values.max() > 1
    if raster.has_alpha or is_last_constant:
        values, alpha = values[..., :-1], values[..., -1]
    if values.shape[2] not in (1, 3) or (alpha is not None and alpha.max() == 1 > alpha.min()):
        raise ValueError(
            f"it has {raster.values.shape[2]} bands, which are neither colors nor one-hot (at most "
            "one band set in each pixel); save one band of class numbers"
        )
    if values.shape[2] == 3 and values.dtype != np.uint8:
        values = _reduce_color_depth(values)
    if values.shape[2] == 1 and values.dtype not in (np.uint8, bool):
        return Image.fromarray(_clip_to_int32(values[..., 0]))
    image = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
    if raster.palette:
        image = Image.fromarray(values[..., 0].astype(np.uint8))
        image.putpalette(raster.palette)
    elif alpha is not None and values.dtype == np.uint8:
        image.putalpha(Image.fromarray(alpha != 0))
    return image


def _clip_to_int32(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float64) if values.dtype.kind == "f" else values
    return values.clip(-INT32_MAX, INT32_MAX - 1).astype(np.int32)


def _reduce_color_depth(values: np.ndarray) -> np.ndarray:
    """Return 8-bit colors, or a single band if all three are equal."""
    if values.min() >= 0 and values.max() <= 255:
        return values.astype(np.uint8)
    is_16_bit = values.min() >= 0 and values.max() <= 65535
    is_scaled = is_16_bit and not np.any(values % SCALE_8_TO_16_BITS)
    if not is_scaled and np.all(values == values[..., :1]):
        return values[..., :1]
    if is_16_bit:
        levels = np.flatnonzero(np.bincount(values.astype(np.uint16).ravel()))
        if is_scaled or len(np.unique(levels >> 8)) == len(levels):
            return (values.astype(np.uint16) >> 8).astype(np.uint8)
    raise ValueError("its colors do not fit in 8 bits a channel; save one band of class numbers")
