"""Read YOLO's polygons and boxes, pairing and rasterizing them as Ultralytics does."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ImageDraw

from omni_tf.config import Size
from omni_tf.datasets.dataset import Dataset, split_suffix
from omni_tf.datasets.decoding.images import describe_decoding_error, read_image_size
from omni_tf.datasets.readers.coco_files import list_images
from omni_tf.datasets.readers.rasterized import build_rasterized_dataset
from omni_tf.datasets.readers.shapes import BOX, AnnotatedImage, Shape, build_box, rasterize_points
from omni_tf.datasets.readers.source_options import SourceOptions
from omni_tf.datasets.readers.yolo_config import apply_splits, load_config, read_class_names
from omni_tf.runtime.files import read_file_header, read_lines
from omni_tf.runtime.messages import UserError

LABEL_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+-?[\d.]+(e-?\d+)?){4}")
# Coordinates have six decimals, so a pixel index may be stored as slightly less than itself.
ROUNDING_TOLERANCE = 1e-6


def read_yolo(root: Path, text_files: Sequence[Path], options: SourceOptions) -> Dataset | None:
    """Return the YOLO dataset in `root`, or None if no image has a label file in `text_files`."""
    if not any(LABEL_LINE.match(read_file_header(file, 200)) for file in text_files):
        return None
    if not (pairs := _pair_labels(root, text_files)):
        return None
    config_path, config = load_config(root)
    names_path, names = read_class_names(config_path, config)

    def parse_labels() -> tuple[list[str], list[AnnotatedImage]]:
        annotated_images = [_parse_file(root, image, file, names) for image, file in pairs.items()]
        return [name for _, name in sorted(names.items())], annotated_images

    inputs = [names_path, *pairs.values(), *(root / image for image in pairs)]
    dataset = build_rasterized_dataset(root, "YOLO", inputs, parse_labels, options)
    apply_splits(dataset, config_path, config)
    if missing_count := sum(example.name not in pairs for example in dataset.examples):
        dataset.notes.append(
            f"{missing_count:,} images have no label file, and count as unlabeled."
        )
    return dataset


def _pair_labels(root: Path, text_files: Sequence[Path]) -> dict[str, Path]:
    """Return the label file of each image that has one."""
    labels = {split_suffix(file.relative_to(root).as_posix())[0]: file for file in text_files}
    pairs = {}
    for image in list_images(root):
        stem = split_suffix(image)[0]
        directory, separator, name = stem.rpartition("/")
        candidates = (
            "/labels/".join(f"/{stem}".rsplit("/images/", 1))[1:],
            stem,
            "labels".join(directory.rsplit("images", 1)) + separator + name,  # train_images/
        )
        if file := next(filter(None, map(labels.get, candidates)), None):
            pairs[image] = file
    return pairs


def _parse_file(root: Path, image: str, file: Path, names: Mapping[int, str]) -> AnnotatedImage:
    try:
        size = read_image_size(root / image)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{root / image} cannot be read: {describe_decoding_error(error)}."
        ) from error
    shapes = [_parse_line(f"{file}, line {n}", line, names, size) for n, line in read_lines(file)]
    # A path relative to the label file cannot match another image of the same name.
    relative_path = posixpath.relpath(f"/{image}", f"/{file.parent.relative_to(root).as_posix()}")
    return AnnotatedImage(file, relative_path, size, shapes, has_class_list=True)


def _parse_line(location: str, line: str, names: Mapping[int, str], size: Size) -> Shape:
    try:
        class_id, *coordinates = map(float, line.split())
        points = np.reshape(coordinates, (-1, 2))
    except ValueError:
        raise UserError(f"{location} is not a class number followed by pairs of x and y.") from None
    if class_id not in names or len(points) < 2 or not np.all(np.abs(points - 0.5) < 1):
        raise UserError(
            f"{location} needs a class from 0 to {max(names)}, then x and y from 0 to 1."
        )
    if len(points) == 2:
        center, box_size = points * size[::-1]
        corners = [center - box_size / 2, center + box_size / 2]
        return Shape(build_box(corners), names[int(class_id)], kind=BOX)
    vertices = np.floor((points + ROUNDING_TOLERANCE) * size[::-1])
    return Shape(partial(rasterize_points, _draw_polygon, vertices), names[int(class_id)])


def _draw_polygon(draw: ImageDraw.ImageDraw, vertices: np.ndarray) -> None:
    """Paint the interior and the boundary, so that a polygon without area keeps its pixels."""
    coordinates = [*vertices.ravel(), *vertices[0]]
    draw.polygon(coordinates, fill=1)
    draw.line(coordinates, fill=1)
