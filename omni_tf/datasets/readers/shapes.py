"""The shapes of annotation tools, and drawing them into a mask."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from omni_tf.config import Size
from omni_tf.datasets.classes import BACKGROUND, VOID
from omni_tf.datasets.decoding.bands import MAX_PIXELS
from omni_tf.datasets.readers.coco_files import PARSE_ERRORS
from omni_tf.runtime.messages import UserError

LINE_MARGIN = 5  # pixels around lines and points that are objects
PLACEHOLDER_LAYER = -1  # below every shape with an outline
OUTLINE, BOX, LINE, POINTS = "outline", "box", "line", "points"


class Shape(NamedTuple):
    # Polygons or run lengths, as COCO writes them, or a function of the size. For a LINE and for
    # POINTS, rows of x and y.
    outline: Any
    name: str  # of its class; "" for void
    layer: int = 0  # higher layers are painted later
    kind: str = OUTLINE


class AnnotatedImage(NamedTuple):
    """The shapes of one image."""

    file: Path  # the annotation file
    image: str  # the image's name in that file
    size: Size
    shapes: list[Shape] | None  # None: the labels are withheld
    role: str | None = None  # None: inferred from the paths
    is_reviewed: bool = False  # a tag or flag shows that an absence of shapes is intended
    has_class_list: bool = False  # the file lists classes whether or not a shape uses them


@contextmanager
def report_parse_errors(file: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except (*PARSE_ERRORS, SyntaxError, OSError) as error:
        raise UserError(f"{file} cannot be read as {format_name}: {error!r}.") from error


def normalize_class_name(name: object) -> str:
    return BACKGROUND if str(name).strip("_").lower() == BACKGROUND else str(name)


def list_class_names(annotated_images: Iterable[AnnotatedImage]) -> list[str]:
    """Return the distinct class names of the shapes, in order of first use."""
    shapes = (shape for image in annotated_images for shape in image.shapes or ())
    return list(dict.fromkeys(shape.name for shape in shapes if shape.name))


def build_polygon(points: Iterable[Iterable[float]]) -> list[list[float]]:
    return [[float(coordinate) for point in points for coordinate in point]]


def build_placeholder(outline: Any) -> Shape:
    """Return a void shape that lies below all others."""
    return Shape(outline, "", PLACEHOLDER_LAYER)


def build_box(points: Any, margin: float = 0, degrees: float = 0) -> list[list[float]]:
    """Return the rectangle around the points, rotated clockwise about its center."""
    (left, top), (right, bottom) = np.min(points, 0) - margin, np.max(points, 0) + margin
    corners = np.array([left, right, right, left]) + 1j * np.array([top, top, bottom, bottom])
    if degrees:
        corners = corners.mean() + (corners - corners.mean()) * np.exp(1j * np.radians(degrees))
    return build_polygon(np.column_stack([corners.real, corners.imag]))


def build_ellipse(center: Any, radii: Any, degrees: float = 0) -> list[list[float]]:
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    rotation = np.exp(1j * np.radians(degrees))
    points = (radii[0] * np.cos(angles) + 1j * radii[1] * np.sin(angles)) * rotation
    return build_polygon(np.column_stack([points.real, points.imag]) + center)


def encode_patch(pixels: np.ndarray, left: int, top: int, size: Size) -> dict[str, Any]:
    """Return the run lengths of the patch `pixels` at (`left`, `top`) in an image of `size`."""
    visible = pixels[max(-top, 0) : max(size[0] - top, 0), max(-left, 0) : max(size[1] - left, 0)]
    columns, rows = np.nonzero(np.diff(visible.T != 0, prepend=False, append=False))
    edges = (columns + max(left, 0)) * size[0] + rows + max(top, 0)
    return {"size": list(size), "counts": np.diff([0, *edges, size[0] * size[1]]).tolist()}


def rasterize_points(
    draw_shape: Callable[[ImageDraw.ImageDraw, np.ndarray], None], points: np.ndarray, size: Size
) -> dict[str, Any]:
    """Return the run lengths of `draw_shape`'s output, allocating only its bounding box."""
    _validate_coordinates(points, *size)
    start = np.clip(np.floor(points.min(0)) - 2 * LINE_MARGIN, 0, size[::-1]).astype(int)
    stop = np.clip(np.ceil(points.max(0)) + 2 * LINE_MARGIN, 0, size[::-1]).astype(int)
    (left, top), (width, height) = start.tolist(), (stop - start).tolist()
    image = Image.new("L", (max(width, 1), max(height, 1)))
    draw_shape(ImageDraw.Draw(image), points - start)
    return encode_patch(np.asarray(image), left, top, size)


def draw_line(draw: ImageDraw.ImageDraw, points: np.ndarray, width: int) -> None:
    draw.line([(x, y) for x, y in points], fill=1, width=width, joint="curve")


def draw_points(draw: ImageDraw.ImageDraw, points: np.ndarray) -> None:
    for point in points:
        draw.ellipse([*(point - LINE_MARGIN), *(point + LINE_MARGIN)], fill=1)


def _validate_coordinates(coordinates: Any, height: int, width: int) -> None:
    if not np.all(np.abs(coordinates) <= 10 * (height + width)):
        raise ValueError("a corner lies far outside the image")


def rasterize_mask(
    annotated_image: AnnotatedImage, classes: list[str], mask: Path, fill: int = 0
) -> str:
    """Write the mask file, with `fill` outside the shapes. Return an error message or ""."""
    height, width = annotated_image.size
    location = f"{annotated_image.file}, image {annotated_image.image}"
    if not 0 < height * width <= MAX_PIXELS or height < 0:
        return f"{location}: {height}x{width} is not within 1 to {MAX_PIXELS:,} pixels."
    pixels = np.full(height * width, fill, np.uint8)  # column by column, as run lengths count them
    try:
        shapes = [
            (_compute_run_lengths(entry.outline, height, width), entry)
            for entry in annotated_image.shapes or ()
        ]
    except (*PARSE_ERRORS, OSError) as error:
        return f"{location} has an annotation that cannot be drawn: {error}."
    # Within a layer, small shapes are painted over large ones.
    shapes.sort(key=lambda entry: (entry[1].layer, -entry[0][1::2].sum()))
    for lengths, (_, name, *_) in shapes:
        inner_lengths = lengths[1 : len(lengths) // 2 * 2]  # from its first pixel to its last
        is_inside = np.repeat(np.arange(len(inner_lengths)) % 2 == 0, inner_lengths)
        pixels[lengths[0] :][: len(is_inside)][is_inside] = classes.index(name) if name else VOID
    Image.fromarray(pixels.reshape(width, height).T).save(mask, compress_level=1)
    return ""


def _compute_run_lengths(shape: Any, height: int, width: int) -> np.ndarray:
    """Return the alternating run lengths outside and inside `shape`."""
    from pycocotools import mask as coco_mask

    if callable(shape):
        shape = shape((height, width))
    if isinstance(shape, dict):
        if list(shape["size"]) != [height, width]:
            raise ValueError(f"its size is {shape['size']}, not the image's {[height, width]}")
        counts = shape["counts"]
        lengths = (
            _decode_run_lengths(counts.encode())
            if isinstance(counts, str)
            else np.array(counts, int)
        )
        if lengths.ndim != 1 or lengths.sum() != height * width or lengths.min() < 0:
            raise ValueError(
                f"its run lengths add up to {lengths.sum():,} pixels, not {height * width:,}"
            )
        return lengths
    polygons = [shape] if isinstance(shape[0], int | float) else shape
    polygons = [polygon for polygon in polygons if len(polygon) >= 6]  # fewer points have no area
    for coordinates in polygons:
        _validate_coordinates(coordinates, height, width)
    if not polygons:
        return np.array([height * width])
    encoded = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    return _decode_run_lengths(encoded["counts"])


def _decode_run_lengths(text: bytes) -> np.ndarray:
    """Decode COCO's compressed run lengths, which pycocotools only expands to full masks.

    Each character has five data bits and a continuation bit. From the fourth number on, each is
    the difference from the length two positions earlier.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0)
    if not len(ends) or ends[-1] != len(codes) - 1:
        raise ValueError("its run lengths are truncated")
    sizes = np.diff(ends, prepend=-1)
    starts = ends + 1 - sizes
    shifts = 5 * (np.arange(len(codes)) - starts.repeat(sizes))
    lengths = np.add.reduceat((codes & 31) << shifts, starts)
    lengths -= (codes[ends] >> 4 & 1) << 5 * sizes  # the top bit is the sign
    for first in 1, 2:
        lengths[first::2] = lengths[first::2].cumsum()
    return lengths
