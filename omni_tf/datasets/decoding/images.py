"""Decode image files to arrays at a model's resolution.

Pillow reads palettes, 16 bits and EXIF, which TensorFlow does not.
"""

import re
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, ImageFileDirectory_v2, TiffImageFile

from omni_tf.config import Size, parse_size
from omni_tf.config.resolution.sizes import Geometry
from omni_tf.config.settings import Levels, Settings
from omni_tf.datasets.decoding.array_files import is_array_file, read_array_size
from omni_tf.datasets.decoding.bands import (
    MAX_PIXELS,
    TIFF_SIGNATURES,
    Raster,
    TooLargeError,
    is_standard_image,
    read_raster,
    read_stored_values,
    read_tiff_size,
    render_raster,
    validate_intensity_range,
)
from omni_tf.runtime.files import read_file_header

MAX_STRETCH = 1.05

THUMBNAIL_SIDE = 16
# The PNG text key under which a downscaled image records the size of its original.
ORIGINAL_SIZE_KEY = "omni-tf original size"
_T = Image.Transpose
AXIS_SWAPS = (_T.TRANSPOSE, _T.ROTATE_270, _T.TRANSVERSE, _T.ROTATE_90)
EXIF_TRANSPOSES = dict(
    enumerate((_T.FLIP_LEFT_RIGHT, _T.ROTATE_180, _T.FLIP_TOP_BOTTOM, *AXIS_SWAPS), 2)
)
# Their additional frames are previews, depth maps or layers. TIFF pages are classified separately.
STILL_FORMATS = ("MPO", "HEIF", "PSD", "TIFF")
DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError)


@dataclass(frozen=True)
class Resolution:
    size: Size | None  # None keeps the original size of every image
    resize: str = "bilinear"
    levels: Levels | None = None

    @classmethod
    def from_settings(cls, settings: Settings | Geometry) -> "Resolution":
        return cls(settings.size, settings.resize, settings.levels)

    def compute_working_size(self, original: Size) -> Size:
        """Return `original` scaled to fit `size`, or `size` itself if within MAX_STRETCH."""
        if self.size is None:
            return original
        scales = [
            side / original_side for side, original_side in zip(self.size, original, strict=True)
        ]
        if max(scales) <= MAX_STRETCH * min(scales):
            return self.size
        return max(1, round(original[0] * min(scales))), max(1, round(original[1] * min(scales)))

    def resize_image(self, image: Image.Image, working_size: Size) -> Image.Image:
        if self.resize == "nearest":
            return image.resize(working_size[::-1], Image.Resampling.NEAREST)
        return image.resize(working_size[::-1], Image.Resampling.BILINEAR, reducing_gap=1.0)


# MAX_PIXELS has a clearer error message, so Pillow's limit must not be lower.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

HAS_HEIC_SUPPORT = find_spec("pillow_heif") is not None

if HAS_HEIC_SUPPORT:
    import pillow_heif

    pillow_heif.register_heif_opener()


def describe_decoding_error(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        if not HAS_HEIC_SUPPORT and re.search(r"\.(heic|heif)\W*$", str(error), re.IGNORECASE):
            return "HEIC needs omni-tf's `heic` extra (pip install pillow-heif)"
        return "it is damaged or in an unsupported format; save it as PNG or JPEG"
    return str(error)


def open_image(path: Path) -> Image.Image:
    try:
        image = Image.open(path)
    except Image.DecompressionBombError:
        raise TooLargeError from None
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise TooLargeError
    if image.format not in STILL_FORMATS and getattr(image, "is_animated", False):
        with image:
            frame_count = getattr(image, "n_frames", 2)
            raise ValueError(f"it is a stack of {frame_count} frames; save each as a file")
    return image


def read_image_size(path: Path) -> Size:
    """Return the upright size, without decoding."""
    if is_array_file(path):
        return read_array_size(path)
    if path.suffix.lower() not in (".jpg", ".png") and read_file_header(path, 4) in TIFF_SIGNATURES:
        size, orientation = read_tiff_size(path)
        return (size[1], size[0]) if EXIF_TRANSPOSES.get(orientation) in AXIS_SWAPS else size
    with open_image(path) as image:
        return _get_oriented_size(_get_stored_size(image), image)


def _get_stored_size(image: Image.Image) -> Size:
    original = image.info.get(ORIGINAL_SIZE_KEY)
    return parse_size(original) if original else (image.height, image.width)


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose that the EXIF orientation of `image` requires, or None.

    Pillow's exif_transpose is not used, since it writes the EXIF back and fails on a faulty tag.
    """
    # Asked for EXIF that its header lacks, Pillow would decode a whole PNG to look for it.
    if "exif" not in image.info:
        return None
    return EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def _get_oriented_size(size: Size, image: Image.Image) -> Size:
    return (size[1], size[0]) if _get_exif_transpose(image) in AXIS_SWAPS else size


def apply_exif_orientation(file: Image.Image) -> Image.Image:
    if isinstance(file, TiffImageFile) and (page_count := _count_pages(file)) > 1:
        raise ValueError(f"it is a stack of {page_count} pages; save each as a file")
    file.load()
    transpose = _get_exif_transpose(file)
    return file if transpose is None else file.transpose(transpose)


def _count_pages(file: TiffImageFile) -> int:
    """Count the pages of the current page's size that are neither previews nor validity masks.

    Only the tags are read, since Pillow cannot seek to a mask page.
    """
    if not file.is_animated or file.fp is None:
        return 1
    position = file.fp.tell()
    file.fp.seek(0)
    header = file.fp.read(16)
    tags = ImageFileDirectory_v2(header if 43 in header[2:4] else header[:8])  # 43 marks BigTIFF
    page_count, visited_offsets = 0, {0}
    while tags.next not in visited_offsets:
        visited_offsets.add(tags.next)
        file.fp.seek(tags.next)
        tags.load(file.fp)
        has_same_size = all(tags.get(tag) == file.tag_v2[tag] for tag in (IMAGEWIDTH, IMAGELENGTH))
        page_count += has_same_size and not tags.get(ExifTags.Base.NewSubfileType, 0) & 0b101
    file.fp.seek(position)
    return page_count


class DecodedImage(NamedTuple):
    pixels: np.ndarray  # upright uint8 RGB at the working resolution
    size: Size  # of the original
    thumbnail: np.ndarray  # grey


class FullSizeImage(NamedTuple):
    image: Image.Image  # upright RGB
    size: Size  # of the original, if the file is downscaled
    nodata_mask: np.ndarray | None  # True where a pixel is transparent or has no data


def read_image(path: Path, resolution: Resolution) -> DecodedImage:
    image, size, _ = decode_file(path, resolution.levels)
    return resize_to_resolution(image, resolution, size)


def decode_file(path: Path, levels: Levels | None, validate_range: bool = False) -> FullSizeImage:
    """Decode at full size, since JPEG's reduced decoding differs from resizing the array."""
    if is_array_file(path) and (raster := read_raster(path, all_bands=True)):
        return decode_raster(raster, levels, validate_range)
    if read_file_header(path, 4) in TIFF_SIGNATURES and (
        raster := _read_raster_for_levels(path, levels)
    ):
        transpose = EXIF_TRANSPOSES.get(raster.orientation)
        return decode_raster(raster, levels, validate_range, transpose)
    with open_image(path) as file:
        if file.format in ("PNG", "JPEG2000") and (raster := _read_raster_for_levels(path, levels)):
            return decode_raster(raster, levels, validate_range, _get_exif_transpose(file))
        size = _get_stored_size(file)
        decoded = decode_pillow_image(file, levels, validate_range)
        return decoded._replace(size=_get_oriented_size(size, file))


def _read_raster_for_levels(path: Path, levels: Levels | None) -> Raster | None:
    """Return the stored values, or None to use Pillow's conversion, as runs without levels do."""
    if levels:
        return read_raster(path, bool(levels.bands))
    raster = read_raster(path, False)
    is_rgb_or_grey = raster and is_standard_image(raster.select_values(False))
    return raster if is_rgb_or_grey else None


def decode_raster(
    raster: Raster,
    levels: Levels | None,
    validate_range: bool,
    transpose: Image.Transpose | None = None,
) -> FullSizeImage:
    pixels, nodata_mask = render_raster(raster, levels or Levels())
    # A stored run may hold the range of MinIsWhite values that were not inverted.
    if levels and (validate_range or raster.is_min_white):
        validate_intensity_range(raster, levels, nodata_mask)
    image = Image.fromarray(pixels)
    if transpose is not None:
        image = image.transpose(transpose)
        nodata_mask = np.asarray(Image.fromarray(nodata_mask).transpose(transpose))
    size = image.height, image.width
    return FullSizeImage(image, size, nodata_mask if nodata_mask.any() else None)


def decode_pillow_image(
    file: Image.Image, levels: Levels | None, validate_range: bool
) -> FullSizeImage:
    image = apply_exif_orientation(file)
    if _has_high_bit_depth(image) or (levels and levels.bands):  # convert() would clip at 255
        values = _extract_values(image, bool(levels and levels.bands))
        color_key = image.info.get("transparency") if _has_high_bit_depth(image) else None
        bit_depth = None if levels or image.mode == "F" else 16
        raster = Raster(values, 1, values.shape[2] == 4, color_key, None, bit_depth)
        return decode_raster(raster, levels, validate_range)
    nodata_mask = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        nodata_mask = np.asarray(image.getchannel("A")) == 0
    return FullSizeImage(_to_rgb(image), (image.height, image.width), nodata_mask)


def resize_to_resolution(image: Image.Image, resolution: Resolution, size: Size) -> DecodedImage:
    """Resize an RGB image to the working resolution."""
    working_size = resolution.compute_working_size(size)
    bilinear = Resolution(working_size).resize_image(image, working_size)
    pixels = np.asarray(
        resolution.resize_image(image, working_size) if resolution.resize == "nearest" else bilinear
    )
    grey = bilinear.convert("L").convert("F")
    thumbnail = grey.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    return DecodedImage(pixels, size, np.asarray(thumbnail).astype(np.float16))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "P":
        image = image.convert("RGBA")  # Pillow warns on going straight to RGB with transparency
    return image if image.mode == "RGB" else image.convert("RGB")


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _extract_values(image: Image.Image, all_bands: bool) -> np.ndarray:
    is_stored = (
        _has_high_bit_depth(image) or image.mode == "L" or (image.mode == "RGBA" and all_bands)
    )
    return np.atleast_3d(np.asarray(image if is_stored else _to_rgb(image)))


def read_values(path: Path, all_bands: bool) -> np.ndarray | None:
    """Return what `Levels` apply to, as (H, W, bands), or None for a standard 8-bit image."""
    if stored := read_stored_values(path, all_bands):
        is_standard = is_array_file(path) and is_standard_image(stored[0])
        return None if is_standard and not all_bands else stored[0]
    with open_image(path) as file:
        if not (all_bands or _has_high_bit_depth(file)):
            return None
        return _extract_values(apply_exif_orientation(file), all_bands)
