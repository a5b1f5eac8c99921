"""Scientific images: more than 8 bits a value, or other bands than red, green and blue.

Pillow would cut their values to the top 8 bits and drop bands, so tifffile and imagecodecs read
them. A run's `Levels` then map them to the 8-bit RGB that every network takes.
"""

import logging
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from omni_tf.config import Range, Size
from omni_tf.config.settings import Levels
from omni_tf.datasets.decoding.array_files import is_array_file, read_array_file
from omni_tf.datasets.decoding.bit_depth import convert_to_uint8
from omni_tf.datasets.decoding.tiff_pages import (
    find_image_series,
    get_declared_bit_depth,
    read_invalid_pixels,
)
from omni_tf.runtime.files import read_file_header

MAX_PIXELS = 250_000_000
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG_DEPTH_OFFSET = 24  # of the bit depth in a PNG file; the color type follows
PNG_16_BIT_MULTIBAND = (b"\x10\2", b"\x10\4", b"\x10\6")  # RGB, grey with alpha, and RGBA
CLIPPED_PERCENT = 0.1  # at either end, so that a few hot pixels do not set the range
MAX_MEASURED_PIXELS = 250_000
SCALE_MISMATCH_FACTOR = 2
JP2_SIGNATURE, JPEG2000_CODESTREAM = b"\0\0\0\x0cjP  ", b"\xff\x4f\xff\x51"
PHOTOMETRIC, ORIENTATION, NO_DATA = 262, 274, 42113  # TIFF tags
MIN_IS_WHITE, MIN_IS_BLACK, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6  # values of PHOTOMETRIC
# Those in Pillow's wheels: none, CCITT, LZW, JPEG, Deflate, PackBits, ThunderScan, LZMA and Zstd.
PILLOW_COMPRESSIONS = (*range(1, 9), 32771, 32773, 32809, 32946, 34925, 50000)

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # fatal problems raise exceptions


class TooLargeError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it exceeds the limit of {MAX_PIXELS:,} pixels; cut it into tiles")


class BandsError(ValueError):
    """An image's band count does not match --bands."""


class Raster(NamedTuple):
    """The stored values of a file, with the metadata that says how to interpret them."""

    values: np.ndarray  # (H, W, bands), including alpha
    orientation: int = 1  # as in EXIF
    has_alpha: bool = False  # whether the last band is alpha
    nodata: float | None = None
    invalid: np.ndarray | None = None  # (H, W), True where a validity mask excludes the pixel
    bit_depth: int | None = None  # declared by the file, if below 16
    is_min_white: bool = False
    colormap: np.ndarray | None = None  # uint8 RGB by palette index

    def select_values(self, all_bands: bool) -> np.ndarray:
        return self.values[..., :-1] if self.has_alpha and not all_bands else self.values


def read_stored_values(
    path: Path, all_bands: bool = False, apply_nodata: bool = True
) -> tuple[np.ndarray, int] | None:
    """Return values of shape (H, W, bands) and the EXIF orientation, or None if Pillow suffices.

    Without `all_bands`, alpha is dropped and a stack of pages is rejected. With `apply_nodata`,
    the values are intensities, with missing ones as NaN (0 in uint8). Without it, they are
    returned as stored.
    """
    if not (raster := read_raster(path, all_bands, apply_nodata)):
        return None
    if not apply_nodata:
        return raster.select_values(all_bands), raster.orientation
    values = _get_intensities(raster, all_bands)
    missing = _find_missing_values(raster, all_bands)
    if raster.invalid is not None:
        missing = missing | raster.invalid[..., None]
    if raster.has_alpha and not all_bands and values.dtype != np.uint8:
        missing = missing | (raster.values[..., -1:] == 0)
    if missing.any():
        values = np.where(missing, 0 if values.dtype == np.uint8 else np.float32("nan"), values)
    return values, raster.orientation


def read_raster(path: Path, all_bands: bool, apply_nodata: bool = True) -> Raster | None:
    """Return the stored values of a file, or None if Pillow reads it without loss."""
    if is_array_file(path):
        values = read_array_file(path)
        return Raster(values * np.uint8(255) if values.dtype == bool else values)
    header = read_file_header(path, PNG_DEPTH_OFFSET + 2)
    if header.startswith(TIFF_SIGNATURES):
        with _open_tiff(path) as (file, all_series):
            return _read_tiff(file, all_series, path, all_bands, apply_nodata)
    if header.startswith(b"\x89PNG") and header[PNG_DEPTH_OFFSET:] in PNG_16_BIT_MULTIBAND:
        import imagecodecs

        with wrap_codec_errors():
            if math.prod(np.frombuffer(header[16:PNG_DEPTH_OFFSET], ">u4").tolist()) > MAX_PIXELS:
                raise TooLargeError
            values = imagecodecs.png_decode(path.read_bytes())
        return Raster(values, has_alpha=values.shape[2] in (2, 4))
    if header.startswith((JP2_SIGNATURE, JPEG2000_CODESTREAM)):
        with wrap_codec_errors():
            return _read_jpeg2000(path.read_bytes())
    return None


def _read_jpeg2000(content: bytes) -> Raster | None:
    """Decode a file with several bands of over 8 bits, which Pillow would reduce to 8."""
    import imagecodecs

    width, height, left, top, band_count, precision = struct.unpack_from(
        ">8x4I16xHB", content, content.index(JPEG2000_CODESTREAM)
    )
    bit_depth = (precision & 0x7F) + 1  # the top bit marks signed values
    if bit_depth <= 8 or band_count == 1:
        return None
    if (width - left) * (height - top) > MAX_PIXELS:
        raise TooLargeError
    values = imagecodecs.jpeg2k_decode(content, planar=False)
    has_alpha = band_count in (2, 4) and is_alpha_band(values[..., -1])
    return Raster(values, has_alpha=has_alpha, bit_depth=bit_depth if bit_depth < 16 else None)


def read_tiff_size(path: Path) -> tuple[Size, int]:
    """Return the stored size and its EXIF orientation, without decoding."""
    with _open_tiff(path) as (_, (series, *_)):
        height, width = (series.shape[axis] for axis in _get_image_axes(series))
        return (height, width), series.keyframe.tags.valueof(ORIENTATION, 1)


@contextmanager
def wrap_codec_errors() -> Iterator[None]:
    """Convert the exceptions of image codecs to ValueError."""
    try:
        yield
    except (ValueError, OSError, MemoryError):
        raise
    except Exception as error:  # each codec has different exception types
        raise ValueError(f"it is damaged ({error!r})") from error


@contextmanager
def _open_tiff(path: Path) -> Iterator[tuple[Any, list[Any]]]:
    import tifffile

    # By default, tifffile joins all files of an OME or Micro-Manager acquisition into one series.
    single_file = {"_multifile": False, "is_mmstack": False, "is_ndtiff": False}
    with wrap_codec_errors(), tifffile.TiffFile(path, **single_file) as file:
        all_series = find_image_series(file)
        first = all_series[0]
        pixel_count = math.prod(first.shape[axis] for axis in _get_image_axes(first))
        if pixel_count > MAX_PIXELS or sum(series.size for series in all_series) > 4 * MAX_PIXELS:
            raise TooLargeError
        yield file, all_series


def _get_image_axes(series: Any) -> list[int]:
    """Return the height and width axes. By default, tifffile saves (H, W, bands) as H pages."""
    is_bands_last = series.axes == "QYX" and series.shape[2] < min(series.shape[:2]) / 2
    return [0, 1] if is_bands_last else [series.axes.index(axis) for axis in "YX"]


def _get_extra_axes(series: Any) -> dict[str, int]:
    """Return the length of each axis besides height and width, unless it is 1."""
    axes = _get_image_axes(series)
    return {
        series.axes[n]: size for n, size in enumerate(series.shape) if n not in axes and size > 1
    }


def _validate_stack(all_series: Sequence[Any], all_bands: bool) -> None:
    """Raise unless the pages form one image, or `all_bands` is set and each page is one band."""
    extra_axes = [_get_extra_axes(series) for series in all_series]
    is_appended = len(all_series) > 1
    are_bands = all(len(axes) <= 1 and not (is_appended and "S" in axes) for axes in extra_axes)
    are_bands &= len({(s.keyframe.shape, s.dtype) for s in all_series}) == 1
    is_stack = is_appended or not extra_axes[0].keys() <= set("SCX")
    if not are_bands or (is_stack and not all_bands):
        hint = ", or choose among them with --bands when you train" if are_bands else ""
        page_count = sum(
            math.prod(n for axis, n in axes.items() if axis != "S") for axes in extra_axes
        )
        raise ValueError(f"it is a stack of {page_count} pages; save each as a file{hint}")


def _read_tiff(
    file: Any, all_series: Sequence[Any], path: Path, all_bands: bool, apply_nodata: bool
) -> Raster | None:
    _validate_stack(all_series, all_bands)
    series = all_series[0]
    page, extra_axes = series.keyframe, _get_extra_axes(series)
    height, width = (series.shape[axis] for axis in _get_image_axes(series))
    nodata = read_nodata(page) if apply_nodata else None
    invalid = read_invalid_pixels(file, path, (height, width)) if apply_nodata else None
    is_grey, is_rgb = page.photometric in (MIN_IS_WHITE, MIN_IS_BLACK), page.photometric == RGB
    is_standard = (
        page.bitspersample <= 8 and series.dtype.kind in "bu" and extra_axes.keys() <= {"S"}
    )
    is_standard &= len(all_series) == 1 and math.prod(extra_axes.values()) == (3 if is_rgb else 1)
    is_pillow_readable = page.compression in PILLOW_COMPRESSIONS and page.index == 0
    if is_pillow_readable and (is_standard or not (is_grey or is_rgb)):
        if nodata is None and invalid is None:
            return None
        if page.photometric not in (MIN_IS_WHITE, MIN_IS_BLACK, RGB, PALETTE):
            with Image.open(path) as source:  # which converts the color space
                return Raster(np.asarray(source.convert("RGB")), nodata=nodata, invalid=invalid)
    validate_dtype(series.dtype)
    arrays = [
        np.moveaxis(item.asarray(), _get_image_axes(item), (0, 1)).reshape(height, width, -1)
        for item in all_series
    ]
    values = np.concatenate(arrays, axis=2) if len(arrays) > 1 else arrays[0]
    if page.photometric == CMYK:
        cmyk = convert_to_uint8(values[..., :4]).tobytes()
        values = np.asarray(Image.frombytes("CMYK", (width, height), cmyk).convert("RGB"))
    declares_alpha = (
        page.extrasamples[-1] != 0 if page.extrasamples else is_rgb and values.shape[2] == 4
    )
    colormap = None
    if page.photometric == PALETTE:  # entries have 16 bits, though some writers store 8
        colormap = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
    return Raster(
        values,
        page.tags.valueof(ORIENTATION, 1),
        declares_alpha and page.photometric != CMYK and is_alpha_band(values[..., -1]),
        nodata,
        invalid,
        get_declared_bit_depth(page),
        page.photometric == MIN_IS_WHITE and PHOTOMETRIC in page.tags,
        colormap,
    )


def read_nodata(page: Any) -> float | None:
    """Return the value of a TIFF page's GDAL_NODATA tag, which may have a decimal comma."""
    text = page.tags.valueof(NO_DATA)
    return float(text.replace(",", ".")) if text else None


def validate_dtype(dtype: np.dtype) -> None:
    if dtype.kind not in "buif":
        raise ValueError(f"it holds values of the type {dtype}")


def _get_intensities(raster: Raster, all_bands: bool) -> np.ndarray:
    """Return the values with the palette applied, and with higher values brighter."""
    values, bit_depth = raster.select_values(all_bands), raster.bit_depth
    if raster.colormap is not None:
        return raster.colormap[values[..., 0].astype(np.intp)]
    if values.dtype.kind in "bu" and values.itemsize == 1:
        values = convert_to_uint8(values, bit_depth) if bit_depth and bit_depth < 8 else values
        return ~values if raster.is_min_white else values
    if not raster.is_min_white:
        return values
    if values.dtype.kind == "f":
        return 1 - values
    return 2**bit_depth - 1 - values if bit_depth and values.dtype.kind == "u" else ~values


def _find_missing_values(raster: Raster, all_bands: bool) -> np.ndarray:
    """Return where each band is NaN or equals the nodata value."""
    values = raster.select_values(all_bands)
    missing = np.isnan(values) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
    if raster.nodata is not None:
        with np.errstate(over="ignore"):  # the tag may lie outside the range of float32
            missing |= values == raster.nodata
    return missing


def render_raster(raster: Raster, levels: Levels) -> tuple[np.ndarray, np.ndarray]:
    """Return 8-bit RGB, and a mask of the pixels that are transparent or have no data.

    A pixel has no data only if all its selected bands lack it: with nodata=255, a saturated red
    is still a color.
    """
    all_bands, band_count = bool(levels.bands), raster.values.shape[2]
    missing = _find_missing_values(raster, all_bands)
    if all_bands and max(levels.bands) <= band_count:
        missing = select_bands(missing, levels.bands)
    nodata_mask = missing.all(axis=2)
    if raster.invalid is not None:
        nodata_mask |= raster.invalid
    if raster.values.dtype != np.uint8 and raster.colormap is None and not levels.ranges:
        values = raster.select_values(all_bands)
        is_ignored = nodata_mask[..., None] | _find_missing_values(raster, all_bands)
        values = np.where(is_ignored, values.dtype.type(0), values)
        values = convert_to_uint8(values, raster.bit_depth)
        pixels = render_rgb(~values if raster.is_min_white else values, levels)
    else:
        pixels = render_rgb(_get_intensities(raster, all_bands), levels)
    pixels[nodata_mask] = 0
    if raster.has_alpha and band_count not in levels.bands:
        nodata_mask |= raster.values[..., -1] == 0
    return pixels, nodata_mask


def validate_intensity_range(raster: Raster, levels: Levels, nodata_mask: np.ndarray) -> None:
    """Raise if an image of over 8 bits has another scale than the training images.

    It would render as all white or all black. A uniform image is not evidence of another scale.
    """
    if not levels.ranges or raster.values.itemsize == 1:
        return
    subsampled = raster._replace(values=_sample_pixels(raster.values))
    sample = _get_intensities(subsampled, bool(levels.bands))
    values = select_bands(sample, levels.bands)[~_sample_pixels(nodata_mask)]
    if not (values := values[np.isfinite(values)]).size:
        return
    low, high = min(low for low, _ in levels.ranges), max(high for _, high in levels.ranges)
    minimum, median, maximum = np.percentile(values, [0, 50, 100]).tolist()
    is_too_high = median > high * SCALE_MISMATCH_FACTOR > 0
    is_normalized = values.dtype.kind == "f" and maximum <= 1 and high >= 255
    is_too_low = is_normalized or maximum < min(low, high / SCALE_MISMATCH_FACTOR)
    if minimum < maximum and (is_too_high or is_too_low):
        raise ValueError(
            f"its values range from {minimum:g} to {maximum:g}, and those of the training images "
            f"from {low:g} to {high:g}. Save it with their bit depth and units"
        )


def is_alpha_band(band: np.ndarray) -> bool:
    """Return whether `band` is mostly 0 or its maximum; writers also tag infrared as alpha."""
    sample = _sample_pixels(band)
    return bool(np.mean((sample == sample.max()) | ~(sample > 0)) >= 0.5)


def _sample_pixels(values: np.ndarray) -> np.ndarray:
    step = math.isqrt(values.shape[0] * values.shape[1] // MAX_MEASURED_PIXELS) + 1
    return values[::step, ::step]


def is_standard_image(values: np.ndarray) -> bool:
    return values.dtype == np.uint8 and values.shape[2] in (1, 3)


def select_bands(values: np.ndarray, bands: Sequence[int]) -> np.ndarray:
    band_count = values.shape[2]
    if bands and max(bands) > band_count:
        raise BandsError(f"it has {band_count} bands, and --bands asks for band {max(bands)}")
    if not bands and band_count > 3:
        raise BandsError(
            f"it has {band_count} bands, and a network takes up to three. Choose them when you "
            "train, as in --bands 1 2 3"
        )
    return values[..., np.subtract(bands, 1)] if bands else values


def compute_levels(images: Iterator[np.ndarray], bands: Sequence[int]) -> Levels:
    """Return the intensity ranges of `images`: one for each of `bands`, or one for all."""
    bounds, band_count, fits_uint8 = [], 0, True
    for values in images:
        selected = select_bands(_sample_pixels(values), bands)
        band_count = max(band_count, values.shape[2])
        if values.dtype != np.uint8:
            channels = np.moveaxis(selected, 2, 0) if bands else [selected]
            finite = [channel[np.isfinite(channel)].astype(np.float64) for channel in channels]
            if all(map(len, finite)):
                bounds.append([_compute_bounds(channel) for channel in finite])
                is_integer = values.dtype.kind != "f"
                fits_uint8 &= is_integer and all(0 <= p.min() <= p.max() <= 255 for p in finite)
    ranges: list[Range] = []
    for band_bounds in zip(*bounds, strict=True):
        low, high = min(low for low, _ in band_bounds), max(high for _, high in band_bounds)
        ranges.append((0.0, 255.0) if fits_uint8 else (low, high if high > low else low + 1))
    count = band_count if bands or ranges or band_count == 2 else 0
    return Levels(tuple(bands), tuple(ranges), count)


def _compute_bounds(values: np.ndarray) -> Range:
    low, high = np.percentile(values, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT]).tolist()
    return low, high if high > low else float(values.max())


def render_rgb(values: np.ndarray, levels: Levels) -> np.ndarray:
    """Return 8-bit RGB. A single band becomes grey, and two leave blue empty."""
    band_count, is_8_bit = values.shape[2], values.dtype == np.uint8
    # An 8-bit grey or RGB image in such a run, as `suggest` exports it, is already rendered.
    if not (is_standard_image(values) and (levels.ranges or band_count != levels.count)):
        if levels.bands and levels.count not in (0, band_count):
            raise BandsError(
                f"it has {band_count} bands, and the training images have {levels.count}"
            )
        values = select_bands(values, levels.bands)
    if not (is_8_bit or levels.ranges):
        values, is_8_bit = convert_to_uint8(values), True
    pixels = np.zeros((*values.shape[:2], 3), np.uint8)
    for band, channel in enumerate(np.moveaxis(values, 2, 0)):
        if not is_8_bit:
            low, high = levels.ranges[band % len(levels.ranges)]
            scaled = (channel.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low))
            channel = np.rint(np.nan_to_num(scaled).clip(0, 255))
        destination = slice(None) if values.shape[2] == 1 else slice(band, band + 1)
        pixels[..., destination] = channel[..., None]
    return pixels
