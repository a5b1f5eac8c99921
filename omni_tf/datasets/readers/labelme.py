"""Read labelme JSON, and rasterize it as labelme's exporter does."""

import base64
import io
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from omni_tf.config import Size
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.decoding.cache import get_file_signature
from omni_tf.datasets.decoding.images import read_image_size
from omni_tf.datasets.readers.coco_files import SNIFFED_BYTES
from omni_tf.datasets.readers.rasterized import build_rasterized_dataset
from omni_tf.datasets.readers.shapes import (
    LINE,
    LINE_MARGIN,
    POINTS,
    AnnotatedImage,
    Shape,
    build_box,
    build_placeholder,
    encode_patch,
    list_class_names,
    normalize_class_name,
    rasterize_points,
    report_parse_errors,
)
from omni_tf.datasets.readers.source_options import SourceOptions
from omni_tf.runtime.files import (
    compute_fingerprint,
    get_cache_root,
    read_file_header,
    read_json,
    write_atomically,
)
from omni_tf.runtime.messages import format_truncated_list

FORMAT = "labelme JSON"
# With sorted keys, the embedded image precedes the shapes and may exceed the sniffed bytes.
LEADING_KEY = re.compile(rb'(?s)\A[^\[{]*\{.*?"(shapes"\s*:\s*\[|imageData"\s*:)')


def read_labelme(root: Path, json_files: Sequence[Path], options: SourceOptions) -> Dataset | None:
    """Return the dataset in `json_files`, or None if none of them is labelme JSON."""
    files = [
        file for file in json_files if LEADING_KEY.match(read_file_header(file, SNIFFED_BYTES))
    ]
    contents = (file.read_bytes() for file in files)
    if not any(b'"shapes"' in content and b'"imagePath"' in content for content in contents):
        return None
    dataset = build_rasterized_dataset(
        root, FORMAT, files, partial(_parse_files, files), options, _extract_image
    )
    names = dataset.classes.names
    base_names = {name: re.sub(r"-\d+$", "", name) for name in names}
    counts = Counter(base_names.values())
    numbered = [name for name, base in base_names.items() if name != base and counts[base] > 1]
    if numbered:
        dataset.notes.append(
            f"Each of the labels {format_truncated_list(numbered)} is a separate class. "
            "If the suffixes number instances, remove them and use labelme's group id."
        )
    return dataset


def _extract_image(file: Path) -> Path | None:
    """Cache the image embedded in `file` and return its path, or None if there is none."""
    key = compute_fingerprint(file, get_file_signature(file))
    directory = get_cache_root() / "embedded" / key[:2] / key
    if not directory.exists():
        with report_parse_errors(file, FORMAT):
            document = read_json(file)
            if not document.get("imageData"):
                return None
            content = base64.b64decode(document["imageData"])
            # labelme re-encodes images, so the suffix of imagePath may not be their format.
            with Image.open(io.BytesIO(content)) as image:
                suffix = ".jpg" if image.format == "JPEG" else f".{image.format}".lower()
        with write_atomically(directory) as temporary_path:
            temporary_path.mkdir()
            (temporary_path / (file.stem + suffix)).write_bytes(content)
    return next(directory.iterdir())


def _parse_files(files: Sequence[Path]) -> tuple[list[str], list[AnnotatedImage]]:
    annotated_images = []
    for file in files:
        with report_parse_errors(file, FORMAT):
            document = read_json(file)
            image = document["imagePath"].replace("\\", "/")
            # After an image and its JSON file are renamed, imagePath still has the old name.
            if (sibling := file.with_suffix(PurePosixPath(image).suffix)).is_file():
                image = sibling.name
            size = document.get("imageHeight"), document.get("imageWidth")
            if all(size):
                size = int(size[0]), int(size[1])
            else:
                path = file.parent / image
                size = read_image_size(path if path.is_file() else _extract_image(file) or path)
            shapes = [_parse_shape(shape, index) for index, shape in enumerate(document["shapes"])]
            has_flag = any((document.get("flags") or {}).values())
            annotated_images.append(AnnotatedImage(file, image, size, shapes, is_reviewed=has_flag))
    return sorted(list_class_names(annotated_images)), annotated_images


def _parse_shape(shape: dict[str, Any], layer: int) -> Shape:
    shape_type, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
    name = "" if shape["label"] == "__ignore__" else normalize_class_name(shape["label"])
    if shape_type == "mask":
        return Shape(partial(_decode_mask, shape["mask"], points[0]), name, layer)
    if shape_type == "circle":
        radius = np.linalg.norm(points[1] - points[0])
        points = np.array([points[0] - radius, points[0] + radius])
    if kind := STROKE_KINDS.get(shape_type):
        return Shape(points, name, layer, kind)
    if draw_shape := DRAW_FUNCTIONS.get(shape_type):
        return Shape(partial(rasterize_points, draw_shape, points), name, layer)
    return build_placeholder(build_box(points, LINE_MARGIN))


def _decode_mask(encoded: str, origin: np.ndarray, size: Size) -> dict[str, Any]:
    with Image.open(io.BytesIO(base64.b64decode(encoded))) as mask:
        left, top = origin.round().astype(int).tolist()
        return encode_patch(np.asarray(mask.convert("L")), left, top, size)


def _draw_polygon(draw: ImageDraw.ImageDraw, points: np.ndarray) -> None:
    if len(points) > 2:
        draw.polygon(points.ravel().tolist(), fill=1)


def _draw_rectangle(draw: ImageDraw.ImageDraw, points: np.ndarray) -> None:
    draw.rectangle([*points.min(0), *points.max(0)], fill=1)


def _draw_circle(draw: ImageDraw.ImageDraw, corners: np.ndarray) -> None:
    draw.ellipse(corners.ravel().tolist(), fill=1)


DRAW_FUNCTIONS = {
    "polygon": _draw_polygon,
    "oriented_rectangle": _draw_polygon,
    "rectangle": _draw_rectangle,
    "circle": _draw_circle,
}
STROKE_KINDS = {"line": LINE, "linestrip": LINE, "point": POINTS, "points": POINTS}
