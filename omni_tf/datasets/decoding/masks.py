"""Decode masks to arrays of pixel codes, and operate on arrays of labels."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION

from omni_tf.config import Size
from omni_tf.datasets.classes import VOID, ClassTable, Color
from omni_tf.datasets.decoding.array_files import is_array_file, read_array_file
from omni_tf.datasets.decoding.images import (
    EXIF_TRANSPOSES,
    Resolution,
    apply_exif_orientation,
    open_image,
)
from omni_tf.datasets.decoding.mask_rasters import (
    INT32_MAX,
    MaskRaster,
    convert_to_image,
    decode_one_hot,
    extract_invalid_pixels,
    read_mask_raster,
)

MAX_MASK_CODES = 4096
# The grey levels between these cannot be black or white with compression noise.
DARK_THRESHOLD, BRIGHT_THRESHOLD = 32, 224
MAX_TINT = 24  # of a black and white mask that was saved as a color JPEG
JPEG_MASK_MESSAGE = "JPEG blurs the labels of a mask; export the masks as PNG"

CHUNK_SIZE = 1 << 20


class PixelCode(NamedTuple):
    """A distinct pixel value in a mask. The data set's encoding maps it to a class."""

    value: int | None  # the grey level or palette index
    color: Color | None
    pixel_count: int
    is_area: bool = False  # whether a grey between black and white fills more than edges
    is_lossy: bool = False  # whether JPEG may have changed it
    is_nodata: bool = False  # whether the file marks it as missing; void unless it is a class

    @property
    def grey(self) -> int | None:
        return self.color[0] if self.color and len(set(self.color)) == 1 else None


def read_mask(path: Path, resolution: Resolution) -> tuple[np.ndarray, Size, list[PixelCode]]:
    """Return each pixel's index into the codes, the mask's original size, and the codes."""
    return _index_pixels(*_decode_mask_file(path), resolution)


def encode_mask(
    labels: np.ndarray, resolution: Resolution
) -> tuple[np.ndarray, Size, list[PixelCode]]:
    """Return what `read_mask` returns, for an array of class indices."""
    return _index_pixels(*_decode_class_indices(labels), resolution)


def _index_pixels(
    mask: Image.Image, codes: dict[int, PixelCode], resolution: Resolution
) -> tuple[np.ndarray, Size, list[PixelCode]]:
    size = (mask.height, mask.width)
    working_size = resolution.compute_working_size(size)
    resized = np.asarray(mask.resize(working_size[::-1], Image.Resampling.NEAREST))
    keys = np.array(list(codes))
    indices = np.arange(len(keys), dtype=np.uint8 if len(keys) <= 256 else np.uint16)
    if resized.ndim == 3:
        resized = _pack_rgb(resized)
    if resized.dtype == np.uint8:
        table = np.zeros(256, np.uint8)
        table[keys] = indices
        return table[resized], size, list(codes.values())
    # Row by row, since searchsorted returns eight bytes per pixel.
    rows = [indices[keys.searchsorted(row)] for row in resized]
    return np.array(rows), size, list(codes.values())


def _decode_mask_file(path: Path) -> tuple[Image.Image, dict[int, PixelCode]]:
    if is_array_file(path):
        return _decode_class_indices(read_array_file(path))
    if raster := read_mask_raster(path):
        return _decode_raster(raster)
    with open_image(path) as file:
        is_lossy, is_inverted = file.format in ("JPEG", "MPO"), _is_inverted(file)
        image = apply_exif_orientation(file)
        if image.mode in ("LA", "RGBA") and (one_hot := _decode_one_hot_image(image)):
            return one_hot
        return _decode_image(image, is_lossy, is_inverted)


def _decode_class_indices(labels: np.ndarray) -> tuple[Image.Image, dict[int, PixelCode]]:
    has_one_band = labels.ndim >= 2 and labels.shape[2:] in ((), (1,))
    if not has_one_band or labels.dtype.kind not in "bui":
        raise ValueError(
            f"a mask must hold integers in the shape (H, W); got {labels.dtype} in {labels.shape}"
        )
    if labels.min() < 0 or labels.max() > VOID:
        raise ValueError(
            f"a mask must hold class indices from 0, and {VOID} for void; got values from "
            f"{labels.min()} to {labels.max()}"
        )
    mask = Image.fromarray(labels.reshape(labels.shape[:2]).astype(np.uint8))
    return mask, _extract_codes(mask)


def _decode_image(
    image: Image.Image, is_lossy: bool, is_inverted: bool
) -> tuple[Image.Image, dict[int, PixelCode]]:
    max_value = 1 if image.mode == "1" else 255
    mask = _convert_jpeg_to_grey(image) if is_lossy else _normalize_mode(image)
    codes = _extract_codes(mask)
    if is_inverted:
        codes = {
            k: PixelCode(max_value - k, (255 - 255 // max_value * k,) * 3, c.pixel_count)
            for k, c in codes.items()
        }
    greys = [code.grey or 0 for code in codes.values()]
    has_mid_grey = any(DARK_THRESHOLD <= grey < BRIGHT_THRESHOLD for grey in greys)
    if is_lossy or (max(greys) >= 128 and has_mid_grey):
        areas = _find_flat_greys(mask, codes)
        codes = {k: c._replace(is_area=k in areas, is_lossy=is_lossy) for k, c in codes.items()}
    return mask, codes


def _decode_raster(raster: MaskRaster) -> tuple[Image.Image, dict[int, PixelCode]]:
    values, is_invalid = extract_invalid_pixels(raster)
    if (indices := decode_one_hot(values, raster.has_alpha)) is not None:
        mask, codes = _build_one_hot_codes(indices, values.shape[2])
    else:
        # Inverted as Pillow does it, since a run's digests depend on the order of the codes.
        is_inverted = raster.is_min_white and values.shape[2] == 1 and values.dtype in ("?", "B")
        image = convert_to_image(raster._replace(values=~values if is_inverted else values))
        mask, codes = _decode_image(image, raster.is_lossy, is_inverted)
    if raster.nodata is not None:
        codes = {k: c._replace(is_nodata=c.value == raster.nodata) for k, c in codes.items()}
    if is_invalid.any():
        keys = _pack_rgb(np.asarray(mask)) if mask.mode == "RGB" else np.array(mask, np.int32)
        keys[is_invalid] = INT32_MAX
        mask, codes[INT32_MAX] = Image.fromarray(keys), PixelCode(None, None, 0, is_nodata=True)
        counts = zip(*np.unique(keys, return_counts=True), strict=True)
        codes = {int(key): codes[key]._replace(pixel_count=int(count)) for key, count in counts}
    transpose = EXIF_TRANSPOSES.get(raster.orientation)
    return mask if transpose is None else mask.transpose(transpose), codes


def _decode_one_hot_image(image: Image.Image) -> tuple[Image.Image, dict[int, PixelCode]] | None:
    """Decode a one-hot `image`, or return None. The color count rules out most cheaply."""
    band_count = len(image.getbands())
    colors: list[Any] = [color for _, color in image.getcolors(band_count + 1) or []]
    if not colors or max(map(np.count_nonzero, colors)) != 1:
        return None
    indices = decode_one_hot(np.asarray(image), has_alpha=True)
    return None if indices is None else _build_one_hot_codes(indices, band_count)


def _build_one_hot_codes(
    indices: np.ndarray, band_count: int
) -> tuple[Image.Image, dict[int, PixelCode]]:
    """Return the mask and codes whose colors are one-hot vectors, as for three bands in RGB."""
    vectors = np.eye(band_count + 1, dtype=int)[:, 1:].tolist()
    codes = {
        index: PixelCode(None if index else 0, tuple(vectors[index]), count)
        for index, count in enumerate(np.bincount(indices.ravel()).tolist())
        if count
    }
    return Image.fromarray(indices), codes


def _convert_jpeg_to_grey(jpeg: Image.Image) -> Image.Image:
    if jpeg.mode != "L" and np.ptp(np.asarray(jpeg.convert("RGB")), axis=2).max() > MAX_TINT:
        raise ValueError(JPEG_MASK_MESSAGE)
    return jpeg.convert("L")


def _find_flat_greys(mask: Image.Image, codes: dict[int, PixelCode]) -> set[int]:
    """Return the middle greys whose pixels mostly equal their neighbors to the right and below."""
    keys = _pack_rgb(np.asarray(mask)) if mask.mode == "RGB" else np.asarray(mask)
    centers = keys[:-1, :-1]
    is_flat = (centers == keys[1:, :-1]) & (centers == keys[:-1, 1:])
    mid_greys = [
        key for key, code in codes.items() if DARK_THRESHOLD <= (code.grey or 0) < BRIGHT_THRESHOLD
    ]
    flat_values = centers[is_flat & np.isin(centers, mid_greys)]
    flat_keys, counts = np.unique(flat_values, return_counts=True)
    flat_counts = zip(flat_keys.tolist(), counts, strict=True)
    return {key for key, count in flat_counts if count > max(8, codes[key].pixel_count / 2)}


def _is_inverted(file: Image.Image) -> bool:
    """Return whether Pillow inverts the stored values, as it does for a MinIsWhite TIFF."""
    tags = getattr(file, "tag_v2", None)
    return tags is not None and file.mode in ("1", "L") and not tags.get(PHOTOMETRIC_INTERPRETATION)


def _normalize_mode(mask: Image.Image) -> Image.Image:
    """Return the mask in the mode L, P, I or RGB, without alpha."""
    if mask.mode == "1":  # numbers 0 and 1, drawn black and white
        mask = Image.fromarray(np.asarray(mask).astype(bool).astype(np.uint8))
        mask.putpalette([0, 0, 0, 255, 255, 255])
    elif mask.mode in ("LA", "RGBA") and _is_alpha_encoded(mask):
        raise ValueError("its shapes are in its transparency; flatten it onto a black background")
    elif mask.mode == "F":
        raise ValueError("it holds fractions; save it as PNG or TIFF, with whole numbers")
    mode = {"L": "L", "P": "P", "I": "I"}.get(mask.mode[0], "RGB")
    return mask if mask.mode == mode else mask.convert(mode)


def _is_alpha_encoded(mask: Image.Image) -> bool:
    """Return whether `mask` has one opaque color, and transparent pixels that are not black."""
    colors: list[Any] = [color for _, color in mask.getcolors(MAX_MASK_CODES) or []]
    opaque_colors = {color[:-1] for color in colors if color[-1]}
    return len(opaque_colors) == 1 and any(any(color[:-1]) for color in colors if not color[-1])


def _pack_rgb(colors: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colors, -1, 0)
    return (red.astype(np.int32) << 8 | green) << 8 | blue


def _extract_codes(mask: Image.Image) -> dict[int, PixelCode]:
    """Return the mask's codes, keyed and sorted by their stored value."""
    counts = mask.getcolors(MAX_MASK_CODES)
    if counts is None:
        raise ValueError(f"it has over {MAX_MASK_CODES:,} colors, which is too many for a mask")
    palette = mask.getpalette() or []
    codes = {}
    for pixel_count, key in counts:
        if isinstance(key, tuple):
            grey = key[0] if key[0] == key[1] == key[2] else None
            codes[int(_pack_rgb(np.array(key)))] = PixelCode(grey, key, pixel_count)
        else:
            value = int(key)
            color = tuple(palette[3 * value : 3 * value + 3]) if palette else (value,) * 3
            color = (255, 255, 255) if value == 65535 else color
            codes[value] = PixelCode(
                value, color if color and 0 <= color[0] <= 255 else None, pixel_count
            )
    return dict(sorted(codes.items()))


def to_palette_image(labels: np.ndarray, classes: ClassTable) -> Image.Image:
    image = Image.fromarray(np.ascontiguousarray(labels))
    image.putpalette(classes.palette_bytes)
    return image


def count_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Count the 256 x 256 pairs of values in two uint8 arrays.

    They are counted in chunks, since bincount widens its input.
    """
    first, second = first.ravel(), second.ravel()
    counts = np.zeros(256 * 256, np.int64)
    for start in range(0, first.size, CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        pairs = np.bincount(first[chunk].astype(np.uint16) << 8 | second[chunk])
        counts[: len(pairs)] += pairs
    return counts.reshape(256, 256)


def resize_nearest(array: np.ndarray, size: Size) -> np.ndarray:
    """Resize the first two axes of `array` to `size`, by nearest neighbor."""
    for axis, (length, new_length) in enumerate(zip(array.shape, size, strict=False)):
        if length != new_length:
            indices = ((np.arange(new_length) + 0.5) * length / new_length).astype(int)
            array = array.take(indices, axis)
    return array


def compute_areas_and_perimeters(mask: np.ndarray) -> np.ndarray:
    """Return the area and the perimeter of each class index, in the shape (2, 256)."""
    pairs = count_pairs(mask[:-1], mask[1:]) + count_pairs(mask[:, :-1], mask[:, 1:])
    np.fill_diagonal(pairs, 0)
    return np.stack([count_pairs(mask, mask).diagonal(), pairs.sum(0) + pairs.sum(1)])
