"""Read CVAT's XML format "CVAT for images"."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from omni_tf.config import Size
from omni_tf.datasets.dataset import Dataset
from omni_tf.datasets.readers.coco_files import SNIFFED_BYTES
from omni_tf.datasets.readers.rasterized import build_rasterized_dataset
from omni_tf.datasets.readers.shapes import (
    BOX,
    LINE,
    LINE_MARGIN,
    POINTS,
    AnnotatedImage,
    Shape,
    build_box,
    build_ellipse,
    build_placeholder,
    build_polygon,
    encode_patch,
    list_class_names,
    normalize_class_name,
    report_parse_errors,
)
from omni_tf.datasets.readers.source_options import SourceOptions
from omni_tf.datasets.readers.split_names import infer_role
from omni_tf.runtime.files import read_file_header
from omni_tf.runtime.messages import UserError

FORMAT = "CVAT XML"
ROOT_ELEMENT = re.compile(rb"<annotations>\s*<(version>|meta>)")
CUBOID_CORNERS = [f"{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br")]


def read_cvat_xml(root: Path, xml_files: Sequence[Path], options: SourceOptions) -> Dataset | None:
    """Return the dataset in `xml_files`, or None if none of them is CVAT XML."""
    files = [
        file for file in xml_files if ROOT_ELEMENT.search(read_file_header(file, SNIFFED_BYTES))
    ]
    if not files:
        return None
    return build_rasterized_dataset(root, FORMAT, files, partial(_parse_files, files), options)


def _parse_files(files: Sequence[Path]) -> tuple[list[str], list[AnnotatedImage]]:
    names, annotated_images = [], []
    for file in files:
        with report_parse_errors(file, FORMAT):
            tree = ElementTree.parse(file).getroot()
            if tree.find("track") is not None:
                raise UserError(f"{file} contains video tracks. Export it as `CVAT for images`.")
            annotated_images += [_parse_image(file, image) for image in tree.findall("image")]
            names += [normalize_class_name(name.text) for name in tree.findall("meta//label/name")]
    used_names = list_class_names(annotated_images)
    return [*(name for name in names if name in used_names), *used_names], annotated_images


def _parse_image(file: Path, image: ElementTree.Element) -> AnnotatedImage:
    size = int(image.attrib["height"]), int(image.attrib["width"])
    # The sort is stable, so shapes of equal z_order are painted in file order.
    elements = sorted(image, key=lambda element: int(element.get("z_order", 0)))
    shapes = (_parse_shape(element, size, layer) for layer, element in enumerate(elements))
    name, subset = image.attrib["name"], image.get("subset", "")
    # A project's images are at images/SUBSET/NAME, and names may repeat between subsets.
    return AnnotatedImage(
        file,
        f"{subset}/{name}" if subset else name,
        size,
        list(filter(None, shapes)),
        infer_role(subset, allow_extra_words=True),
        is_reviewed=bool(elements),
    )


def _parse_shape(element: ElementTree.Element, size: Size, layer: int) -> Shape | None:
    def get_numbers(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    name, degrees = normalize_class_name(element.attrib["label"]), float(element.get("rotation", 0))
    if element.tag == "mask":
        left, top, width, height = map(int, get_numbers("left", "top", "width", "height"))
        lengths = np.array(element.attrib["rle"].split(","), int)
        if lengths.sum() != width * height or width * height > size[0] * size[1] * 4:
            raise ValueError(f"the run lengths of a mask of {name} do not cover its box")
        pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(height, width)
        return Shape(encode_patch(pixels, left, top, size), name, layer)
    if element.tag == "ellipse":
        outline = build_ellipse(get_numbers("cx", "cy"), get_numbers("rx", "ry"), degrees)
        return Shape(outline, name, layer)
    if element.tag == "box":
        corners = [get_numbers("xtl", "ytl"), get_numbers("xbr", "ybr")]
        return Shape(build_box(corners, degrees=degrees), name, layer, BOX)
    if element.tag == "cuboid":
        corners = [get_numbers(f"x{key}", f"y{key}") for key in CUBOID_CORNERS]
        return Shape(build_box(corners), name, layer, BOX)
    if element.tag == "tag":
        return None
    point_elements = element.findall("points") if element.tag == "skeleton" else [element]
    texts = [child.attrib["points"] for child in point_elements if child.get("outside") != "1"]
    if not texts:
        return None
    points = np.array([point.split(",") for point in ";".join(texts).split(";")], float)
    if element.tag == "polygon":
        return Shape(build_polygon(points), name, layer)
    if kind := {"polyline": LINE, "points": POINTS}.get(element.tag):
        return Shape(points, name, layer, kind)
    return build_placeholder(build_box(points, LINE_MARGIN))
